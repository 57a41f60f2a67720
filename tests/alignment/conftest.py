import numpy as np
import pytest

from facenoise.alignment.detector import Faces
from facenoise.alignment.warp import TEMPLATE


class WholeFrame:
    """Takes any image that is not black for a face that fills it."""

    def __init__(self, *_):
        pass

    def detect(self, images, threshold):
        return [self.faces_in(image) for image in images]

    def faces_in(self, image):
        count = int(image.any())
        landmarks = TEMPLATE * len(image) / 112
        return Faces(np.ones(count), np.tile([0, 0, 9, 9], (count, 1)), np.tile(landmarks, (count, 1, 1)))


@pytest.fixture
def no_weights(monkeypatch):
    """Stands in for RetinaFace, for tests of what happens around it."""
    monkeypatch.setattr("facenoise.alignment.locator.RetinaFace", WholeFrame)
    monkeypatch.setattr("facenoise.alignment.locator.load_weights", lambda _: None)
