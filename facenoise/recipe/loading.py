"""Finds and runs recipe files."""

import os
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from types import ModuleType

from facenoise.errors import UserError, describe, require, suggest
from facenoise.files import StrPath
from facenoise.plugin import MethodOptions
from facenoise.progress import warn_once
from facenoise.recipe.fields import Recipe
from facenoise.recipe.settings import apply_settings

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the recipes inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def shipped_recipes() -> dict[str, Path]:
    """The file of each recipe that comes with facenoise, by its name."""
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.py"))}


def load_recipe(source: StrPath, settings: Iterable[str] = ()) -> Recipe:
    """Load a recipe, and check the type of every field. The file is run as Python, so load only one that you trust.

    Args:
        source: A Python file that defines `recipe`, or a shipped recipe's name, such as "ms1mv0_arcface".
        settings: Changes as `--set` takes them, such as "schedule.epochs=5".

    Returns:
        The recipe, with `settings` applied.

    Raises:
        UserError: If there is no such recipe, its file fails or defines none, or a field is unknown or has a bad
            value.
    """
    path = _find(source)
    recipe = getattr(_run(path), "recipe", None)
    if not isinstance(recipe, Recipe):
        raise UserError(f"{path} must define `recipe = Recipe(...)`. docs/recipes.md has an example.")
    return apply_settings(recipe, settings)


def resolve_recipe(
    recipe: Recipe | StrPath, data: StrPath | None, benchmarks: Sequence[StrPath], settings: Iterable[str]
) -> Recipe:
    """A recipe with a command's options applied.

    Args:
        recipe: A recipe, or what `load_recipe` takes.
        data: --data, which replaces `data.path` if it is given.
        benchmarks: --eval, which replaces `eval` if there are any.
        settings: --set, which is applied last.

    Raises:
        UserError: As `load_recipe` does.
    """
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    if data:
        recipe = replace(recipe, data=replace(recipe.data, path=os.fspath(data)))
    if benchmarks:
        recipe = replace(recipe, eval=tuple(os.fspath(path) for path in benchmarks))
    return _with_scale_that_method_expects(apply_settings(recipe, settings))


def _with_scale_that_method_expects(recipe: Recipe) -> Recipe:
    """A plug-in may divide its logits by `head.options.scale`, which would be silently wrong if s were learned."""
    method = recipe.method
    if not recipe.head.learn_scale or method.is_shipped or method.accepts_learned_scale:
        return recipe
    warn_once(
        f"{type(method).__name__} trains with a fixed s, which can collapse under noise. "
        "Give its class `accepts_learned_scale = True` once it takes s from net.head.scale, or if it never reads s."
    )
    return replace(recipe, head=replace(recipe.head, learn_scale=False))


def _find(source: StrPath) -> Path:
    path = Path(source)
    if path.suffix == ".py" and path.is_file():
        return path
    shipped = shipped_recipes()
    require(
        str(source).removesuffix(".py") in shipped,
        f"{source} is neither a Python file nor a shipped recipe. {suggest(path.stem, shipped)}",
    )
    return shipped[path.stem]


def _run(path: Path) -> ModuleType:
    """Run the file as a module. Any error in it becomes a message that names its line."""
    module = ModuleType(f"facenoise_recipe_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    folder = str(path.resolve().parent)
    sys.path.append(folder)  # A recipe may import its neighbours.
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
    """The error in a user's words. For a misspelt field, with the nearest one that exists."""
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
    """The dataclasses that can stand in `group`, itself included."""
    inner = [field.type for field in fields(group) if isinstance(field.type, type) and is_dataclass(field.type)]
    variants = group.__subclasses__() if issubclass(group, MethodOptions) else []
    found = [group]
    for other in (*inner, *variants):
        found += _groups(other)
    return found
