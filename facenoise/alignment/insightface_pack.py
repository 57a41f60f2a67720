"""Runs the detector of an InsightFace pack in place of the built-in RetinaFace."""

import os
from collections.abc import Sequence
from pathlib import Path
from threading import Lock

import numpy as np
import torch

from facenoise.alignment.detector import Faces, padded_side
from facenoise.errors import UserError, first_line, require, suggest
from facenoise.files import sha256_of
from facenoise.weights.pretrained import PACKS, pack_detector

# SCRFD scores lower than RetinaFace. SCRFD-2.5G gives LFW's clear faces a median of 0.84, and 95% of them over 0.77.
_SURE_SCORE = 0.75
_INSTALLED_PACKS = Path("~/.insightface/models")
_CUDA = "CUDAExecutionProvider"


class InsightFacePack:
    """A `Detector` that runs through the InsightFace library.

    Args:
        pack: A folder of ONNX files, or a name such as buffalo_l, which is downloaded once.
        device: The device to run on, if onnxruntime supports it.

    Attributes:
        sha256: The digest of the detector's file.

    Raises:
        UserError: If InsightFace is not installed, or the pack has no detector that gives landmarks.
    """

    def __init__(self, pack: str, device: torch.device) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime
            from insightface.app import FaceAnalysis
            from insightface.model_zoo import get_model
        except ImportError as error:
            raise UserError(
                f"--detector needs InsightFace ({error}). docs/alignment.md says how to install it."
            ) from None
        path = _find(pack)
        providers: list[object] = ["CPUExecutionProvider"]
        if device.type == "cuda" and _CUDA in onnxruntime.get_available_providers():
            providers.insert(0, (_CUDA, {"device_id": device.index, "use_tf32": 0}))
        # With static shapes, InsightFace would keep a separate session for every photo size.
        options = {"providers": providers, "static_shape_sessions": False}
        try:
            if path.is_dir():
                self.model = FaceAnalysis(str(path), allowed_modules=["detection"], **options).det_model
            else:
                self.model = get_model(str(path), **options)
        except AssertionError:  # InsightFace fails an assertion when none of the files is a detector.
            raise UserError(f"{path} holds no face detector. Give the folder with a pack's .onnx files.") from None
        except Exception as error:  # onnxruntime's errors share no more specific base class.
            raise UserError(f"InsightFace cannot load a detector from {path}: {first_line(error)}") from None
        require(self.model.use_kps, f"The detector in '{pack}' gives no landmarks. Choose another, such as buffalo_l.")
        self.sha256 = sha256_of(Path(self.model.model_file))
        # The model's caches are not thread-safe, and onnxruntime already uses every core for one image.
        self.lock = Lock()

    def detect(self, images: Sequence[np.ndarray], threshold: float) -> list[Faces]:
        return [self._detect(image, threshold) for image in images]

    def _detect(self, image: np.ndarray, threshold: float) -> Faces:
        # The image is padded here, because InsightFace would otherwise resize it to fit the input.
        height, width = map(padded_side, image.shape[:2])
        bgr = np.zeros((height, width, 3), np.uint8)
        bgr[: image.shape[0], : image.shape[1]] = image[..., ::-1]
        with self.lock:
            boxes, landmarks = self.model.detect(bgr, input_size=(width, height), det_thresh=threshold)
        return Faces(scores=boxes[:, 4], boxes=boxes[:, :4], landmarks=landmarks, sure_score=_SURE_SCORE)


def _find(pack: str) -> Path:
    """Return the pack's folder, or its detector's file.

    A pack's name is never passed to InsightFace, because its download has no time-out.
    """
    folder = Path(pack).expanduser()
    if not folder.is_dir() and pack.lower() in PACKS:
        return pack_detector(pack.lower())
    if not folder.is_dir():
        folder = _INSTALLED_PACKS.expanduser() / pack
    require(folder.is_dir(), f"--detector {pack} is neither a folder nor a known pack. {suggest(pack, PACKS)}")
    # Some archives, such as antelopev2's, unzip into an inner folder.
    inner_folders = {file.parent for file in folder.glob("[!._]*/*.onnx")}
    return inner_folders.pop() if len(inner_folders) == 1 and not any(folder.glob("*.onnx")) else folder
