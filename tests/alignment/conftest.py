import numpy as np
import pytest

from facenoise.alignment.detector import Faces
from facenoise.alignment.warp import TEMPLATE


class WholeFrame:
    """Takes any image that is not black for a face that fills it."""

    def __init__(self, *_):
        pass

    def detect(self, images, threshold):
        return [
            Faces(np.ones(n), np.tile([0, 0, 9, 9], (n, 1)), np.tile(TEMPLATE * len(image) / 112, (n, 1, 1)))
            for image in images
            for n in [int(image.any())]
        ]


@pytest.fixture
def no_weights(monkeypatch):
    """Stands in for RetinaFace, for tests of what happens around it."""
    monkeypatch.setattr("facenoise.alignment.locator.RetinaFace", WholeFrame)
    monkeypatch.setattr("facenoise.alignment.locator.load_weights", lambda _: None)
