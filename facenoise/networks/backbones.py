"""The backbones by name. Each maps RGB in [-1, 1], of 112×112 or for CIFAR 32×32, to (B, embedding_size)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from facenoise.data.images import CROP
from facenoise.errors import UserError, require, suggest
from facenoise.networks import cifar, small
from facenoise.networks.iresnet import BLOCKS, iresnet
from facenoise.networks.layers import Recomputable
from facenoise.networks.mobilefacenet import mobilefacenet
from facenoise.networks.outside_backbones import from_function, from_timm
from facenoise.networks.vit import SIZES, vit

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
    **{f"vit_{letter}": partial(vit, size=size) for letter, size in SIZES.items()},
    "small": small.small,
    "tiny": small.tiny,
    **_FOR_CIFAR,
}
TIMM = "timm:"
FUNCTION = "function:"  # In a stored recipe, before the name of a function, whose code is not stored.
_LARGE = ("iresnet200", "vit_b", "vit_l")


@dataclass(frozen=True, kw_only=True)
class Model:
    """The network that turns an image into an embedding.

    Attributes:
        backbone: For faces: "mobilefacenet", InsightFace's wider "mbf", "iresnet18" to "iresnet200", "vit_t",
            "vit_s", "vit_b", "vit_l", or for experiments on a CPU "small" and "tiny". Or "timm:NAME"; or a function
            of your own from (embedding_size, dropout) to a module. For CIFAR: "preact18", "preact18_stem", "small32".
        embedding_size: At least 2. The two "preact18" need 512.
        dropout: The rate just before the embedding, from 0 to under 1.
        init: A run folder, checkpoint or InsightFace model.pt to fine-tune from. Only its backbone is used.
        pretrained: Start a timm backbone from its own weights, which are downloaded.
        checkpointing: Save memory by computing each IResNet or ViT block twice. Default: for the three largest.

    Raises:
        UserError: If the backbone is unknown, or a number is out of range.
    """

    backbone: str | Callable[..., nn.Module] = "mobilefacenet"
    embedding_size: int = 512
    dropout: float = 0.0
    init: str | None = None
    pretrained: bool = False
    checkpointing: bool | None = None

    def __post_init__(self) -> None:
        name = self.backbone if isinstance(self.backbone, str) else FUNCTION
        require(
            not isinstance(self.backbone, nn.Module), "model.backbone must be a function that makes a module, not one."
        )
        require(
            name in BACKBONES or name.startswith((TIMM, FUNCTION)),
            f"model.backbone '{name}' is unknown. {suggest(name, BACKBONES)}",
        )
        require(name.startswith(TIMM) or not self.pretrained, "model.pretrained is for timm:NAME. Use model.init.")
        can_recompute = name.startswith(("iresnet", "vit_"))
        require(can_recompute or not self.checkpointing, "model.checkpointing is for the IResNets and the ViTs.")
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

    def build(self, *, pretrained: bool = False) -> nn.Module:
        """A new backbone, with random weights or, if `pretrained`, timm's. `init` is not applied here."""
        name = self.backbone
        if not isinstance(name, str):
            return from_function(name, self.embedding_size, self.dropout)
        if name.startswith(FUNCTION):
            raise UserError(f"The backbone is the {name}, and no stored file holds its code. Use the run's model.onnx.")
        if name.startswith(TIMM):
            return from_timm(name.removeprefix(TIMM), self.embedding_size, self.dropout, pretrained=pretrained)
        backbone = BACKBONES[name](self.embedding_size, self.dropout)
        for block in backbone.modules():
            if isinstance(block, Recomputable):
                block.recomputes = name in _LARGE if self.checkpointing is None else self.checkpointing
        return backbone
