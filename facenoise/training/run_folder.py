"""The folder that a run writes to, and the checks that keep two runs out of one folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.data.formats.records import LABEL_MAP, write_label_map
from facenoise.distributed import barrier, gather_json, is_main, own_span
from facenoise.engine.outputs import Outputs
from facenoise.errors import UserError, require
from facenoise.files import is_unused, locked, read_json, remove_partials, write_json
from facenoise.methods import ArcFace
from facenoise.progress import log
from facenoise.recipe import Recipe
from facenoise.recipe.settings import apply_settings, flatten
from facenoise.training.former_settings import former_settings, former_values
from facenoise.weights.provenance import RECIPE, RUN_ONNX, SKETCH, sketch_of

# Data is known by its fingerprint, so that it may move.
_FREE_TO_CHANGE = (
    "runtime.",
    "eval",
    *(f"data.{name}" for name in ("path", "outside", "exclude", "human_labels", "look_alikes")),
)


class RunFolder(Outputs):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.recipe = path / RECIPE
        self.report = path / "report.html"
        self.audit = path / "audit"
        self.onnx = path / RUN_ONNX

    def absent_fields(self, recipe: Recipe) -> list[str]:
        """Those of `recipe`'s `former_values` that did not exist when the folder's run began."""
        if not self.recipe.is_file():
            return []
        stored = self._stored_fields()
        return [name for name in former_values(recipe) if name not in stored]

    def _stored_fields(self) -> dict[str, Any]:
        return flatten(read_json(self.recipe).get("recipe", {}))

    def _fields_in_effect(self, recipe: Recipe) -> dict[str, Any]:
        """The stored fields, and the default of each field of `recipe` that is newer than the run."""
        stored = self._stored_fields()
        method_class = type(recipe.method)
        # What a plug-in did before it had an option is not known.
        has_known_past = recipe.method.is_shipped and method_class.__name__ == stored.get("method.class")
        defaults = flatten(Recipe(method=method_class() if has_known_past else ArcFace()).as_dict())
        for name in self.absent_fields(recipe):  # Their defaults do not count: `as_begun` sets them.
            defaults.pop(name, None)
        return defaults | stored

    def as_begun(self, recipe: Recipe) -> Recipe:
        """`recipe` with its `former_settings`, so that an older run carries on under the command that started it."""
        settings = former_settings(recipe, self.absent_fields(recipe))
        begun = apply_settings(recipe, settings) if settings else recipe
        if begun.as_dict() != recipe.as_dict():
            log.info("%s was begun by an earlier facenoise, so it keeps %s.", self.path, " and ".join(settings))
        return begun

    def check_recipe(self, recipe: Recipe) -> None:
        """The folder must be new, empty, or this recipe's own."""
        if not self.recipe.is_file():
            require(is_unused(self.path), f"{self.path} exists and is not a run folder. Choose another with --out.")
            return
        old = self._fields_in_effect(recipe)
        new = flatten(recipe.as_dict())
        changed = [
            f"{name} is {value!r} there and {new[name]!r} here"
            for name, value in old.items()
            if new.get(name, value) != value and not name.startswith(_FREE_TO_CHANGE)
        ]
        if changed:
            raise UserError(
                f"{self.path} holds a run of another recipe: {'; '.join(changed[:4])}. Choose another folder "
                f"with --out. To carry on from that run, also add --extend {self.path}"
            )

    def check_data(self, data: Dataset) -> None:
        """A run that is in the folder must be of this data."""
        if not self.recipe.is_file():
            return
        old = read_json(self.recipe).get("data", {})
        new = _describe(data)
        require(
            old == new,
            f"{self.path} holds a run on other data ({old.get('images')} images of {old.get('classes')} classes; "
            f"this has {new['images']} of {new['classes']}, and another fingerprint). Choose another folder "
            f"with --out. To carry on from that run, also add --extend {self.path}",
        )

    @contextmanager
    def claim(self, recipe: Recipe, data: Dataset) -> Iterator[None]:
        """Makes the folder this job's alone. The system lifts the lock however the job ends."""
        sketch = self._sketch(data) if recipe.model.is_for_faces else None
        barrier()  # The other ranks are done looking at the folder.
        with ExitStack() as stack:
            if is_main():
                stack.enter_context(locked(self.path))
                self._record(recipe, data, sketch)
            barrier()
            require(self.recipe.is_file(), f"{self.path} must be on a file system that all machines share.")
            self.check_recipe(recipe)  # Each machine was given its own command, and reads its own data.
            self.check_data(data)
            yield

    def _sketch(self, data: Dataset) -> list[int]:
        """Return the sketch of the training images. Unless it is recorded already, the ranks read a part each."""
        recorded = read_json(self.recipe).get(SKETCH) if is_main() and self.recipe.is_file() else None
        if recorded := gather_json(recorded)[0]:
            return list(recorded)
        own_part = data.select(np.arange(len(data))[own_span(len(data))])
        return list(np.sum(gather_json(sketch_of(own_part.images.contents.checksums).tolist()), axis=0).tolist())

    def _record(self, recipe: Recipe, data: Dataset, sketch: list[int] | None) -> None:
        self.check_recipe(recipe)  # Another job may have come and gone since the first look.
        self.check_data(data)
        remove_partials(self.path)
        remove_partials(self.checkpoints)
        recorded = recipe.as_dict()
        for name in self.absent_fields(recipe):  # They stay absent, so that the next start knows the run's age.
            group, _, field = name.partition(".")
            del recorded[group][field]
        write_json(self.recipe, {"recipe": recorded, "data": _describe(data), SKETCH: sketch})
        if not (self.path / LABEL_MAP).exists():
            write_label_map(self.path, data.classes)


def _describe(data: Dataset) -> dict[str, Any]:
    return {"images": len(data), "classes": len(data.classes), "fingerprint": data.fingerprint()}
