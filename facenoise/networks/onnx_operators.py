"""The ONNX operators that face embedders use, written with PyTorch so that they have gradients.

Each function takes the operator's tensors in order, and its settings under their names in the ONNX specification.
A setting is an attribute, or a constant input such as the `axes` of newer opsets.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.networks.layers import is_slow_in_bf16

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}


def _padded(x: Tensor, window: Sequence[int], settings: dict[str, Any], fill: float = 0.0) -> tuple[Tensor, list[int]]:
    """Return the images and the symmetric padding for a convolution or pooling. Other padding is applied here."""
    pads = settings.get("pads", [0, 0, 0, 0])
    mode = settings.get("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        sides = zip(x.shape[2:], window, settings.get("strides", [1, 1]), strict=True)
        totals = [max(-side % stride + size - stride, 0) for side, size, stride in sides]
        halves = [[total // 2 for total in totals], [total - total // 2 for total in totals]]
        pads = halves[0] + halves[1] if mode == "SAME_UPPER" else halves[1] + halves[0]
    top, left, bottom, right = pads
    if (top, left) == (bottom, right):
        return x, [top, left]
    return F.pad(x, (left, right, top, bottom), value=fill), [0, 0]


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **settings: Any) -> Tensor:
    x, padding = _padded(x, weight.shape[2:], settings)
    stride = tuple(settings.get("strides", (1, 1)))
    groups = settings["group"]
    convolve = partial(F.conv2d, stride=stride, padding=padding, dilation=settings.get("dilations", 1), groups=groups)
    if not is_slow_in_bf16(x, groups, stride):
        return convolve(x, weight, bias)
    with torch.autocast("cpu", enabled=False):
        return convolve(x.float(), weight, bias).bfloat16()


def _max_pool(x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, **settings: Any) -> Tensor:
    x, padding = _padded(x, kernel_shape, settings, -math.inf)
    return F.max_pool2d(x, kernel_shape, settings.get("strides", 1), padding, ceil_mode=bool(ceil_mode))


def _average_pool(x: Tensor, *, kernel_shape: list[int], ceil_mode: int = 0, **settings: Any) -> Tensor:
    x, padding = _padded(x, kernel_shape, settings)
    counts_padding = bool(settings.get("count_include_pad"))
    return F.avg_pool2d(x, kernel_shape, settings.get("strides", 1), padding, bool(ceil_mode), counts_padding)


def _batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **settings: Any) -> Tensor:
    """Normalise with the stored statistics, also in training. A small set would give worse ones."""
    return F.batch_norm(x, mean, variance, scale, bias, eps=settings["epsilon"])


def _layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None = None, **settings: Any) -> Tensor:
    return F.layer_norm(x, x.shape[settings["axis"] :], scale, bias, settings["epsilon"])


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **settings: Any) -> Tensor:
    product = settings["alpha"] * ((a.T if settings["transA"] else a) @ (b.T if settings["transB"] else b))
    return product if c is None else product + settings["beta"] * c


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    is_by_channel = slope.numel() == 1 or (slope.dim() >= x.dim() - 1 and slope.numel() == slope.shape[1 - x.dim()])
    return F.prelu(x, slope.flatten()) if is_by_channel else torch.where(x < 0, slope * x, x)


def _clip(x: Tensor, **limits: float) -> Tensor:
    largest = torch.finfo(x.dtype).max
    return F.hardtanh(x, max(limits.get("min", -largest), -largest), min(limits.get("max", largest), largest))


def _reshape(x: Tensor, *, shape: list[int], **_: Any) -> Tensor:
    """Reshape `x`. The conversion has put −1 in the place of the batch size."""
    return x.reshape(shape)


def _expand(x: Tensor, *, shape: list[int]) -> Tensor:
    """Expand every axis but the first, which holds the batch."""
    return x.expand(torch.broadcast_shapes(x.shape, (1, *shape[1:])))


def _concat(*parts: Tensor, axis: int) -> Tensor:
    """Concatenate the parts. A constant, such as a transformer's class token, is repeated for each image."""
    if axis % parts[0].dim():
        images = torch.broadcast_shapes(*(part.shape[:1] for part in parts))[0]
        parts = tuple(part.expand(images, *part.shape[1:]) for part in parts)
    return torch.cat(parts, axis)


