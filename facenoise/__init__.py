"""Train face embedders on noisy labels. docs/architecture.md lists the public names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from facenoise.version import __version__ as __version__

if TYPE_CHECKING:
    from facenoise.auditing.judging import audit_embeddings
    from facenoise.commands.align import align
    from facenoise.commands.audit import audit
    from facenoise.commands.benchmark import benchmark
    from facenoise.commands.cache import cache
    from facenoise.commands.compare import compare
    from facenoise.commands.doctor import doctor
    from facenoise.commands.embed import embed
    from facenoise.commands.export import export
    from facenoise.commands.import_msceleb import import_msceleb
    from facenoise.commands.import_pairs import import_pairs
    from facenoise.commands.import_vggface2 import import_vggface2
    from facenoise.commands.inspect import inspect
    from facenoise.commands.overlap import overlap
    from facenoise.commands.pack import pack
    from facenoise.commands.review import review
    from facenoise.commands.train import train
    from facenoise.commands.verify import verify
    from facenoise.errors import UserError
    from facenoise.recipe import Recipe, load_recipe

__all__ = [
    "Recipe",
    "UserError",
    "align",
    "audit",
    "audit_embeddings",
    "benchmark",
    "cache",
    "compare",
    "doctor",
    "embed",
    "export",
    "import_msceleb",
    "import_pairs",
    "import_vggface2",
    "inspect",
    "load_recipe",
    "overlap",
    "pack",
    "review",
    "train",
    "verify",
]

_HOMES = {"Recipe": "recipe", "load_recipe": "recipe", "UserError": "errors", "audit_embeddings": "auditing.judging"}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds and half a gigabyte, which `inspect` and `--help` should not pay.
    if name not in __all__:
        raise AttributeError(f"module 'facenoise' has no attribute {name!r}")
    if name in _HOMES:
        return getattr(import_module(f"facenoise.{_HOMES[name]}"), name)

    from facenoise.caching import cache_job

    # What a command takes from the cache is protected until the command returns.
    command = cache_job()(getattr(import_module(f"facenoise.commands.{name}"), name))
    command.__module__ = __name__  # Pickle looks a function up by its module and its name.
    globals()[name] = command
    return command
