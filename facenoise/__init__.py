"""Train face embedders on noisy labels. docs/architecture.md lists the public names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from facenoise.commands.align import align
    from facenoise.commands.export import export
    from facenoise.commands.import_msceleb import import_msceleb
    from facenoise.commands.import_pairs import import_pairs
    from facenoise.commands.import_vggface2 import import_vggface2
    from facenoise.commands.inspect import inspect
    from facenoise.commands.pack import pack
    from facenoise.commands.train import train
    from facenoise.commands.verify import verify
    from facenoise.errors import UserError
    from facenoise.recipe import Recipe, load_recipe

__version__ = "0.1.0"
__all__ = [
    "Recipe",
    "UserError",
    "align",
    "export",
    "import_msceleb",
    "import_pairs",
    "import_vggface2",
    "inspect",
    "load_recipe",
    "pack",
    "train",
    "verify",
]

_HOMES = {"Recipe": "recipe", "load_recipe": "recipe", "UserError": "errors"}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds and half a gigabyte, which `inspect` and `--help` should not pay.
    if name not in __all__:
        raise AttributeError(f"module 'facenoise' has no attribute {name!r}")
    return getattr(import_module(f"facenoise.{_HOMES.get(name, f'commands.{name}')}"), name)
