"""Makes an fp16 or int8 copy of an ONNX embedder, and measures it against the original."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.errors import UserError, first_line, is_out_of_memory

_BATCH = 16
_TIMED_IMAGES = 20
# Only where the time and the size are. With 8 bits between other steps too, a model loses more and gains nothing.
_INT8_OPERATORS = ["Conv", "Gemm", "MatMul"]


class Comparison(NamedTuple):
    """A copy beside its original. Each pair of numbers has the original's first."""

    difference: float  # The largest distance between their embeddings, relative to the original's length.
    mean_cosine: float
    lowest_cosine: float
    megabytes: tuple[float, float]
    milliseconds: tuple[float, float]  # For one image, on this CPU.

    def describe(self) -> str:
        cosines = f"{self.mean_cosine:.4f} on average, and {self.lowest_cosine:.4f} at worst"
        sizes = f"{self.megabytes[1]:.1f} MB against {self.megabytes[0]:.1f}"
        times = f"{self.milliseconds[1]:.1f} ms an image against {self.milliseconds[0]:.1f}"
        return f"Its embeddings have a cosine to fp32's of {cosines}. It takes {sizes}, and on this CPU {times}."


def write_fp16(original: Path, path: Path) -> None:
    """Its input and output stay float32."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    with _converting("fp16"):
        model = convert_float_to_float16(onnx.load(original), keep_io_types=True)
        OnnxModel.graph_topological_sort(model.graph)  # The converter puts its casts last.
        onnx.save(model, path)


def write_int8(original: OnnxEmbedder, path: Path, images: Tensor) -> None:
    """Weights get 8 bits and a scale for each channel. Activations get the range that they have on the `images`."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    convention = original.convention
    size = convention.batch or _BATCH
    full = (batch for batch in images.split(size) if len(batch) == size)
    batches = ({convention.input: convention.prepare(batch, original.formats[0])} for batch in full)

    class Reader(CalibrationDataReader):
        def get_next(self) -> object:
            return next(batches, None)

    with _converting("int8"):
        quantize_static(
            original.path,
            path,
            Reader(),
            op_types_to_quantize=_INT8_OPERATORS,
            per_channel=True,
            # Without VNNI, x86 adds products in 16 bits, which weights of all 8 would overflow.
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
        )


@contextmanager
def _converting(precision: str) -> Iterator[None]:
    """The converters advise their own users through the root logger, and their errors share no base class."""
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
    """On (n, 3, 112, 112) `images`."""
    expected, found = (torch.cat([each.forward(batch) for batch in images.split(_BATCH)]) for each in (original, copy))
    cosines = torch.cosine_similarity(expected, found)
    return Comparison(
        difference=float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max()),
        mean_cosine=float(cosines.mean()),
        lowest_cosine=float(cosines.min()),
        megabytes=(original.path.stat().st_size / 1e6, copy.path.stat().st_size / 1e6),
        milliseconds=(_milliseconds(original, images), _milliseconds(copy, images)),
    )


def _milliseconds(embedder: OnnxEmbedder, images: Tensor) -> float:
    times = []
    for image in images[:_TIMED_IMAGES].split(1):
        start = time.perf_counter()
        embedder.forward(image)
        times.append(time.perf_counter() - start)
    return 1000 * sorted(times)[len(times) // 2]
