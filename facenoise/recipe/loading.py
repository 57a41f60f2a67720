"""Loads a recipe from a file or by its name, and applies `--set` to it."""

import re
import sys
import traceback
from collections.abc import Collection, Iterable
from dataclasses import fields, is_dataclass, replace
from itertools import chain
from pathlib import Path
from types import ModuleType

from facenoise.errors import UserError, describe, require, suggest
from facenoise.files import StrPath
from facenoise.plugin import MethodOptions
from facenoise.recipe.fields import Origin, Recipe
from facenoise.recipe.settings import apply_changes, flatten, parse_settings
from facenoise.recipe.shipped import VARIANTS, recipe_files, recipe_with_method, shipped_recipes


def load_recipe(source: StrPath, settings: Iterable[str] = ()) -> Recipe:
    """Load a recipe, and check the type of every field. The file is run as Python, so load only one that you trust.

    Args:
        source: A Python file that defines `recipe`, or a shipped recipe's name, such as "ms1mv0_arcface".
        settings: Changes as `--set` takes them, such as "schedule.epochs=5" or "method=triage".

    Returns:
        The recipe, with `settings` applied.

    Raises:
        UserError: If there is no such recipe, its file fails or defines none, or a field is unknown or has a bad
            value.
    """
    path = Path(source)
    is_file = path.suffix == ".py" and path.is_file()
    return with_settings(_load_users_file(path) if is_file else _load_shipped(source), settings)


def with_settings(recipe: Recipe, settings: Iterable[str]) -> Recipe:
    """Return a copy of `recipe` with `settings` applied, in which every field has the type of its annotation.

    "method=NAME" replaces the method before any "method.FIELD=VALUE" is applied, whatever their order.

    Raises:
        UserError: If a setting names no field, or any value has the wrong type or is out of range.
    """
    changes = parse_settings(settings)
    if "method" in changes:
        recipe = _with_method(recipe, changes.pop("method"), changes)
    known = _field_names(recipe)
    for name in changes:
        if name not in known:
            raise UserError(f"The recipe has no field '{name}'. {_suggest_field(name, known, recipe)}")
    return _with_given(apply_changes(recipe, changes), changes)


def _with_method(recipe: Recipe, name: str, changes: dict[str, str]) -> Recipe:
    """Return `recipe` with the shipped method `name`, and the options that suit the data once `changes` are applied."""
    for_cifar = apply_changes(recipe.data, changes, "data.").is_cifar
    donor = _load_shipped(recipe_with_method(name, for_cifar=for_cifar))
    origin = Origin(
        based_on=f"{recipe.origin.based_on} with the method of {donor.origin.based_on}",
        defaults=recipe.origin.defaults | flatten(donor.as_dict()["method"], "method."),
        given=frozenset(field for field in recipe.origin.given if not field.startswith("method.")),
    )
    return replace(recipe, method=donor.method, origin=origin)


def _with_given(recipe: Recipe, names: Iterable[str]) -> Recipe:
    """Return `recipe` with a note that the user has named the fields `names`."""
    return replace(recipe, origin=replace(recipe.origin, given=recipe.origin.given.union(names)))


def _field_names(recipe: Recipe) -> list[str]:
    return [name for name in flatten(recipe) if not name.startswith("origin.")]


def _suggest_field(name: str, known: Collection[str], recipe: Recipe) -> str:
    """Return a hint for an unknown field. A field in the wrong group is a likelier mistake than a wrong letter."""
    if name.startswith("method."):
        options = [field for field in known if field.startswith("method.")]
        return f"The options of {type(recipe.method).__name__} are: {', '.join(options) or 'none'}."
    last_part = name.rpartition(".")[2]
    for other in known:
        if other.rpartition(".")[2] == last_part:
            return f"Did you mean '{other}'?"
    return suggest(name, known)


def _load_shipped(source: StrPath) -> Recipe:
    name = str(source).removesuffix(".py")
    if name in VARIANTS:
        base, *settings = VARIANTS[name]
        recipe = load_recipe(base, settings)
    else:
        files = recipe_files()
        hint = "" if name in files else suggest(Path(source).stem, shipped_recipes())
        require(name in files, f"{source} is neither a Python file nor a shipped recipe. {hint}")
        recipe = _recipe_in(files[name])
    return replace(recipe, origin=Origin(based_on=name, defaults=recipe.as_flat_dict()))


def _load_users_file(path: Path) -> Recipe:
    """Load a user's file. A field counts as given if the file assigns to its name, as in `Head(learn_scale=True)`."""
    recipe = _recipe_in(path)
    assigned = re.findall(r"(\w+)\s*=", path.read_text(encoding="utf-8", errors="replace"))
    return _with_given(recipe, (name for name in _field_names(recipe) if name.rpartition(".")[2] in assigned))


def _recipe_in(path: Path) -> Recipe:
    recipe = getattr(_run(path), "recipe", None)
    if not isinstance(recipe, Recipe):
        raise UserError(f"{path} must define `recipe = Recipe(...)`. docs/recipes.md has an example.")
    return apply_changes(recipe, {})  # This checks the types.


def _run(path: Path) -> ModuleType:
    """Run the file as a module. Any error in it becomes a message that names its line."""
    module = ModuleType(f"facenoise_recipe_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # The dataclass decorator looks up a class's module here.
    folder = str(path.resolve().parent)
    sys.path.append(folder)  # A recipe may import the files beside it.
    try:
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{where}: {_explain(error)}") from None
    finally:
        sys.path.remove(folder)
    return module


def _explain(error: Exception) -> str:
    """Return a message for the error. For a misspelt field, it suggests the nearest field that exists."""
    unexpected = re.match(r"(\w+)\.__init__\(\) got an unexpected keyword argument '(\w+)'", str(error))
    if unexpected:
        group_name, keyword = unexpected.groups()
        for group in _groups(Recipe):
            if group.__name__ == group_name:
                names = [field.name for field in fields(group)]
                hint = suggest(keyword, names) if names else ""
                return f"{group_name} has no field '{keyword}'. {hint}"
    return describe(error)


def _groups(group: type) -> list[type]:
    """Return `group` and every dataclass that it can contain, including each kind of method options."""
    inner = [field.type for field in fields(group) if isinstance(field.type, type) and is_dataclass(field.type)]
    variants = group.__subclasses__() if issubclass(group, MethodOptions) else []
    return [group, *chain.from_iterable(map(_groups, [*inner, *variants]))]
