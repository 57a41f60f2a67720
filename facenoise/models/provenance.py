"""Which data a model of ours was trained on, so that an audit of that data can allow for it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from facenoise.files import read_json
from facenoise.models.checkpoint_files import CHECKPOINTS

RECIPE = "recipe.json"  # In a run folder.
RUN_ONNX = "model.onnx"
_ONNX_KEY = "facenoise.trained_on"
NPZ_KEY = "trained_on"


@dataclass(frozen=True)
class TrainedOn:
    """A run's training set.

    Attributes:
        fingerprint: Of the images and labels that were trained on.
        validation: The share of the data that was held out before that.
        seed: The one that chose that share.
    """

    fingerprint: str
    validation: float
    seed: int

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    def as_onnx_metadata(self) -> dict[str, str]:
        return {_ONNX_KEY: self.as_json()}


def trained_on(model: Path) -> TrainedOn | None:
    """What a run folder, a checkpoint in one, or an .onnx or .npz of ours was trained on. None for other models."""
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
        return TrainedOn(
            record["data"]["fingerprint"], record["recipe"]["data"]["validation"], record["recipe"]["seed"]
        )
    except (KeyError, TypeError):  # Another program's file of that name.
        return None


def _from_onnx(path: Path) -> TrainedOn | None:
    import onnx

    for entry in onnx.load(path, load_external_data=False).metadata_props:
        if entry.key == _ONNX_KEY:
            return TrainedOn(**json.loads(entry.value))
    return None
