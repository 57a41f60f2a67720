"""Takes the backbone out of a run folder, a checkpoint or an InsightFace model.pt."""

from pathlib import Path

from torch import nn

from facenoise.errors import UserError, require
from facenoise.files import check_format
from facenoise.models.backbones import Model
from facenoise.models.checkpoint_files import (
    CHECKPOINT_FORMAT,
    CHECKPOINTS,
    STATE,
    latest_whole,
    read_state,
    read_tensors,
)


def _find(model: Path) -> Path:
    """The file to read: `model` itself, a checkpoint's state.pt, or that of a run's latest whole checkpoint."""
    require(model.exists(), f"{model} does not exist. Give a run folder or a checkpoint.")
    if model.is_file():
        return model
    checkpoint = model if (model / STATE).is_file() else latest_whole(model / CHECKPOINTS, with_head=False)
    if not checkpoint:
        raise UserError(f"{model} holds no checkpoints. Give the folder of a run that has finished an epoch.")
    return checkpoint / STATE


def load_backbone(model: Path) -> nn.Module:
    """The face embedder in a run folder or checkpoint, on the CPU and in evaluation mode.

    Raises:
        UserError: If `model` holds no whole checkpoint, or holds a CIFAR classifier.
    """
    state = read_state(_find(model))
    options = Model(**state["recipe"]["model"])
    require(options.is_for_faces, f"{model} is a CIFAR classifier, and this command needs a face embedder.")
    backbone = options.build()
    backbone.load_state_dict(state["backbone"])
    return backbone.eval()


def initialise_backbone(backbone: nn.Module, source: Path) -> None:
    """Copy into `backbone` the weights in a run folder, a checkpoint or an InsightFace model.pt.

    Raises:
        UserError: If `source` cannot be read, or its layers have other shapes.
    """
    path = _find(source)
    content = read_tensors(path)
    if isinstance(content, dict) and "format" in content:
        check_format(content, path, CHECKPOINT_FORMAT)
        content = content["backbone"]
    # InsightFace's layers have other names than ours, but the same order.
    ours = backbone.state_dict()
    theirs = list(content.values()) if isinstance(content, dict) else []
    require(
        [getattr(tensor, "shape", None) for tensor in theirs] == [tensor.shape for tensor in ours.values()],
        f"The backbone in {path} has other layers than this recipe's. "
        "Set model.backbone and model.embedding_size to what it was trained with.",
    )
    backbone.load_state_dict(dict(zip(ours, theirs, strict=True)))
