"""Find wrong labels in face data sets, and train embedders despite them. docs/python.md shows how to use this."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from facenoise.version import __version__ as __version__

if TYPE_CHECKING:
    from facenoise.auditing.judging import audit_embeddings
    from facenoise.cleaning.reading import read_audit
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
    from facenoise.inference import load_model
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
    "load_model",
    "load_recipe",
    "overlap",
    "pack",
    "read_audit",
    "review",
    "train",
    "verify",
]

# The module of each public name that is not a subcommand.
_MODULES = {
    "Recipe": "recipe",
    "UserError": "errors",
    "audit_embeddings": "auditing.judging",
    "load_model": "inference",
    "load_recipe": "recipe",
    "read_audit": "cleaning.reading",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    # Names are imported on first use. `inspect` and `--help` need no PyTorch, which takes seconds and 500 MB to load.
    if name not in __all__:
        raise AttributeError(f"module 'facenoise' has no attribute {name!r}")
    if name in _MODULES:
        return getattr(import_module(f"facenoise.{_MODULES[name]}"), name)

    from facenoise.caching import cache_job

    # The cache entries that a command uses are protected from deletion until it returns.
    command = cache_job()(getattr(import_module(f"facenoise.commands.{name}"), name))
    command.__module__ = __name__  # Pickle looks a function up by its module and its name.
    globals()[name] = command
    return command
