"""The folder that a run writes to, and the checks that keep two runs out of one folder."""

from pathlib import Path
from typing import Any

from facenoise.data.dataset import Dataset
from facenoise.data.records import LABEL_MAP, write_label_map
from facenoise.engine.checkpoint import LATEST
from facenoise.errors import UserError, require
from facenoise.files import is_unused, read_json, remove_partials, write_json
from facenoise.recipe import Recipe
from facenoise.recipe.settings import flatten

# Data is known by its fingerprint, so that it may move.
_FREE_TO_CHANGE = ("runtime.", "eval", "data.path", "data.outside", "data.exclude")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.json"
        self.checkpoint = path / LATEST
        self.metrics = path / "metrics.json"
        self.events = path / "tensorboard"
        self.report = path / "report.html"
        self.onnx = path / "model.onnx"

    def check_recipe(self, recipe: Recipe) -> None:
        """The folder must be new, empty, or this recipe's own."""
        if not self.recipe.is_file():
            require(is_unused(self.path), f"{self.path} exists and is not a run folder. Choose another with --out.")
            return
        old, new = flatten(read_json(self.recipe).get("recipe", {})), flatten(recipe.as_dict())
        changed = [
            f"{name} is {value!r} there and {new[name]!r} here"
            for name, value in old.items()
            if new.get(name, value) != value and not name.startswith(_FREE_TO_CHANGE)
        ]
        if changed:
            raise UserError(
                f"{self.path} holds a run of another recipe: {'; '.join(changed[:4])}. Choose another folder "
                f"with --out. To fine-tune from that run, also add --set model.init={self.path}"
            )

    def check_data(self, data: Dataset) -> None:
        if not self.recipe.is_file():
            return
        old, new = read_json(self.recipe).get("data", {}), _describe(data)
        require(
            old == new,
            f"{self.path} holds a run on other data ({old.get('images')} images of {old.get('classes')} classes; "
            f"this has {new['images']} of {new['classes']}, and another fingerprint). Choose another folder "
            f"with --out. To fine-tune from that run, also add --set model.init={self.path}",
        )

    def claim(self, recipe: Recipe, data: Dataset) -> None:
        write_json(self.recipe, {"recipe": recipe.as_dict(), "data": _describe(data)})
        if not (self.path / LABEL_MAP).exists():
            write_label_map(self.path, data.classes)
        remove_partials(self.path)
        remove_partials(self.checkpoint.parent)


def _describe(data: Dataset) -> dict[str, Any]:
    return {"images": len(data), "classes": len(data.classes), "fingerprint": data.fingerprint()}
