"""The backbones by name. Each maps RGB in [-1, 1], of 112×112 or for CIFAR 32×32, to (B, embedding_size)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from facenoise.errors import require, suggest
from facenoise.models import cifar, small
from facenoise.models.iresnet import BLOCKS, iresnet
from facenoise.models.mobilefacenet import mobilefacenet

_FOR_CIFAR: dict[str, Callable[[int, float], nn.Module]] = {
    "preact18": cifar.preact18,
    "preact18_stem": partial(cifar.preact18, active_stem=True),
    "small32": cifar.small32,
}
BACKBONES: dict[str, Callable[[int, float], nn.Module]] = {
    "mobilefacenet": mobilefacenet,
    "mbf": partial(mobilefacenet, trunk=2),
    **{f"iresnet{depth}": partial(iresnet, depth=depth) for depth in BLOCKS},
    "small": small.small,
    "tiny": small.tiny,
    **_FOR_CIFAR,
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
    def is_for_faces(self) -> bool:
        return self.backbone not in _FOR_CIFAR

    @property
    def resolution(self) -> int:
        """The side that the backbone shrinks a crop to, before anything else."""
        if self.backbone in ("small", "tiny"):
            return small.RESOLUTION
        return 112 if self.is_for_faces else cifar.RESOLUTION

    def build(self) -> nn.Module:
        return BACKBONES[self.backbone](self.embedding_size, self.dropout)
