"""The backbones by name. Each maps (B, 3, 112, 112) RGB in [-1, 1] to (B, embedding_size)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from facenoise.errors import require, suggest
from facenoise.models import small
from facenoise.models.iresnet import BLOCKS, iresnet
from facenoise.models.mobilefacenet import mobilefacenet

BACKBONES: dict[str, Callable[[int, float], nn.Module]] = {
    "mobilefacenet": mobilefacenet,
    "mbf": partial(mobilefacenet, trunk=2),
    **{f"iresnet{depth}": partial(iresnet, depth=depth) for depth in BLOCKS},
    "small": small.small,
}


@dataclass(frozen=True, kw_only=True)
class Model:
    backbone: str = "mobilefacenet"
    embedding_size: int = 512
    dropout: float = 0.0
    init: str | None = None  # A run folder, checkpoint or InsightFace model.pt to fine-tune from.

    def __post_init__(self) -> None:
        require(
            self.backbone in BACKBONES,
            f"model.backbone '{self.backbone}' is unknown. {suggest(self.backbone, BACKBONES)}",
        )
        require(self.embedding_size >= 2, "model.embedding_size must be at least 2.")
        require(0 <= self.dropout < 1, "model.dropout must be from 0 to under 1.")

    @property
    def resolution(self) -> int:
        """The side that the backbone shrinks a crop to, before anything else."""
        return small.RESOLUTION if self.backbone == "small" else 112

    def build(self) -> nn.Module:
        return BACKBONES[self.backbone](self.embedding_size, self.dropout)
