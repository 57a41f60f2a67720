"""Decodes images with NVIDIA DALI, on the GPU if there is one.

DALI's record reader gives no sample ids and cannot follow a given order, so this module feeds it bytes. A single image
that DALI cannot decode ends its pipeline. OpenCV therefore decodes any unusual image, which also keeps the two loaders
in agreement.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from importlib import metadata

import numpy as np
import torch
from torch import Tensor

from facenoise.data.images import CROP, decode, encode, encode_jpeg, read_header
from facenoise.data.loading.augment import to_inputs
from facenoise.data.loading.loader import ImageLoader, Read, read_batch, read_pixels
from facenoise.devices import cores
from facenoise.errors import first_line
from facenoise.progress import rank_log

# OpenCV takes over after DALI fails on this many batches of intact images. Each failure costs a new pipeline.
_MOST_FAILURES = 3
_THREADS = 4  # DALI's threads only parse headers and feed the GPU's decoder, so a few are enough.


def has_dali() -> bool:
    """Return whether DALI is installed, for any version of CUDA."""
    # PyTorch's libraries share the `nvidia` namespace, and the plain nvidia-dali package is an empty placeholder.
    return any(dist.name.replace("_", "-").startswith("nvidia-dali-cuda") for dist in metadata.distributions())


def _screen(data: bytes) -> bytes:
    """Return bytes that DALI decodes as OpenCV would. An unusual image is decoded here and passed on as a bitmap."""
    header = read_header(data, ("JPEG",))
    is_plain_jpeg = header and header.size == (CROP, CROP) and header.mode == "RGB" and data.endswith(b"\xff\xd9")
    return data if is_plain_jpeg else encode(decode(data), ".bmp")


class DaliDecoder:
    """A pipeline that is fed one batch at a time, so that a failure belongs to the batch just fed."""

    def __init__(self, device: torch.device, batch_size: int) -> None:
        from nvidia.dali import Pipeline, fn, types

        gpu = device.type == "cuda"
        device_id = torch.cuda.current_device() if gpu else None
        with Pipeline(batch_size, min(cores(), _THREADS), device_id, prefetch_queue_depth=1) as pipeline:
            encoded = fn.external_source(name="encoded", dtype=types.DALIDataType.UINT8, ndim=1)
            backend = "mixed" if gpu else "cpu"
            pipeline.set_outputs(
                fn.decoders.image(encoded, device=backend, adjust_orientation=False, jpeg_fancy_upsampling=True)
            )
        pipeline.build()
        self._pipeline = pipeline

    def __call__(self, encoded: Sequence[bytes]) -> Tensor:
        """Return (B, H, W, 3) uint8 RGB on the device, in a buffer that the next call may overwrite."""
        (decoded,) = self._pipeline.run(encoded=[np.frombuffer(data, np.uint8) for data in encoded])
        return torch.from_dlpack(decoded.as_tensor())


def dali_problem(device: torch.device) -> str | None:
    """Return the reason why DALI cannot decode on `device`, or None if it can."""
    try:
        DaliDecoder(device, 1)([encode_jpeg(np.zeros((CROP, CROP, 3), np.uint8))])
    except Exception as error:  # A missing library or a wrong driver version can raise many kinds of error.
        return " ".join(str(error).partition("Stacktrace")[0].split()) or type(error).__name__
    return None


class DaliLoader(ImageLoader):
    """A loader whose workers only read and check bytes. If DALI keeps failing on intact images, OpenCV takes over."""

    name = "DALI"
    failures = 0  # The number of batches of intact images on which DALI has failed.

    def load(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, Tensor]]:
        done = 0
        decoder = None
        with closing(self._in_workers(partial(read_batch, convert=_screen), batches)) as reads:
            while done < len(batches) and self.failures < _MOST_FAILURES:
                read = next(reads)
                try:
                    decoder = decoder or DaliDecoder(self.device, max(map(len, batches)))
                    pixels = decoder(read.content)
                except RuntimeError as error:
                    decoder = None
                    read = self._read_again(batches[done], error)
                    pixels = read.content.to(self.device)
                done += 1
                yield read.ids, to_inputs(pixels)  # `to_inputs` makes a copy, so DALI may reuse its buffer.
        yield from super().load(batches[done:])

    def _read_again(self, ids: np.ndarray, error: RuntimeError) -> Read:
        """Read a failed batch with OpenCV. Unlike DALI, it identifies an image whose damage the header did not show."""
        read = self._counted(read_pixels(self.images, ids))
        if read.reasons:
            return read
        self.failures += 1
        if self.failures == _MOST_FAILURES:
            rank_log.warning("DALI keeps failing on intact images, so OpenCV takes over: %s", first_line(error))
        return read