def _slice(x: Tensor, *, starts: list[int], ends: list[int], **settings: list[int]) -> Tensor:
    axes = settings.get("axes", range(len(starts)))
    for axis, start, end, step in zip(axes, starts, ends, settings.get("steps", [1] * len(starts)), strict=True):
        x = x[(slice(None),) * (axis % x.dim()) + (slice(start, end, step),)]
    return x


def _gather(x: Tensor, *, axis: int, indices: int | list[int]) -> Tensor:
    if isinstance(indices, int):
        return x.select(axis, indices)
    return torch.stack([x.select(axis, index) for index in indices], axis)


def _split(x: Tensor, *, axis: int, split: list[int] | None = None, num_outputs: int = 0) -> Sequence[Tensor]:
    return x.split(split, axis) if split else x.chunk(num_outputs, axis)


def _squeeze(x: Tensor, *, axes: list[int] | None = None) -> Tensor:
    return x.squeeze(axes or list(range(1, x.dim())))


def _unsqueeze(x: Tensor, *, axes: list[int]) -> Tensor:
    return reduce(torch.unsqueeze, sorted(axis % (x.dim() + len(axes)) for axis in axes), x)


def _pad(x: Tensor, *, pads: list[int], mode: str, constant_value: float = 0.0, value: float = 0.0) -> Tensor:
    # ONNX lists every start and then every end. PyTorch lists a start and an end for each axis, from the last axis on.
    padded_axes = range(x.dim() if mode == "constant" else 2)
    amounts = [pads[-1 - axis - offset] for axis in padded_axes for offset in (x.dim(), 0)]
    return F.pad(x, amounts, _PAD_MODES[mode], constant_value or value or None)


def _resize(x: Tensor, *, sizes: list[int], mode: str, **settings: Any) -> Tensor:
    if mode == "nearest":
        return F.interpolate(x, sizes)
    aligns_corners = settings.get("coordinate_transformation_mode") == "align_corners"
    return F.interpolate(x, sizes, None, f"bi{mode}", aligns_corners, antialias=bool(settings.get("antialias")))


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, keepdims: int, axes: list[int] | None = None, **_: Any) -> Tensor:
        return function(x, dim=axes or list(range(1, x.dim())), keepdim=bool(keepdims))

    return apply


OPERATORS: dict[str, Callable[..., Any]] = {
    # These operators have weights.
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": torch.matmul,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": lambda x, scale, bias, epsilon: F.instance_norm(x, weight=scale, bias=bias, eps=epsilon),
    "PRelu": _prelu,
    # These operators work on each element.
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Pow": torch.pow,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Sum": lambda *parts: reduce(torch.add, parts),
    "Abs": torch.abs,
    "Neg": torch.neg,
    "Exp": torch.exp,
    "Erf": torch.erf,
    "Sqrt": torch.sqrt,
    "Reciprocal": torch.reciprocal,
    "Relu": F.relu,
    "LeakyRelu": lambda x, alpha: F.leaky_relu(x, alpha),
    "Clip": _clip,
    "Gelu": F.gelu,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Softplus": F.softplus,
    "HardSigmoid": lambda x, alpha, beta: F.hardtanh(alpha * x + beta, 0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "Cast": lambda x, **_: x,  # The recipe's precision decides the number type.
    # These operators combine the elements along some axes.
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "Resize": _resize,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMax": _reduction(torch.amax),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "LpNormalization": lambda x, axis, p: F.normalize(x, p, axis),
    "Softmax": lambda x, axis: x.softmax(axis),
    # These operators rearrange the elements.
    "Reshape": _reshape,
    "Flatten": lambda x, axis: x.reshape(-1, math.prod(x.shape[axis:])),
    "Transpose": lambda x, perm: x.permute(perm),
    "Expand": _expand,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Pad": _pad,
}
