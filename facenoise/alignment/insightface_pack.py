"""One of InsightFace's detector packs in place of our RetinaFace."""

import os
from collections.abc import Sequence
from threading import Lock

import numpy as np

from facenoise.alignment.detector import Faces, padded_side
from facenoise.errors import UserError


class InsightFacePack:
    """A `Detector` that InsightFace runs.

    Args:
        pack: A folder of ONNX files, or a name such as buffalo_l, which InsightFace downloads.

    Raises:
        UserError: If InsightFace is not installed, or the pack has no detector that gives landmarks.
    """

    def __init__(self, pack: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            from insightface.app import FaceAnalysis
        except ImportError as error:
            raise UserError(
                f"--detector needs InsightFace ({error}). docs/alignment.md says how to install it."
            ) from None
        try:
            # By default it would keep a session for every size of photo.
            self.model = FaceAnalysis(pack, allowed_modules=["detection"], static_shape_sessions=False).det_model
        except Exception as error:  # From a failed download to an assertion that the pack has a detector.
            raise UserError(f"InsightFace cannot load a detector from '{pack}' ({error!r}). Check the name.") from None
        if not self.model.use_kps:
            raise UserError(f"The detector in '{pack}' gives no landmarks. Choose another, such as buffalo_l.")
        self.lock = Lock()  # It keeps caches, and onnxruntime uses every core for one image.

    def detect(self, images: Sequence[np.ndarray], threshold: float) -> list[Faces]:
        return [self._detect(image, threshold) for image in images]

    def _detect(self, image: np.ndarray, threshold: float) -> Faces:
        # Padded here, since InsightFace would scale the image to fit its input.
        height, width = map(padded_side, image.shape[:2])
        bgr = np.zeros((height, width, 3), np.uint8)
        bgr[: image.shape[0], : image.shape[1]] = image[..., ::-1]
        with self.lock:
            boxes, landmarks = self.model.detect(bgr, input_size=(width, height), det_thresh=threshold)
        return Faces(scores=boxes[:, 4], boxes=boxes[:, :4], landmarks=landmarks)
