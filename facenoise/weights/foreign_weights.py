"""Finds a backbone's weights, by their names, in a file that another trainer saved."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from facenoise.networks.backbones import BACKBONES, Model
from facenoise.networks.iresnet import BLOCKS
from facenoise.networks.vit import SIZES

Weights = dict[str, Tensor]
_STEP_COUNT = "num_batches_tracked"  # This buffer of batch norm has no effect, and not every file has it.
# A backbone's weights may be nested under this many keys and prefixes, such as state_dict, model, net and module.
_MAX_NESTING = 6


def load_matching(backbone: nn.Module, content: Any) -> bool:
    """Copy into `backbone` the weights in a file's `content` that have its names and shapes. Return whether any do."""
    shapes = _shapes(backbone.state_dict())
    for weights in _groups(content):
        if _shapes(weights) == shapes:
            backbone.load_state_dict(backbone.state_dict() | weights)
            return True
    return False


def recognise(content: Any) -> tuple[Model, Weights] | None:
    """Return the face backbone whose weights are in a file's `content`, and those weights under our names.

    The file may name them as facenoise does, or as arcface_torch does. Their order does not matter.
    """
    for weights in _groups(content):
        for backbone, our_name in _namings():
            if weights.keys() != our_name.keys():
                continue
            renamed = {ours: weights[theirs] for theirs, ours in our_name.items()}
            # Every face backbone ends in a batch norm of the embedding. A model needs at least 2 dimensions.
            embedding_size = max(list(renamed.values())[-1].numel(), 2)
            model = Model(backbone=backbone, embedding_size=embedding_size)
            if _shapes(renamed) == _shapes_of(model):
                return model, renamed
    return None


@cache
def _namings() -> list[tuple[str, dict[str, str]]]:
    """Return each face backbone with a map from a file's names to ours, once for each way of naming its weights."""
    namings = []
    for backbone in BACKBONES:
        model = Model(backbone=backbone)
        if model.is_for_faces:
            ours = list(_shapes_of(model))
            namings.append((backbone, dict(zip(ours, ours, strict=True))))
            if their_layers := _arcface_torch_layers(backbone):
                namings.append((backbone, _rename_layers(ours, their_layers)))
    return namings


def _rename_layers(ours: list[str], their_layers: list[str]) -> dict[str, str]:
    """Return a map from another trainer's weight names to `ours`, given its name for each of our layers in order."""
    layer_of = {name: name.rpartition(".")[0] for name in ours}
    # A ViT's two embeddings are bare parameters, so each is renamed as a whole.
    layer_of |= {name: name for name in ours if name.endswith((".positions", ".hidden_token"))}
    their_layer = dict(zip(dict.fromkeys(layer_of.values()), their_layers, strict=True))
    return {their_layer[layer] + name.removeprefix(layer): name for name, layer in layer_of.items()}


def _arcface_torch_layers(backbone: str) -> list[str]:
    """Return arcface_torch's names for the layers that have weights, in our order. It lacks some of our backbones."""
    if backbone.startswith("iresnet"):
        return _iresnet_layers(BLOCKS[int(backbone.removeprefix("iresnet"))])
    if backbone.startswith("vit_"):
        return _vit_layers(SIZES[backbone.removeprefix("vit_")].blocks)
    return _mobilefacenet_layers() if backbone in ("mbf", "mobilefacenet") else []


def _iresnet_layers(blocks_in_stage: tuple[int, ...]) -> list[str]:
    branch = ["bn1", "conv1", "bn2", "prelu", "conv2", "bn3"]
    shortcut = ["downsample.0", "downsample.1"]
    layers = ["conv1", "bn1", "prelu"]
    for stage, blocks in enumerate(blocks_in_stage, 1):
        for block in range(blocks):
            layers += [f"layer{stage}.{block}.{name}" for name in (branch + shortcut if block == 0 else branch)]
    return [*layers, "bn2", "fc", "features"]


def _vit_layers(blocks: int) -> list[str]:
    in_block = ["norm1", "norm2", "attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"]
    layers = ["pos_embed", "mask_token", "patch_embed.proj"]
    layers += [f"blocks.{block}.{name}" for block in range(blocks) for name in in_block]
    return [*layers, "norm", "feature.0", "feature.1", "feature.2", "feature.3"]


def _mobilefacenet_layers() -> list[str]:
    def parts(parent: str, count: int) -> list[str]:
        return [f"{parent}.layers.{index}" for index in range(count)]

    layers = [*parts("layers.0", 3), *parts("layers.1", 3)]  # A convolution, a batch norm and a PReLU each.
    # Each of the three stages has one strided bottleneck, and then several residual bottlenecks.
    for strided, residual, count in ((2, 3, 4), (4, 5, 6), (6, 7, 2)):
        for bottleneck in (f"layers.{strided}", *parts(f"layers.{residual}", count)):
            widen, depthwise, narrow = parts(bottleneck, 3)
            layers += [*parts(widen, 3), *parts(depthwise, 3), *parts(narrow, 2)]
    return [*layers, *parts("conv_sep", 3), *parts("features.layers.0", 2), "features.layers.2", "features.layers.3"]


def _shapes_of(model: Model) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return _shapes(model.build().state_dict())


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in _without_counts(weights).items()}


def _groups(content: Any, depth: int = _MAX_NESTING) -> Iterator[Weights]:
    """Yield each group of tensors that could be a backbone: a whole dictionary, or the part under a key or prefix."""
    if not isinstance(content, Mapping):
        return
    tensors = _without_counts(
        {name: value for name, value in content.items() if torch.is_tensor(value) and isinstance(name, str)}
    )
    if tensors:
        yield tensors
    by_prefix: dict[str, Weights] = {}
    for name, tensor in tensors.items():
        prefix, dot, rest = name.partition(".")
        if dot:
            by_prefix.setdefault(prefix, {})[rest] = tensor
    for inner in [*content.values(), *by_prefix.values()] if depth else []:
        yield from _groups(inner, depth - 1)


def _without_counts(weights: Mapping[str, Tensor]) -> Weights:
    return {name: tensor for name, tensor in weights.items() if not name.endswith(_STEP_COUNT)}
