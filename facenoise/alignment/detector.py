"""What a face detector gives."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Faces(NamedTuple):
    """The faces in one image, in its pixels."""

    scores: np.ndarray  # (n,)
    boxes: np.ndarray  # (n, 4) left, top, right, bottom
    landmarks: np.ndarray  # (n, 5, 2)


class Detector(Protocol):
    def detect(self, images: Sequence[np.ndarray], threshold: float) -> list[Faces]:
        """`images` are uint8 RGB of any size, and are not scaled. Several threads may call this at once."""
        ...


def padded_side(side: int) -> int:
    """Detectors halve an image five times, so its sides are padded to a multiple of 32."""
    return side + -side % 32
