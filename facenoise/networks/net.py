"""A backbone with its head."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from facenoise.distributed import gather_rows
from facenoise.networks.cifar import Staged
from facenoise.networks.head import ShardedHead
from facenoise.networks.logits import Logits


class Net(nn.Module):
    """Call it on this rank's b images to get the `Logits` of the global batch of B.

    Attributes:
        backbone: From images to embeddings. It is what is exported.
        head: The class centres. `head(features)` gives `Logits`, and `head.options` is the recipe's `Head`.
            `head.scale` is the s in those logits: a scalar tensor if it is learned.
        bf16: Whether the backbone runs in bf16. The head is always fp32.
        fp16: Whether it runs in fp16.
    """

    def __init__(self, backbone: nn.Module, head: ShardedHead, *, bf16: bool = False, fp16: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.bf16 = bf16
        self.fp16 = fp16
        # Faster equals that the loop supplies: compiled or replayed, for training; with batch norm folded, for scans.
        self.tuned: Callable[[Tensor], Tensor] | None = None
        self.folded: Callable[[Tensor], Tensor] | None = None

    @property
    def is_linear(self) -> bool:
        """Whether the head is a plain classifier over few classes, as in the methods' papers."""
        return self.head.options.kind == "linear"

    @property
    def precision(self) -> str:
        """The backbone's: "bf16", "fp16" or "fp32"."""
        return "fp16" if self.fp16 else "bf16" if self.bf16 else "fp32"

    def autocast(self, device: torch.device) -> torch.autocast:
        """The context in which the backbone has its precision."""
        return torch.autocast(
            device.type, torch.float16 if self.fp16 else torch.bfloat16, enabled=self.bf16 or self.fp16
        )

    def embed(self, images: Tensor) -> Tensor:
        """(b, d) for this rank's images, in fp32 and not normalised. Cosines need more than bf16's 8 bits."""
        if self.tuned and self.backbone.training:
            return self.tuned(images)
        return self.plain_embed(images)

    def plain_embed(self, images: Tensor) -> Tensor:
        """`embed`, neither compiled nor replayed."""
        backbone = self.folded or self.backbone
        with self.autocast(images.device):
            return backbone(channels_last(images)).float()

    def features(self, *parts: Tensor) -> Tensor:
        """From this rank's images of one or more batches, the (B, d) embeddings of the global batches, end to end."""
        if len(parts) == 1:
            return gather_rows(self.embed(parts[0]))
        embeddings = self.embed(torch.cat(parts))  # Together, so that they share batch-norm statistics.
        return torch.cat([gather_rows(rows) for rows in embeddings.split([len(part) for part in parts])])

    @property
    def stage_widths(self) -> tuple[int, ...]:
        """The width of each part of `stage_features`."""
        return self.backbone.widths if isinstance(self.backbone, Staged) else (self.head.embedding_size,)

    def stage_features(self, images: Tensor) -> Tensor:
        """(B, Σ stage_widths) the pooled output of each of the backbone's stages, if it has any."""
        if not isinstance(self.backbone, Staged):
            return self.features(images)
        return gather_rows(torch.cat(self.backbone.pooled_stages(images), 1))

    def forward(self, *parts: Tensor) -> Logits:
        """The head's logits for `features(*parts)`."""
        return self.head(self.features(*parts))


def nets_of(method: nn.Module) -> list[Net]:
    return [module for module in method.modules() if isinstance(module, Net)]


def channels_last(images: Tensor) -> Tensor:
    """In the layout that convolutions are quickest in. Anything but images stays as it is."""
    return images.contiguous(memory_format=torch.channels_last) if images.dim() == 4 else images
