"""A backbone with its head."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from facenoise.distributed import gather_rows
from facenoise.models.cifar import Staged
from facenoise.models.head import ShardedHead
from facenoise.models.logits import Logits


class Net(nn.Module):
    def __init__(self, backbone: nn.Module, head: ShardedHead, *, bf16: bool = False) -> None:
        super().__init__()
        self.backbone, self.head, self.bf16 = backbone, head, bf16
        # Faster equals that the loop supplies: compiled, for training; and with batch norm folded, for scans.
        self.tuned: Callable[[Tensor], Tensor] | None = None
        self.folded: Callable[[Tensor], Tensor] | None = None

    @property
    def is_linear(self) -> bool:
        """Whether the head is a plain classifier over few classes, as in the methods' papers."""
        return self.head.options.kind == "linear"

    def embed(self, images: Tensor) -> Tensor:
        """(b, d) for this rank's images, in fp32 and not normalised. Cosines need more than bf16's 8 bits."""
        return (self.tuned if self.tuned and self.backbone.training else self.plain_embed)(images)

    def plain_embed(self, images: Tensor) -> Tensor:
        if images.dim() == 4:
            images = images.contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            return (self.folded or self.backbone)(images).float()

    def features(self, *parts: Tensor) -> Tensor:
        """From this rank's images of one or more batches, the embeddings of the global batches, end to end."""
        if len(parts) == 1:
            return gather_rows(self.embed(parts[0]))
        embeddings = self.embed(torch.cat(parts))  # Together, so that they share batch-norm statistics.
        return torch.cat([gather_rows(rows) for rows in embeddings.split([len(part) for part in parts])])

    @property
    def stage_widths(self) -> tuple[int, ...]:
        return self.backbone.widths if isinstance(self.backbone, Staged) else (self.head.embedding_size,)

    def stage_features(self, images: Tensor) -> Tensor:
        """(B, Σ stage_widths) the pooled output of each of the backbone's stages, if it has any."""
        if not isinstance(self.backbone, Staged):
            return self.features(images)
        return gather_rows(torch.cat(self.backbone.pooled_stages(images), 1))

    def forward(self, *parts: Tensor) -> Logits:
        return self.head(self.features(*parts))
