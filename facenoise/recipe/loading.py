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
from facenoise.recipe.fields import Recipe
from facenoise.recipe.settings import apply_settings

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the recipes inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.py"))}


def load_recipe(source: StrPath, settings: Iterable[str] = ()) -> Recipe:
    """`source` is a Python file that defines `recipe`, or a shipped recipe's name. `settings` are "a.b=value"."""
    path, shipped = Path(source), shipped_recipes()
    if not (path.suffix == ".py" and path.is_file()):
        require(
            str(source).removesuffix(".py") in shipped,
            f"{source} is neither a Python file nor a shipped recipe. {suggest(path.stem, shipped)}",
        )
        path = shipped[path.stem]
    recipe = getattr(_run(path), "recipe", None)
    if not isinstance(recipe, Recipe):
        raise UserError(f"{path} must define `recipe = Recipe(...)`. docs/recipes.md has an example.")
    return apply_settings(recipe, settings)


def resolve_recipe(
    recipe: Recipe | StrPath, data: StrPath | None, benchmarks: Sequence[StrPath], settings: Iterable[str]
) -> Recipe:
    """A recipe with a command's --data, --eval and --set applied."""
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    if data:
        recipe = replace(recipe, data=replace(recipe.data, path=os.fspath(data)))
    if benchmarks:
        recipe = replace(recipe, eval=tuple(os.fspath(path) for path in benchmarks))
    return apply_settings(recipe, settings)


def _run(path: Path) -> ModuleType:
    module = ModuleType(f"facenoise_recipe_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    sys.path.append(folder := str(path.resolve().parent))  # A recipe may import its neighbours.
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
    if found := re.match(r"(\w+)\.__init__\(\) got an unexpected keyword argument '(\w+)'", str(error)):
        for group in _groups(Recipe):
            if group.__name__ == found[1]:
                names = [field.name for field in fields(group)]
                return f"{found[1]} has no field '{found[2]}'. {suggest(found[2], names) if names else ''}"
    return describe(error)


def _groups(group: type) -> list[type]:
    """The dataclasses that can stand in `group`, itself included."""
    inner = [field.type for field in fields(group) if isinstance(field.type, type) and is_dataclass(field.type)]
    variants = group.__subclasses__() if issubclass(group, MethodOptions) else []
    return [group, *(found for other in (*inner, *variants) for found in _groups(other))]
