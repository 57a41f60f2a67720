"""Checkpoints: tensors and plain values, which load without running any code."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from facenoise.errors import UserError, require
from facenoise.files import FORMAT, check_format, staged
from facenoise.models.backbones import Model

LATEST = Path("checkpoints", "last.pt")


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    # Through our own file object, a full disk is an OSError that says so.
    with staged(path) as scratch, scratch.open("wb") as file:
        torch.save({"format": FORMAT, **content}, file)


def _read(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # A damaged archive or pickle can raise nearly anything.
        raise UserError(
            f"{path} is not a checkpoint, or is cut or damaged, or holds more than tensors and plain values. "
            "Restore it from a copy."
        ) from None


def load_checkpoint(path: Path) -> dict[str, Any]:
    content = _read(path)
    check_format(content, path)
    return content


def find_checkpoint(model: Path) -> Path:
    """`model` is a run folder or a checkpoint."""
    require(model.exists(), f"{model} does not exist. Give a run folder or a checkpoint.")
    path = model / LATEST if model.is_dir() else model
    require(path.is_file(), f"{model} holds no {LATEST}. Give the folder of a run that has finished an epoch.")
    return path


def load_backbone(model: Path) -> nn.Module:
    content = load_checkpoint(find_checkpoint(model))
    backbone = Model(**content["recipe"]["model"]).build()
    backbone.load_state_dict(content["backbone"])
    return backbone.eval()


def initialise_backbone(backbone: nn.Module, source: Path) -> None:
    """Copy weights from one of our runs, or from a model.pt of InsightFace's arcface_torch."""
    path = find_checkpoint(source)
    content = _read(path)
    if isinstance(content, dict) and "format" in content:
        check_format(content, path)
        content = content["backbone"]
    # Their layers have other names than ours, but the same order.
    ours, theirs = backbone.state_dict(), list(content.values()) if isinstance(content, dict) else []
    require(
        [getattr(tensor, "shape", None) for tensor in theirs] == [tensor.shape for tensor in ours.values()],
        f"The backbone in {path} has other layers than this recipe's. "
        "Set model.backbone and model.embedding_size to what it was trained with.",
    )
    backbone.load_state_dict(dict(zip(ours, theirs, strict=True)))
