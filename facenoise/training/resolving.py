"""Decides which settings a run trains with: the command's recipe, with the defaults that the run began with.

A release may change a default, which is the value of a field in facenoise's classes or in a shipped recipe. The command
that started a run must still resume it, so recipe.json records the defaults beside the settings. If the user has never
set a field, and its default has changed, a resumed run keeps the old default. Any other difference from the stored
recipe is the user's change, and `RunFolder.check_recipe` refuses it.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from facenoise.errors import require
from facenoise.files import StrPath
from facenoise.networks.backbones import ONNX
from facenoise.recipe import Recipe
from facenoise.recipe.loading import load_recipe, with_settings
from facenoise.training.run_folder import RunFolder
from facenoise.training.starting import architecture_of


class ChangedDefault(NamedTuple):
    """A field whose default has changed since a run began."""

    field: str
    old: Any
    new: Any

    @property
    def setting(self) -> str:
        """The old value, as `--set` takes it."""
        return f"{self.field}={self.old}"


def resolve_recipe(
    source: Recipe | StrPath,
    folder: RunFolder,
    *,
    data: StrPath | None = None,
    benchmarks: Sequence[StrPath] = (),
    settings: Iterable[str] = (),
    inherited: Iterable[ChangedDefault] = (),
) -> tuple[Recipe, list[ChangedDefault]]:
    """Return the recipe to train with in `folder`, and the changed defaults for which it keeps the old value.

    This function writes nothing.

    Args:
        source: A recipe, a recipe file, or a shipped recipe's name.
        folder: The run folder, which may be new or may hold the run to resume.
        data: The value of --data, which replaces `data.path`.
        benchmarks: The values of --eval, which replace `eval`.
        settings: The values of --set, which override `data` and `benchmarks`.
        inherited: The old defaults that a new run takes from the other runs of its comparison.

    Raises:
        UserError: If the recipe is invalid, or the folder holds anything but a run of this recipe.
    """
    recipe = source if isinstance(source, Recipe) else load_recipe(source)
    if data:
        recipe = replace(recipe, data=replace(recipe.data, path=os.fspath(data)))
    if benchmarks:
        recipe = replace(recipe, eval=tuple(os.fspath(path) for path in benchmarks))
    recipe = _with_architecture(with_settings(recipe, settings), folder)

    requested = recipe.as_flat_dict()
    changed = _changed_defaults(recipe, folder) if folder.has_run else inherited
    kept = [item for item in changed if item.field not in recipe.origin.given and requested[item.field] == item.new]
    # The old values count as this run's defaults, so that recipe.json records them for the next start.
    origin = replace(recipe.origin, defaults=recipe.defaults() | {item.field: item.old for item in kept})
    recipe = replace(with_settings(recipe, [item.setting for item in kept]), origin=origin)
    folder.check_recipe(recipe)
    return recipe, kept


def _with_architecture(recipe: Recipe, folder: RunFolder) -> Recipe:
    """Return `recipe` with the backbone and the embedding size of its `model.init`.

    Raises:
        UserError: If the user has set either of them to another value, or the recipe freezes random layers.
    """
    model = recipe.model
    require(
        model.init or model.pretrained or not model.freeze,
        "This recipe fine-tunes a pretrained model (model.freeze is set). Give it with --set model.init=MODEL.",
    )
    if not (model.init and isinstance(model.backbone, str)):
        return recipe
    stored = folder.read_record(recipe).settings if folder.has_run else {}
    if stored.get("model.init") == model.init:  # A run resumes even if its starting model has gone.
        found = {name: stored[f"model.{name}"] for name in ("backbone", "embedding_size")}
    elif architecture := architecture_of(model):
        found = {"backbone": architecture[0], "embedding_size": architecture[1]}
    else:
        return recipe
    if found["backbone"] == ONNX:
        found["dropout"] = 0.0
    for name, value in found.items():
        require(
            f"model.{name}" not in recipe.origin.given or getattr(model, name) == value,
            f"{model.init} has model.{name}={value}, not {getattr(model, name)}. Leave that setting out.",
        )
    return replace(recipe, model=replace(model, **found))


def _changed_defaults(recipe: Recipe, folder: RunFolder) -> list[ChangedDefault]:
    """Return the fields in which the folder's run has a default that `recipe` no longer has."""
    stored = folder.read_record(recipe)
    if (stored.based_on, stored.settings["method.class"]) != (recipe.origin.based_on, type(recipe.method).__name__):
        return []  # The defaults of two different recipes say nothing about what a release has changed.
    return [
        ChangedDefault(field, stored.settings[field], new)
        for field, new in recipe.defaults().items()
        if stored.settings[field] == stored.defaults[field] != new
    ]
