"""Loads the backbone from a run folder, a checkpoint, or a file of weights such as arcface_torch saves."""

from pathlib import Path
from typing import Any

from torch import nn

from facenoise.errors import UserError, require
from facenoise.files import check_format, read_json
from facenoise.networks.backbones import FUNCTION, Model
from facenoise.networks.imported import Imported, is_imported, rebuild
from facenoise.progress import log
from facenoise.weights.checkpoint_files import CHECKPOINT_FORMAT, CHECKPOINTS, STATE, latest_whole
from facenoise.weights.foreign_weights import load_matching, recognise
from facenoise.weights.model_files import CONVERT, read_weights
from facenoise.weights.pretrained import MODEL_NAMES
from facenoise.weights.provenance import RECIPE, RUN_ONNX


def _find(model: Path) -> Path:
    """Return the file to read: `model` itself, or the state.pt of a checkpoint or of a run's latest undamaged one."""
    require(model.exists(), f"{model} does not exist. Give a run folder or a checkpoint.")
    if model.is_file():
        return model
    checkpoint = model if (model / STATE).is_file() else latest_whole(model / CHECKPOINTS, with_head=False)
    if not checkpoint:
        raise UserError(f"{model} holds no checkpoints. Give the folder of a run that has finished an epoch.")
    return checkpoint / STATE


def load_backbone(model: Path) -> nn.Module:
    """Return the face backbone in a run folder, a checkpoint or a file of weights, on the CPU and in eval mode.

    Raises:
        UserError: If `model` has no undamaged checkpoint, or holds a CIFAR classifier or an unknown network.
    """
    weights, options = _read(model)
    if not options:
        raise UserError(f"{model} holds none of the backbones that facenoise knows. {CONVERT}")
    if is_foreign(model):
        log.info("%s holds %s, with %d dimensions.", model, options.backbone, options.embedding_size)
    require(options.is_for_faces, f"{model} is a CIFAR classifier, and this command needs a face embedder.")
    if is_imported(weights):
        return rebuild(weights, options.build).eval()
    backbone = options.build()
    require(
        load_matching(backbone, weights),
        f"{model} does not have the layers that {options.backbone} has here. Use the versions of facenoise and timm "
        "that trained it, or give its model.onnx.",
    )
    return backbone.eval()


def load_imported(model: Path) -> Imported | None:
    """Return the backbone of a run or a checkpoint if it started as another trainer's model, and otherwise None."""
    weights, options = _read(model)
    return rebuild(weights, options.build) if options and is_imported(weights) else None


def read_architecture(model: Path) -> tuple[str, int] | None:
    """Return the name and the embedding size of the backbone in `model`, or None if facenoise cannot build it."""
    _, options = _read(model)
    if not options or str(options.backbone).startswith(FUNCTION):
        return None
    return str(options.backbone), options.embedding_size


def is_foreign(model: Path) -> bool:
    """Return whether `model` is a file of weights from another trainer, whose pixel format is therefore unknown."""
    return model.is_file() and model.name != STATE


def export_of_own_backbone(model: Path) -> Path | None:
    """Return the run's model.onnx if its backbone is a user's function, whose code no checkpoint holds."""
    if not ((model / RUN_ONNX).is_file() and (model / RECIPE).is_file()):
        return None
    backbone = read_json(model / RECIPE)["recipe"]["model"]["backbone"]
    return model / RUN_ONNX if backbone.startswith(FUNCTION) else None


def initialise_backbone(backbone: nn.Module, source: Path) -> None:
    """Copy into `backbone` the weights in a run folder, a checkpoint or a file of weights.

    Raises:
        UserError: If `source` cannot be read, or its layers have other shapes.
    """
    weights, options = _read(source)
    cure = "It is none of the backbones that facenoise knows."
    if options:
        cure = f"Set model.backbone={options.backbone} and model.embedding_size={options.embedding_size}."
    require(load_matching(backbone, weights), f"The backbone in {source} has other layers than this recipe's. {cure}")


def _read(model: Path) -> tuple[Any, Model | None]:
    """Return the object that holds the backbone's weights, and the backbone's options if it is a known one."""
    require(
        model.suffix.lower() not in (".onnx", ".npz") and (model.exists() or str(model).lower() not in MODEL_NAMES),
        f"{model} has no PyTorch weights. Give a run folder, a checkpoint, or a model.pt from arcface_torch.",
    )
    path = _find(model)
    content = read_weights(path)
    if isinstance(content, dict) and isinstance(content.get("format"), int):
        check_format(content, path, CHECKPOINT_FORMAT)
        require("backbone" in content, f"{path} is a part of a head. Give its folder, or the {STATE} there.")
        return content["backbone"], Model(**content["recipe"]["model"])
    recognised = recognise(content)
    if not recognised:
        return content, None
    options, weights = recognised
    return weights, options
