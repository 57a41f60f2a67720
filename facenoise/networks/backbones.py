"""Builds a backbone by name. Each maps 112×112 (for CIFAR, 32×32) RGB images in [-1, 1] to (B, embedding_size)."""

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
from facenoise.networks.outside_backbones import from_function, from_timm, frozen_timm
from facenoise.networks.vit import SIZES, vit

_Builder = Callable[[int, float], nn.Module]  # A builder takes the embedding size and the dropout rate.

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
FROZEN = "frozen-timm:"  # The backbone is an MLP on the cached features of a pretrained timm network.
ONNX = "onnx"  # The backbone is the graph of the ONNX file that the run started from.
FUNCTION = "function:"  # A stored recipe has this prefix and a function's name, but not the function's code.
_LARGE = ("iresnet200", "vit_b", "vit_l")  # These use activation checkpointing by default.


@dataclass(frozen=True, kw_only=True)
class Model:
    """The options of the network that turns an image into an embedding.

    Attributes:
        backbone: The network's name. For faces it is "mobilefacenet", InsightFace's wider "mbf", "iresnet18" to
            "iresnet200", "vit_t", "vit_s", "vit_b" or "vit_l", or, for experiments on a CPU, "small" or "tiny". It may
            also be "timm:NAME", or your own function that takes (embedding_size, dropout) and returns a module. For
            CIFAR it is "preact18", "preact18_stem", "small32", or "frozen-timm:NAME" for an MLP on the features of
            timm's pretrained network.
        embedding_size: The size of an embedding, at least 2. The two "preact18" backbones need 512.
        dropout: The dropout rate just before the embedding, from 0 to under 1.
        init: The model to fine-tune: an ONNX embedder, an InsightFace pack's name, a run folder, a checkpoint or
            another trainer's weights. It supplies `backbone` and `embedding_size`.
        channels: The channel order of `init`, if that is another trainer's model. By default a trial finds it.
        scaling: The pixel scaling of that model. By default a trial finds it.
        output: The name of that model's embedding, if it is an ONNX file with several outputs.
        warm_start: Whether a run with `init` judges the labels before its first step, skips the warm-up, and starts
            each class centre at the centroid of its trusted faces.
        freeze: The share of the backbone's layers, counted from the input, that are not trained. If it is above 0, all
            batch norms also keep their statistics.
        teacher: Any model that `audit` takes. It judges the labels, and the backbone learns to match its embeddings.
        distillation: The weight of the loss that matches the teacher's embeddings. With 0, the teacher only judges.
        pretrained: Whether a timm backbone starts from timm's weights, which are downloaded.
        checkpointing: Whether to save memory by recomputing each IResNet or ViT block in the backward pass. By
            default, only "iresnet200", "vit_b" and "vit_l" do so.

    Raises:
        UserError: If the backbone is unknown, or a number is out of range.
    """

    backbone: str | Callable[..., nn.Module] = "mobilefacenet"
    embedding_size: int = 512
    dropout: float = 0.0
    init: str | None = None
    channels: str | None = None
    scaling: str | None = None
    output: str | None = None
    warm_start: bool = True
    freeze: float = 0.0
    teacher: str | None = None
    distillation: float = 30.0
    pretrained: bool = False
    checkpointing: bool | None = None

    def __post_init__(self) -> None:
        name = self.backbone if isinstance(self.backbone, str) else FUNCTION
        require(
            not isinstance(self.backbone, nn.Module), "model.backbone must be a function that makes a module, not one."
        )
        require(
            name in (*BACKBONES, ONNX) or name.startswith((TIMM, FROZEN, FUNCTION)),
            f"model.backbone '{name}' is unknown. {suggest(name, BACKBONES)}",
        )
        require(name.startswith(TIMM) or not self.pretrained, "model.pretrained is for timm:NAME. Use model.init.")
        can_recompute = name.startswith(("iresnet", "vit_"))
        require(can_recompute or not self.checkpointing, "model.checkpointing is for the IResNets and the ViTs.")
        require(self.embedding_size >= 2, "model.embedding_size must be at least 2.")
        require(0 <= self.dropout < 1, "model.dropout must be from 0 to under 1.")
        require(0 <= self.freeze < 1, "model.freeze is a share of the layers, from 0 to under 1.")
        require(self.distillation >= 0, "model.distillation cannot be negative.")
        require(self.is_for_faces or not self.teacher, "model.teacher is for faces only.")
        require(name != ONNX or not self.dropout, "model.dropout cannot be added to an ONNX model.")

    @property
    def is_for_faces(self) -> bool:
        """Whether the backbone takes 112×112 crops, not CIFAR's images."""
        return self.backbone not in _FOR_CIFAR and self.frozen_network is None

    @property
    def frozen_network(self) -> str | None:
        """The name of the timm network whose features the backbone takes, or None if the backbone takes images."""
        name = self.backbone
        return name.removeprefix(FROZEN) if isinstance(name, str) and name.startswith(FROZEN) else None

    @property
    def is_warm(self) -> bool:
        """Whether the run starts from a face embedder that can judge the labels at once."""
        return bool(self.init) and self.warm_start and self.is_for_faces

    @property
    def resolution(self) -> int:
        """The side in pixels at which the backbone works. The two small backbones first shrink a crop to this size."""
        if self.backbone in ("small", "tiny"):
            return small.RESOLUTION
        return CROP if self.is_for_faces else cifar.RESOLUTION

    def build(self, *, pretrained: bool = False) -> nn.Module:
        """Return a new backbone, with random weights or, if `pretrained`, timm's weights. `init` is not applied."""
        name = self.backbone
        if not isinstance(name, str):
            return from_function(name, self.embedding_size, self.dropout)
        if name.startswith(FUNCTION):
            raise UserError(f"The backbone is the {name}, and no stored file holds its code. Use the run's model.onnx.")
        require(name != ONNX, f"model.backbone={ONNX} needs an ONNX file as model.init.")
        if self.frozen_network is not None:
            _, features = frozen_timm(self.frozen_network)
            return cifar.on_features(features, self.embedding_size, self.dropout)
        if name.startswith(TIMM):
            return from_timm(name.removeprefix(TIMM), self.embedding_size, self.dropout, pretrained=pretrained)
        backbone = BACKBONES[name](self.embedding_size, self.dropout)
        for block in backbone.modules():
            if isinstance(block, Recomputable):
                block.recomputes = name in _LARGE if self.checkpointing is None else self.checkpointing
        return backbone
