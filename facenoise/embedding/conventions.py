"""Describes the input that a model expects, and finds which output of an ONNX model is the embedding."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from facenoise.data.images import CROP
from facenoise.errors import UserError, require, suggest
from facenoise.networks.inputs import CHANNELS, NARROW, SCALINGS, USUAL_SCALING, InputAdapter, PixelFormat, is_narrow

METADATA_KEY = "facenoise.input"
_TYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(double)": "float64",
    "tensor(uint8)": "uint8",
}
_FIRST_NODES = 8  # InsightFace looks at this many nodes to tell how a model scales its pixels.
_EMBEDDING_WORDS = ("emb", "feat", "fc1")
_MIN_WIDTH = 16  # Among several outputs, a narrower one is taken for a norm or a quality score.


def possible_formats(channels: str | None, scaling: str | None, likeliest: str = USUAL_SCALING) -> list[PixelFormat]:
    """Return the formats with the given `channels` and `scaling`, where None means any. The likeliest comes first."""
    orders = [channels.lower()] if channels else CHANNELS
    scalings = [scaling.lower()] if scaling else sorted(SCALINGS, key=lambda name: name != likeliest)
    return [PixelFormat(order, name) for order in orders for name in scalings]


@dataclass(frozen=True)
class ModelOptions:
    """The options for another trainer's model. Each overrides both the file's metadata and the trial.

    Attributes:
        channels: One of `CHANNELS`.
        scaling: One of `SCALINGS`.
        embedding: The name of the output that is the embedding.
    """

    channels: str | None = None
    scaling: str | None = None
    embedding: str | None = None

    def __post_init__(self) -> None:
        for option, value, choices in (("channels", self.channels, CHANNELS), ("scaling", self.scaling, SCALINGS)):
            require(
                value is None or value.lower() in choices, f"--{option} is one of {', '.join(choices)}, not '{value}'."
            )


@dataclass(frozen=True)
class Convention:
    """The description of an ONNX model's input and output.

    Attributes:
        input: The input's name.
        size: The width and height of the input images.
        formats: The pixel formats that the model may have been trained with, the likeliest first.
        channels_last: Whether the layout is (B, H, W, C), not (B, C, H, W).
        number_type: NumPy's name for the type of the input.
        batch: The only batch size that the model takes, or None if it takes any.
        output: The name of the output that is the embedding.
    """

    input: str
    size: tuple[int, int]
    formats: list[PixelFormat]
    channels_last: bool
    number_type: str
    batch: int | None
    output: str

    def prepare(self, images: Tensor, pixels: PixelFormat) -> np.ndarray:
        """Return the model's input for (B, 3, H, W) RGB in [-1, 1]. The images are crops, or have the model's size."""
        images = InputAdapter(pixels, self.size, self.channels_last)(images)
        if self.number_type == "uint8":
            images = images.round().clamp(0, 255)
        return np.ascontiguousarray(images.numpy(), self.number_type)

    def describe(self) -> str:
        """Return a clause that names the embedding, and says how crops are fitted to the input."""
        width, height = self.size
        clause = f"its embedding is '{self.output}'"
        if is_narrow(self.size):
            clause += f". It sees the middle {NARROW} of a crop's {CROP} columns"
        return clause if height == CROP else f"{clause}. Crops are resized to {width}×{height}"


def own_metadata(input_name: str) -> dict[str, str]:
    """Return the metadata of our exports. It names the input, so it lapses if somebody adds steps before that input."""
    return {METADATA_KEY: json.dumps({"input": input_name, "channels": "rgb", "scaling": USUAL_SCALING})}


def read_convention(path: Path, session: Any, node_names: Sequence[str], options: ModelOptions) -> Convention:
    """Return the convention that follows from the graph in onnxruntime's `session`, its metadata and the `options`.

    Raises:
        UserError: If the model does not take one batch of images, in a shape to which a crop can be fitted.
    """
    inputs = session.get_inputs()
    found = "; ".join(f"'{each.name}', {each.type} of shape {each.shape}" for each in inputs) or "nothing"
    no_embedder = f"{path} is no face embedder: it must take one batch of images, but it takes {found}."
    require(len(inputs) == 1 and len(inputs[0].shape) == 4 and inputs[0].type in _TYPES, no_embedder)
    (images,) = inputs
    batch, *sides = (side if isinstance(side, int) and side > 0 else None for side in images.shape)
    channels_last = sides[2] in (1, 3) and sides[0] not in (1, 3)
    colours, height, width = (sides[2], *sides[:2]) if channels_last else sides
    require(colours in (None, 1, 3), no_embedder)
    size = (width or height or CROP, height or width or CROP)
    require(
        size[0] == size[1] or is_narrow(size),
        f"{path} takes images of {size[0]}×{size[1]}, but crops are square, or {NARROW}×{CROP} without their sides.",
    )

    stated = _stated(session, images.name)
    scaling = options.scaling or stated.get("scaling") or ("0..255" if _TYPES[images.type] == "uint8" else None)
    channels = "grey" if colours == 1 else options.channels or stated.get("channels")
    return Convention(
        input=images.name,
        size=size,
        formats=possible_formats(channels, scaling, _likeliest_scaling(node_names)),
        channels_last=channels_last,
        number_type=_TYPES[images.type],
        batch=batch,
        output=session.get_outputs()[0].name,
    )


def choose_output(path: Path, outputs: dict[str, Any], named: str | None) -> str:
    """Return the name of the embedding: `named` if given, or else the only one of the `outputs` that could be it.

    Raises:
        UserError: If the `named` output does not exist, or if no single output stands out.
    """
    if named:
        require(named in outputs, f"{path} has no output '{named}'. {suggest(named, outputs)}")
        return named
    vectors = [name for name, value in outputs.items() if np.squeeze(value).ndim == 1 and np.size(value) >= _MIN_WIDTH]
    by_name = [name for name in vectors if any(word in name.lower() for word in _EMBEDDING_WORDS)]
    for candidates in (list(outputs), vectors, by_name):
        if len(candidates) == 1:
            return candidates[0]
    listed = ", ".join(f"'{name}' of shape {np.shape(value)}" for name, value in outputs.items())
    raise UserError(f"{path} has the outputs {listed}. If one is a face's embedding, name it with --embedding.")


def _stated(session: Any, input_name: str) -> dict[str, str]:
    """Return the pixel format that the metadata states for this input, if the file is one of our exports."""
    recorded = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
    return json.loads(recorded) if recorded == own_metadata(input_name)[METADATA_KEY] else {}


def _likeliest_scaling(node_names: Sequence[str]) -> str:
    """Apply InsightFace's rule: a model from MXNet scales the pixels itself, in its first nodes."""
    names = node_names[:_FIRST_NODES]
    subtracts = any(name.startswith(("Sub", "_minus")) for name in names)
    multiplies = any(name.startswith(("Mul", "_mul")) for name in names)
    return "0..255" if subtracts and multiplies else USUAL_SCALING
