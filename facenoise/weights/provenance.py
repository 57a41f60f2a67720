"""Records which data a model was trained on, so that an audit of that data can allow for memorised labels."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from facenoise.files import read_json
from facenoise.weights.checkpoint_files import CHECKPOINTS

RECIPE = "recipe.json"  # The file in a run folder that records the recipe and the data.
SKETCH = "sketch"  # The key of the sketch in that file.
RUN_ONNX = "model.onnx"
_ONNX_KEY = "facenoise.trained_on"
NPZ_KEY = "trained_on"
_SKETCH_SIZE = 512  # Runs and exported files store sketches, so this cannot change.
_LARGE_SHARE = 0.2  # A model that has memorised this share of a set can hide this share of its wrong labels.
_MIN_STANDARD_ERRORS = 4  # Two unrelated sets reach this once in 30,000 times.


@dataclass(frozen=True)
class TrainedOn:
    """The description of a run's training set.

    Attributes:
        fingerprint: The fingerprint of the images and labels that were trained on.
        validation: The share of the data that was held out for validation.
        seed: The seed that chose the held-out images.
        sketch: The `sketch_of` the images that were trained on. It is None if the run recorded no sketch.
    """

    fingerprint: str
    validation: float
    seed: int
    sketch: list[int] | None = None

    def has_seen_much_of(self, checksums: np.ndarray) -> bool:
        """Return whether a large share of the images with the (N,) `checksums` were trained on, in any order."""
        if not self.sketch:
            return False
        own = np.array(self.sketch, float)
        other = sketch_of(checksums).astype(float)
        common_images = own @ other
        standard_error = np.linalg.norm(own) * np.linalg.norm(other) / _SKETCH_SIZE**0.5
        return bool(common_images > max(_LARGE_SHARE * (other @ other), _MIN_STANDARD_ERRORS * standard_error))

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    def as_onnx_metadata(self) -> dict[str, str]:
        return {_ONNX_KEY: self.as_json()}


def sketch_of(checksums: np.ndarray) -> np.ndarray:
    """Return a count sketch of the images with the (N,) `checksums`: each adds 1 or −1 to one of its numbers.

    The inner product of two sketches estimates how many images the sets share. An exported model carries its sketch,
    which, unlike a sample of checksums, cannot confirm that any one photo was in a set of realistic size.
    """
    bucket_and_sign = (checksums % np.uint64(2 * _SKETCH_SIZE)).astype(np.int64)
    positive, negative = np.bincount(bucket_and_sign, minlength=2 * _SKETCH_SIZE).reshape(2, -1)
    return positive - negative


def trained_on(model: Path) -> TrainedOn | None:
    """Return the training set of a run folder, a checkpoint in it, or an .onnx or .npz that we wrote; else None."""
    model = model.resolve()
    if model.suffix.lower() == ".npz":
        with np.load(model) as stored:
            return TrainedOn(**json.loads(stored[NPZ_KEY].item())) if NPZ_KEY in stored else None
    if model.suffix.lower() == ".onnx":
        return _from_onnx(model) or (_from_run(model.parent) if model.name == RUN_ONNX else None)
    runs = [folder.parent for folder in model.parents[:2] if folder.name == CHECKPOINTS]
    return _from_run(runs[0] if runs else model)


def _from_run(folder: Path) -> TrainedOn | None:
    if not (folder / RECIPE).is_file():
        return None
    record = read_json(folder / RECIPE)
    try:
        recipe = record["recipe"]
        return TrainedOn(
            record["data"]["fingerprint"], recipe["data"]["validation"], recipe["seed"], record.get(SKETCH)
        )
    except (KeyError, TypeError):  # Another program wrote this recipe.json.
        return None


def _from_onnx(path: Path) -> TrainedOn | None:
    import onnx

    for entry in onnx.load(path, load_external_data=False).metadata_props:
        if entry.key == _ONNX_KEY:
            return TrainedOn(**json.loads(entry.value))
    return None
