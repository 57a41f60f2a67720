"""A backbone with its head."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from facenoise.distributed import gather_rows
from facenoise.networks.cifar import Staged
from facenoise.networks.head import ShardedHead
from facenoise.networks.imitation import Imitation
from facenoise.networks.logits import Logits


class Net(nn.Module):
    """A backbone and its head. Calling it on this rank's b images gives the `Logits` of the global batch of B images.

    Attributes:
        backbone: The network from images to embeddings. It is the part that is exported.
        head: The class centres. `head(features)` gives `Logits`, and `head.options` is the recipe's `Head`.
            `head.scale` is the s in those logits: a scalar tensor if it is learned.
        bf16: Whether the backbone runs in bf16. The head is always fp32.
        fp16: Whether the backbone runs in fp16.
        imitation: The loss that matches a teacher's embeddings, or None if the run has no such loss.
    """

    def __init__(self, backbone: nn.Module, head: ShardedHead, *, bf16: bool = False, fp16: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.bf16 = bf16
        self.fp16 = fp16
        self.imitation: Imitation | None = None
        self._fixed_norms: list[nn.Module] = []
        # The training loop may supply faster equivalents of the backbone. `tuned` is compiled or uses CUDA graphs, and
        # is for training. `folded` has its batch norms folded into the convolutions, and is for scans.
        self.tuned: Callable[[Tensor], Tensor] | None = None
        self.folded: Callable[[Tensor], Tensor] | None = None

    def freeze(self, share: float) -> None:
        """Stop training the first `share` of the backbone's layers, and keep the statistics of all its batch norms."""
        parameters = list(self.backbone.parameters())
        # A layer is a kernel or a matrix, with the biases and scales that follow it.
        layer_starts = [index for index, parameter in enumerate(parameters) if parameter.squeeze().dim() > 1]
        for parameter in parameters[: layer_starts[int(share * len(layer_starts))]]:
            parameter.requires_grad_(False)
        self._fixed_norms = [module for module in self.backbone.modules() if hasattr(module, "running_mean")]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._fixed_norms:
            norm.eval()
        return self

    @property
    def is_linear(self) -> bool:
        """Whether the head is a plain classifier over few classes, as in the methods' papers."""
        return self.head.options.kind == "linear"

    @property
    def precision(self) -> str:
        """The backbone's precision: "bf16", "fp16" or "fp32"."""
        return "fp16" if self.fp16 else "bf16" if self.bf16 else "fp32"

    def autocast(self, device: torch.device) -> torch.autocast:
        """Return the context in which the backbone runs at its precision."""
        return torch.autocast(
            device.type, torch.float16 if self.fp16 else torch.bfloat16, enabled=self.bf16 or self.fp16
        )

    def embed(self, images: Tensor) -> Tensor:
        """Return the (b, d) embeddings of this rank's images, not normalised. They are fp32, which cosines need."""
        if self.tuned and self.backbone.training:
            return self.tuned(images)
        return self.plain_embed(images)

    def plain_embed(self, images: Tensor) -> Tensor:
        """Return the same embeddings as `embed`, without compiled code or CUDA graphs."""
        backbone = self.folded or self.backbone
        with self.autocast(images.device):
            return backbone(channels_last(images)).float()

    def features(self, *parts: Tensor) -> Tensor:
        """Return the (B, d) embeddings of one or more global batches, concatenated, from this rank's part of each."""
        if len(parts) == 1:
            return gather_rows(self.embed(parts[0]))
        embeddings = self.embed(torch.cat(parts))  # One pass makes the parts share batch-norm statistics.
        return torch.cat([gather_rows(rows) for rows in embeddings.split([len(part) for part in parts])])

    @property
    def stage_widths(self) -> tuple[int, ...]:
        """The width of each part of `stage_features`."""
        return self.backbone.widths if isinstance(self.backbone, Staged) else (self.head.embedding_size,)

    def stage_features(self, images: Tensor) -> Tensor:
        """Return (B, Σ stage_widths) the pooled output of each backbone stage, or the embeddings if there are none."""
        if not isinstance(self.backbone, Staged):
            return self.features(images)
        return gather_rows(torch.cat(self.backbone.pooled_stages(images), 1))

    def forward(self, *parts: Tensor) -> Logits:
        """Return the head's logits for `features(*parts)`."""
        return self.head(self.features(*parts))


def nets_of(method: nn.Module) -> list[Net]:
    """Return the method's networks."""
    return [module for module in method.modules() if isinstance(module, Net)]


def channels_last(images: Tensor) -> Tensor:
    """Return images in the memory layout in which convolutions are fastest. Other tensors are not changed."""
    return images.contiguous(memory_format=torch.channels_last) if images.dim() == 4 else images
