"""Makes an fp16 or int8 copy of an ONNX embedder, and measures it against the original."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit
from typing import NamedTuple

import torch
from torch import Tensor

from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.errors import UserError, first_line, is_out_of_memory

_BATCH = 16
_TIMED_IMAGES = 20
# The first three operators hold nearly all the weights and work. With the two activations in the list, the 256 levels
# of a layer's output cover only the range that its activation lets through, which is many times narrower.
_INT8_OPERATORS = ["Conv", "Gemm", "MatMul", "Relu", "Clip"]


class Comparison(NamedTuple):
    """The measurements of a converted copy against its original."""

    difference: float  # The largest distance between their embeddings, relative to the original's length.
    mean_cosine: float
    description: str  # Two sentences for the user, which also give the sizes and the speeds.


def write_fp16(original: Path, path: Path) -> None:
    """Write an fp16 copy of the ONNX file `original`. Its input and output stay float32."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    with _converting("fp16"):
        model = convert_float_to_float16(onnx.load(original), keep_io_types=True)
        OnnxModel.graph_topological_sort(model.graph)  # The converter puts its casts last.
        onnx.save(model, path)


def write_int8(original: OnnxEmbedder, path: Path, images: Tensor) -> None:
    """Write an int8 copy, with a scale for each channel's weights. The `images` calibrate the activations' ranges."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    convention = original.convention
    size = convention.batch or _BATCH
    full = (batch for batch in images.split(size) if len(batch) == size)
    batches = ({convention.input: convention.prepare(batch, original.formats[0])} for batch in full)

    class Reader(CalibrationDataReader):
        def get_next(self) -> object:
            return next(batches, None)

    # onnxruntime sums a depthwise convolution in 32 bits on every CPU, so its kernels can use all 8 bits.
    full_range = {"reduce_range": False, "axis": 0}
    with _converting("int8"):
        quantize_static(
            original.path,
            path,
            Reader(),
            op_types_to_quantize=_INT8_OPERATORS,
            per_channel=True,
            # Without VNNI, x86 adds products in 16 bits, which full 8-bit weights would overflow.
            reduce_range=True,
            extra_options={"TensorQuantOverrides": {name: [full_range] for name in _depthwise_kernels(original.path)}},
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
        )


def _depthwise_kernels(path: Path) -> list[str]:
    """Return the names of the weights of the convolutions that have one group for each channel."""
    import onnx

    graph = onnx.load(path).graph
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    return [
        node.input[1]
        for node in graph.node
        for attribute in node.attribute
        if attribute.name == "group" and shapes.get(node.input[1], [])[:2] == [attribute.i, 1]
    ]


@contextmanager
def _converting(precision: str) -> Iterator[None]:
    """Silence a converter's advice on the root logger, and turn its errors, which have no common type, into ours."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        if isinstance(error, OSError) or is_out_of_memory(error):
            raise
        raise UserError(f"onnxruntime cannot convert this model to {precision} ({first_line(error)}).") from None
    finally:
        logging.disable(logging.NOTSET)


def compare(original: OnnxEmbedder, copy: OnnxEmbedder, images: Tensor) -> Comparison:
    """Measure the `copy` against the `original` on (n, 3, 112, 112) `images`."""
    expected, found = (torch.cat([each.forward(batch) for batch in images.split(_BATCH)]) for each in (original, copy))
    cosines = torch.cosine_similarity(expected, found)
    agreement = f"{cosines.mean():.4f} on average, and {cosines.min():.4f} at worst"
    sizes = f"{copy.path.stat().st_size / 1e6:.1f} MB (fp32: {original.path.stat().st_size / 1e6:.1f})"
    times = f"{_milliseconds(copy, images):.1f} ms an image (fp32: {_milliseconds(original, images):.1f})"
    return Comparison(
        difference=float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max()),
        mean_cosine=float(cosines.mean()),
        description=(
            f"Its embeddings have a cosine to fp32's of {agreement}. The file takes {sizes}, and on this CPU {times}."
        ),
    )


def _milliseconds(embedder: OnnxEmbedder, images: Tensor) -> float:
    """Return the median time to embed one image."""
    seconds = [timeit(partial(embedder.forward, image), number=1) for image in images[:_TIMED_IMAGES].split(1)]
    return 1000 * median(seconds)
