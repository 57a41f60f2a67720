"""What a face detector gives."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Faces(NamedTuple):
    """The faces in one image, in its pixels."""

    scores: np.ndarray  # (n,)
    boxes: np.ndarray  # (n, 4) left, top, right, bottom
    landmarks: np.ndarray  # (n, 5, 2)
    sure_score: float = 1.0  # From this score on, the detector that found them is sure of a face.


class Detector(Protocol):
    """Finds faces and their five landmarks. Several threads may call it at once."""

    def detect(self, images: Sequence[np.ndarray], threshold: float) -> list[Faces]:
        """For each image, the faces that score over `threshold`.

        Args:
            images: (height, width, 3) uint8 RGB, each of any size. They are searched as they are, never scaled.
            threshold: From 0 to 1.
        """
        ...


def padded_side(side: int) -> int:
    """Detectors halve an image five times, so its sides are padded to a multiple of 32."""
    return side + -side % 32
