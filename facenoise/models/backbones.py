"""The backbones by name. Each maps RGB in [-1, 1], of 112×112 or for CIFAR 32×32, to (B, embedding_size)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from facenoise.data.images import CROP
from facenoise.errors import require, suggest
from facenoise.models import cifar, small
from facenoise.models.iresnet import BLOCKS, iresnet
from facenoise.models.mobilefacenet import mobilefacenet

_Builder = Callable[[int, float], nn.Module]  # From the embedding's size and the dropout rate.

_FOR_CIFAR: dict[str, _Builder] = {
    "preact18": cifar.preact18,
    "preact18_stem": partial(cifar.preact18, active_stem=True),
    "small32": cifar.small32,
}
BACKBONES: dict[str, _Builder] = {
    "mobilefacenet": mobilefacenet,
    "mbf": partial(mobilefacenet, trunk=2),
    **{f"iresnet{depth}": partial(iresnet, depth=depth) for depth in BLOCKS},
    "small": small.small,
    "tiny": small.tiny,
    **_FOR_CIFAR,
}


@dataclass(frozen=True, kw_only=True)
class Model:
    """The network that turns an image into an embedding.

    Attributes:
        backbone: For faces: "mobilefacenet", InsightFace's wider "mbf", "iresnet18", "iresnet34", "iresnet50",
            "iresnet100", or for experiments on a CPU "small" and "tiny". For CIFAR: "preact18", "preact18_stem"
            or "small32".
        embedding_size: At least 2. The two "preact18" need 512.
        dropout: The rate just before the embedding, from 0 to under 1.
        init: A run folder, checkpoint or InsightFace model.pt to fine-tune from. Only its backbone is used.

    Raises:
        UserError: If the backbone is unknown, or a number is out of range.
    """

    backbone: str = "mobilefacenet"
    embedding_size: int = 512
    dropout: float = 0.0
    init: str | None = None

    def __post_init__(self) -> None:
        require(
            self.backbone in BACKBONES,
            f"model.backbone '{self.backbone}' is unknown. {suggest(self.backbone, BACKBONES)}",
        )
        require(self.embedding_size >= 2, "model.embedding_size must be at least 2.")
        require(0 <= self.dropout < 1, "model.dropout must be from 0 to under 1.")

    @property
    def is_for_faces(self) -> bool:
        """Whether the backbone takes 112×112 crops, not CIFAR's images."""
        return self.backbone not in _FOR_CIFAR

    @property
    def resolution(self) -> int:
        """The side that the backbone shrinks a crop to, before anything else."""
        if self.backbone in ("small", "tiny"):
            return small.RESOLUTION
        return CROP if self.is_for_faces else cifar.RESOLUTION

    def build(self) -> nn.Module:
        """A new backbone, with weights from torch's global generator. `init` is not applied here."""
        return BACKBONES[self.backbone](self.embedding_size, self.dropout)
