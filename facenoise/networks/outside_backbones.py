"""Backbones whose code is not ours: a recipe's own function, or one of timm's networks."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from facenoise.data.images import CROP
from facenoise.errors import UserError, first_line, require, suggest
from facenoise.networks.small import Shrink

# CIFAR's images are enlarged to this side for a frozen network, which would reduce 32×32 pixels to a single cell.
_FROZEN_SIDE = 96


class Outside(nn.Module):
    """A wrapper that passes images to `network` in PyTorch's default layout, which code that calls `view` relies on."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.contiguous())


def from_function(function: Callable[..., Any], embedding_size: int, dropout: float) -> nn.Module:
    """Return the module that `function` builds. It is passed whichever of the two numbers it takes.

    Raises:
        UserError: If the result is not a module from (B, 3, 112, 112) to (B, embedding_size).
    """
    arguments = _arguments_for(function, {"embedding_size": embedding_size, "dropout": dropout})
    takes_dropout = "dropout" in arguments.arguments or len(arguments.arguments) == 2
    require(takes_dropout or not dropout, "model.dropout is set, but model.backbone's function takes no `dropout`.")
    network = function(*arguments.args, **arguments.kwargs)
    require(
        isinstance(network, nn.Module), f"model.backbone's function must return a torch.nn.Module, not {network!r}."
    )
    shape = _output_shape(network, "model.backbone's module")
    require(
        shape == (embedding_size,),
        f"model.backbone's module gives an image the shape {shape}, but model.embedding_size is {embedding_size}.",
    )
    return Outside(network)


def _arguments_for(function: Callable[..., Any], values: dict[str, float]) -> inspect.BoundArguments:
    """Bind the `values` by name where `function` has that name, and otherwise in order to its required parameters."""
    signature = inspect.signature(function)
    named = {name: value for name, value in values.items() if name in signature.parameters}
    needed = [
        name
        for name, parameter in signature.parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and name not in named
    ]
    others = [value for name, value in values.items() if name not in named]
    try:
        return signature.bind(**named, **dict(zip(needed, others, strict=False)))
    except TypeError as error:
        raise UserError(f"model.backbone's function may ask only for (embedding_size, dropout): {error}.") from None


class _Standardise(nn.Module):
    """A layer that converts images in [-1, 1] to a pretrained network's scaling. `mean` is for levels in [0, 1]."""

    def __init__(self, mean: tuple[float, ...], deviation: tuple[float, ...]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean)[:, None, None], persistent=False)
        self.deviation = nn.Buffer(torch.tensor(deviation)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return ((images + 1) / 2 - self.mean) / self.deviation


def _timm_network(name: str, side: int, *, pretrained: bool) -> tuple[nn.Sequential, int]:
    """Return timm's network `name` without its classifier, and the number of features that it gives.

    The network takes images of `side`×`side` pixels in [-1, 1].

    Raises:
        UserError: If timm is not installed or has no such network, or its weights cannot be downloaded.
    """
    require(find_spec("timm"), f"The network timm:{name} needs timm: pip install timm")
    import timm

    # Prefixes such as hf-hub: are refused, because a stored recipe must not be able to name an address or a folder.
    if ":" in name or not timm.is_model(name):
        raise UserError(
            f"timm has no network '{name}'. {suggest(name, timm.list_models(f'{name[:3]}*') or ['resnet18'])}"
        )
    try:
        has_fixed_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
        size: dict[str, Any] = {"img_size": side} if has_fixed_size else {}
        network: Any = timm.create_model(name, pretrained=pretrained, num_classes=0, **size)
    except Exception as error:  # The hub's errors share no base class.
        raise UserError(f"timm cannot make {name} for {side}×{side} images ({first_line(error)}).") from None
    (width,) = _output_shape(network, f"timm's {name}", side)
    return nn.Sequential(_Standardise(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]), network), width


def from_timm(name: str, embedding_size: int, dropout: float, *, pretrained: bool) -> nn.Module:
    """Return timm's network `name` for face crops, followed by a linear layer and a batch norm."""
    network, width = _timm_network(name, CROP, pretrained=pretrained)
    linear = nn.Linear(width, embedding_size, bias=False)
    return Outside(nn.Sequential(*network, nn.Dropout(dropout), linear, nn.BatchNorm1d(embedding_size)))


@cache
def frozen_timm(name: str) -> tuple[nn.Module, int]:
    """Return timm's pretrained network `name` for CIFAR's images, and its number of features.

    A process builds the network once, and all its runs share it.
    """
    with torch.random.fork_rng([]):  # The first run must draw the same random numbers as a later run would.
        network, width = _timm_network(name, _FROZEN_SIDE, pretrained=True)
    return nn.Sequential(Shrink(_FROZEN_SIDE), network), width


@torch.no_grad()
def _output_shape(network: nn.Module, title: str, side: int = CROP) -> tuple[int, ...]:
    """Return the shape of the network's output for one image. The pass also gives any lazy layers their sizes."""
    try:
        return tuple(network.eval()(torch.zeros(2, 3, side, side)).shape[1:])
    except (RuntimeError, AssertionError, AttributeError, ValueError) as error:
        raise UserError(
            f"{title} must take (B, 3, {side}, {side}) and give one tensor ({first_line(error)})."
        ) from None
    finally:
        network.train()
