"""Weights that another trainer saved, such as arcface_torch. Its layers have other names, but our order."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from facenoise.models.backbones import BACKBONES, Model

_STEP_COUNT = "num_batches_tracked"  # Batch norm's. It has no effect, and not every file has it.
_DEEPEST = 3  # Wrappers around the backbone's weights, such as state_dict, module and backbone.


def load_matching(backbone: nn.Module, content: Any) -> bool:
    """Copies into `backbone` the weights in a file's `content` that have its shapes. False if none have."""
    ours = _without_counts(backbone.state_dict())
    shapes = [tensor.shape for tensor in ours.values()]
    for theirs in _weight_lists(content):
        if [tensor.shape for tensor in theirs] == shapes:
            backbone.load_state_dict(backbone.state_dict() | dict(zip(ours, theirs, strict=True)))
            return True
    return False


def recognise(content: Any) -> Model | None:
    """The face backbone whose weights are in a file's `content`, by their shapes."""
    for theirs in _weight_lists(content):
        shapes = [tensor.shape for tensor in theirs]
        # Every face backbone ends in a batch norm of the embedding.
        if len(shapes[-1]) != 1 or shapes[-1][0] < 2:
            continue
        for name in BACKBONES:
            model = Model(backbone=name, embedding_size=shapes[-1][0])
            if model.is_for_faces and _shapes_of(model) == shapes:
                return model
    return None


def _shapes_of(model: Model) -> list[torch.Size]:
    with torch.device("meta"):
        return [tensor.shape for tensor in _without_counts(model.build().state_dict()).values()]


def _weight_lists(content: Any, depth: int = _DEEPEST) -> Iterator[list[Tensor]]:
    """Each run of tensors that could be a backbone's: a whole dictionary's, or those under one key or one prefix."""
    if not isinstance(content, Mapping):
        return
    tensors = _without_counts(
        {name: value for name, value in content.items() if torch.is_tensor(value) and isinstance(name, str)}
    )
    if tensors:
        yield list(tensors.values())
    by_prefix: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        prefix, dot, rest = name.partition(".")
        if dot:
            by_prefix.setdefault(prefix, {})[rest] = tensor
    for inner in [*content.values(), *by_prefix.values()] if depth else []:
        yield from _weight_lists(inner, depth - 1)


def _without_counts(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in weights.items() if not name.endswith(_STEP_COUNT)}
