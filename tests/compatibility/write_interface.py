"""Writes interface.json: the names, signatures, options and fields that the user docs of a release promise.

From the repository's root:

    git worktree add ../release 8bcbfa5
    PYTHONPATH=../release:tests python tests/compatibility/write_interface.py

Run it only for a new release, and never to make a test pass.
"""

import re
import tempfile
from contextlib import chdir
from pathlib import Path

from compatibility import interface, scenarios
from facenoise.models.backbones import BACKBONES

import facenoise
from facenoise.recipe.loading import shipped_recipes
from facenoise.recipe.papers import TABLES

RELEASE = Path(facenoise.__file__).resolve().parents[1]
# The docs present this method as the model for a plug-in, so what it uses counts as documented.
MODEL_PLUG_IN = RELEASE / "facenoise/methods/triage.py"
NOT_SUBCOMMANDS = ("audit_embeddings", "load_recipe")


def documented_words():
    """Return the words that the docs set as code, and the attributes that the model plug-in uses."""
    pages = "\n".join(page.read_text(encoding="utf-8") for page in (RELEASE / "README.md", *RELEASE.glob("docs/*.md")))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL))
    return {*re.findall(r"\w+", code), *re.findall(r"(?:\.|def )(\w+)", MODEL_PLUG_IN.read_text(encoding="utf-8"))}


def describe_interface():
    words = documented_words()
    python = interface.describe_python()
    for described in python.values():
        if "members" in described:
            described["members"] = {name: member for name, member in described["members"].items() if name in words}
    subcommands = [name for name in facenoise.__all__ if name.islower() and name not in NOT_SUBCOMMANDS]
    subcommands = [name.replace("_", "-") for name in subcommands]
    return {
        "python": python,
        "audit_result": interface.describe_audit_result(),
        "recipe_fields": interface.describe_recipe_fields(),
        "recipes": {name: type(facenoise.load_recipe(name).method).__name__ for name in shipped_recipes()},
        "backbones": list(BACKBONES),
        "papers": list(TABLES),
        "subcommands": {name: interface.describe_subcommand(name) for name in subcommands},
        "json": {command: interface.describe_json(command) for command in interface.JSON_COMMANDS},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        scenarios.unpack(".")
        scenarios.write_json(scenarios.INTERFACE, describe_interface())
