"""Measures the sharpness of aligned crops."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch

from facenoise.data.images import BadImage, Images, decode_grey
from facenoise.devices import cores
from facenoise.distributed import gather_rows, own_span
from facenoise.progress import track

_FACE = np.s_[36:104, 24:88]  # From the eyebrows to the mouth, which leaves out the background and any black border.
_CHUNK = 1024  # The number of crops that the threads share at a time.


def sharpness_of(encoded: bytes) -> float:
    """Return the fine detail of a crop's face as a percentage of its contrast, or NaN if it cannot be decoded.

    It is the standard deviation of the Laplacian divided by that of the grey levels, so a dark face is not blurred.
    """
    try:
        face = decode_grey(encoded)[_FACE]
    except BadImage:
        return np.nan
    detail = cv2.meanStdDev(cv2.Laplacian(face, cv2.CV_16S))[1].item()
    return 100 * detail / max(cv2.meanStdDev(face)[1].item(), 1)


def measure_sharpness(crops: Images) -> np.ndarray:
    """Return (N,) the `sharpness_of` each crop. Every rank must call this, and the ranks share the work."""
    own = np.arange(len(crops))[own_span(len(crops))]
    chunks = np.split(own, range(_CHUNK, len(own), _CHUNK))
    workers = cores()
    parts: list[np.ndarray] = []
    with ThreadPoolExecutor(workers) as pool:
        for chunk in track(chunks, len(chunks), "Measuring sharpness"):
            encoded = crops.read(chunk)
            shares = [
                encoded[span[0] : span[-1] + 1] for span in np.array_split(range(len(chunk)), workers) if len(span)
            ]
            parts += pool.map(lambda share: np.array(list(map(sharpness_of, share)), np.float32), shares)
    measured = torch.from_numpy(np.concatenate([np.empty(0, np.float32), *parts]))
    return gather_rows(measured, len(crops)).numpy().astype(np.float16)
