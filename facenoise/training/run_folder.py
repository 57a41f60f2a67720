"""The folder that a run writes to, and the checks that keep two different runs out of one folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.data.formats.records import LABEL_MAP, write_label_map
from facenoise.distributed import barrier, gather_json, is_main, own_span
from facenoise.engine.outputs import Outputs
from facenoise.errors import require
from facenoise.files import is_unused, locked, read_json, remove_partials, write_json
from facenoise.methods import ILON, DenseExtendedT, ExtendedT, Triage
from facenoise.recipe import Recipe
from facenoise.recipe.settings import flatten
from facenoise.weights.provenance import RECIPE, RUN_ONNX, SKETCH, sketch_of

# These fields may change when a run resumes. The paths are among them because a fingerprint identifies the data.
_FREE_TO_CHANGE = (
    "runtime.",
    "eval",
    *(f"data.{name}" for name in ("path", "outside", "exclude", "human_labels", "look_alikes")),
)
# The recipe cpu_finetune had these values in the releases that recorded no defaults.
_FIRST_FINETUNE = {
    "method.interval": 1,
    "head.scale": 32.0,
    "head.margin": 0.5,
    "schedule.epochs": 5,
    "schedule.batch_size": 64,
    "schedule.optimiser": "sgd",
    "schedule.lr": 0.005,
    "schedule.ramp": 0.2,
    "schedule.weight_decay": 5e-4,
}
_MAX_LISTED_CHANGES = 4  # A longer list would bury the cure at the end of the message.


@dataclass(frozen=True)
class RunRecord:
    """What a run's recipe.json says about its recipe.

    Attributes:
        settings: The value of each field, by the name that `--set` takes.
        defaults: The default of each field when the run began.
        based_on: The shipped recipe that supplied the defaults, as in `Origin.based_on`.
    """

    settings: dict[str, Any]
    defaults: dict[str, Any]
    based_on: str


class RunFolder(Outputs):
    """The paths in a run folder, and the record of which recipe and data the folder belongs to."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.recipe = path / RECIPE
        self.report = path / "report.html"
        self.audit = path / "audit"
        self.onnx = path / RUN_ONNX

    @property
    def has_run(self) -> bool:
        """Whether a run has begun in this folder."""
        return self.recipe.is_file()

    def read_record(self, recipe: Recipe) -> RunRecord:
        """Read recipe.json for resuming with `recipe`. An old file is upgraded in memory, and `claim` saves that."""
        content = read_json(self.recipe)
        settings = flatten(content.get("recipe"))
        require("method.class" in settings, f"{self.path} exists and is not a run folder. Choose another with --out.")
        record = RunRecord(settings, content.get("defaults", {}), content.get("based_on", ""))
        if "defaults" not in content:
            record = _upgraded(settings, recipe)
        # A field that is newer than the run has its class's default, which must train as the code did without it.
        newer = {name: value for name, value in recipe.class_defaults().items() if name not in record.settings}
        if settings.get("model.init") and "model.warm_start" in newer:
            newer["model.warm_start"] = False  # This is the exception: such a run began with a random head.
        return RunRecord(newer | record.settings, recipe.class_defaults() | record.defaults | newer, record.based_on)

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise `UserError` unless the folder is new, is empty, or holds a run of `recipe`."""
        if not self.has_run:
            require(is_unused(self.path), f"{self.path} exists and is not a run folder. Choose another with --out.")
            return
        requested = recipe.as_flat_dict()
        changes = [
            f"{name} is {value!r} there and {requested[name]!r} here"
            for name, value in self.read_record(recipe).settings.items()
            if requested.get(name, value) != value and not name.startswith(_FREE_TO_CHANGE)
        ]
        require(
            not changes,
            f"{self.path} holds a run of another recipe: {'; '.join(changes[:_MAX_LISTED_CHANGES])}. "
            f"To resume that run, give the values that it has. {self._how_to_start_another()}",
        )

    def check_data(self, data: Dataset) -> None:
        """Raise `UserError` if the folder holds a run on other training data."""
        if not self.has_run:
            return
        old = read_json(self.recipe).get("data", {})
        new = _describe(data)
        require(
            old == new,
            f"{self.path} holds a run on other data. It had {old.get('images')} images of {old.get('classes')} "
            f"classes, and this set has {new['images']} of {new['classes']} and another fingerprint. "
            + self._how_to_start_another(),
        )

    def _how_to_start_another(self) -> str:
        return (
            "For a new run, choose another folder with --out. "
            f"To start the new run from that model, also add --extend {self.path}"
        )

    @contextmanager
    def claim(self, recipe: Recipe, data: Dataset) -> Iterator[None]:
        """Lock the folder for this job, and record the recipe and the data in it. Every rank calls this.

        The operating system releases the lock however the job ends.
        """
        sketch = self._sketch(data) if recipe.model.is_for_faces else None
        barrier()  # Rank 0 must not write until the other ranks have checked the folder.
        with ExitStack() as stack:
            if is_main():
                stack.enter_context(locked(self.path))
                self._write_record(recipe, data, sketch)
            barrier()
            require(self.has_run, f"{self.path} must be on a file system that all machines share.")
            # Each machine was given a separate command and reads the data separately, so each could differ.
            self.check_recipe(recipe)
            self.check_data(data)
            yield

    def _sketch(self, data: Dataset) -> list[int]:
        """Return the sketch of the training images. Unless it is recorded already, each rank reads a part of them."""
        recorded = read_json(self.recipe).get(SKETCH) if is_main() and self.has_run else None
        if recorded := gather_json(recorded)[0]:
            return list(recorded)
        own_part = data.select(np.arange(len(data))[own_span(len(data))])
        return list(np.sum(gather_json(sketch_of(own_part.images.contents.checksums).tolist()), axis=0).tolist())

    def _write_record(self, recipe: Recipe, data: Dataset, sketch: list[int] | None) -> None:
        # Another job may have used the folder between the first check and taking the lock.
        self.check_recipe(recipe)
        self.check_data(data)
        remove_partials(self.path)
        remove_partials(self.checkpoints)
        origin = {"based_on": recipe.origin.based_on, "defaults": recipe.defaults()}
        write_json(self.recipe, {"recipe": recipe.as_dict(), "data": _describe(data), **origin, SKETCH: sketch})
        if not (self.path / LABEL_MAP).exists():
            write_label_map(self.path, data.classes)


def _upgraded(settings: dict[str, Any], recipe: Recipe) -> RunRecord:
    """Return the record of a run whose recipe.json has `settings` but no defaults, and which `recipe` is to resume.

    The releases that wrote such files differ from this release only in the defaults below. The oldest of them had
    neither `learn_scale` nor `resample`, and trained as if both were false.
    """
    old_defaults: dict[str, Any] = {"head.learn_scale": False}
    if isinstance(recipe.method, Triage | ExtendedT) and "method.resample" not in settings:
        old_defaults["method.resample"] = False
    if isinstance(recipe.method, Triage):
        old_defaults |= {"method.warmup": 0.15, "method.relabel": 0.7, "method.negatives": 1.0}
    if isinstance(recipe.method, DenseExtendedT):
        old_defaults |= {"method.meta": "unmatched", "method.weighted": "plain"}
    if isinstance(recipe.method, ILON):
        old_defaults["method.contrast"] = 1.0
    if recipe.origin.based_on == "cpu_finetune":
        old_defaults |= _FIRST_FINETUNE
    return RunRecord(old_defaults | settings, recipe.defaults() | old_defaults, recipe.origin.based_on)


def _describe(data: Dataset) -> dict[str, Any]:
    return {"images": len(data), "classes": len(data.classes), "fingerprint": data.fingerprint()}
