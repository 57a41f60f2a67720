"""Decoding with NVIDIA DALI, on the GPU if there is one.

DALI's own record reader gives no sample ids and cannot follow our order, so we feed it bytes. One image that it
cannot decode ends its pipeline, so OpenCV remains the judge of anything unusual, and both loaders agree.
"""

import io
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from facenoise.data.images import CROP, Images, decode
from facenoise.data.loading.augment import to_inputs
from facenoise.data.loading.loader import ImageLoader, Read, read_batch, read_pixels
from facenoise.devices import cores
from facenoise.progress import log


def has_dali() -> bool:
    # `nvidia` is a namespace that torch's CUDA libraries share, and plain nvidia-dali is an empty placeholder.
    return any(dist.name.replace("_", "-").startswith("nvidia-dali-cuda") for dist in metadata.distributions())


def _is_plain_jpeg(data: bytes) -> bool:
    try:
        header = Image.open(io.BytesIO(data), formats=["JPEG"])
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return header.size == (CROP, CROP) and header.mode == "RGB" and data.endswith(b"\xff\xd9")


def _screen(data: bytes) -> bytes:
    """Bytes that DALI should decode as OpenCV would: anything unusual is decoded here and handed on as a bitmap."""
    return data if _is_plain_jpeg(data) else cv2.imencode(".bmp", decode(data)[..., ::-1])[1].tobytes()


def _read_screened(images: Images, ids: np.ndarray) -> Read:
    return read_batch(images, ids, _screen)


class DaliLoader(ImageLoader):
    """The workers only read and screen."""

    name = "DALI"

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        pipeline = None
        for ids, read in zip(batches, self._in_workers(_read_screened, batches), strict=True):
            pipeline = pipeline or self._build(max(map(len, batches)))
            try:
                (decoded,) = pipeline.run(encoded=[np.frombuffer(data, np.uint8) for data in read.content])
            except RuntimeError:
                # Damage that the header did not show. DALI does not say in which image.
                pipeline, read = None, self._counted(read_pixels(self.images, ids))
                if not read.reasons:
                    log.warning("DALI failed on a batch that OpenCV can decode. Try runtime.loader=opencv.")
                pixels = read.content.to(self.device)
            else:
                pixels = torch.from_dlpack(decoded.as_tensor())
            yield read.ids, to_inputs(pixels)  # A copy, so DALI may use its buffer again.

    def _build(self, batch_size: int) -> Any:
        from nvidia.dali import Pipeline, fn, types

        gpu = self.device.type == "cuda"
        device_id = torch.cuda.current_device() if gpu else None
        # With one batch in flight, a failure belongs to the batch just fed.
        with Pipeline(batch_size, min(cores(), 4), device_id, prefetch_queue_depth=1) as pipeline:
            encoded = fn.external_source(name="encoded", dtype=types.DALIDataType.UINT8, ndim=1)
            backend = "mixed" if gpu else "cpu"
            pipeline.set_outputs(
                fn.decoders.image(encoded, device=backend, adjust_orientation=False, jpeg_fancy_upsampling=True)
            )
        pipeline.build()
        return pipeline
