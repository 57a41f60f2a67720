"""The interface of a face detector."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Faces(NamedTuple):
    """The faces found in one image. Coordinates are in that image's pixels."""

    scores: np.ndarray  # (n,)
    boxes: np.ndarray  # (n, 4) left, top, right, bottom
    landmarks: np.ndarray  # (n, 5, 2)
    sure_score: float = 1.0  # The score at and above which this detector is sure of a face.


class Detector(Protocol):
    """A model that finds faces and their five landmarks. Several threads may call it at once."""

    def detect(self, images: Sequence[np.ndarray], threshold: float) -> list[Faces]:
        """Return, for each image, the faces whose score exceeds `threshold`.

        Args:
            images: (height, width, 3) uint8 RGB images, each of any size. The detector does not resize them.
            threshold: A score between 0 and 1.
        """
        ...


def padded_side(side: int) -> int:
    """Round `side` up to a multiple of 32, because the detectors halve an image five times."""
    return side + -side % 32
