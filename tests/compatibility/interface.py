"""Describes the public interface as plain values, and finds what a later description breaks."""

import dataclasses
import importlib
import inspect
import json
import os
import re
import typing
from unittest.mock import patch

import numpy as np
from compatibility.scenarios import command_line

import facenoise
from facenoise import plugin
from facenoise.methods import ArcFace

MODULES = ("facenoise", "facenoise.recipe", "facenoise.methods", "facenoise.plugin", "facenoise.plugin.maths")
# Users receive objects of these classes and never build them, so the constructors may change.
HANDED_OUT = ("Batch", "EmbeddingStore", "LabelEstimate", "Logits", "Net", "Run", "Setup", "UserError")
AUDIT_ATTRIBUTES = (
    "verdict",
    "suggested_label",
    "probabilities",
    "duplicate_of",
    "classes",
    "noise_rate",
    "second_person",
    "same_as",
)
SMALL_BENCHMARK = ("benchmark", "--backbone", "tiny", "--batch-size", "8", "--classes", "10")
JSON_COMMANDS = {
    "verify": ("verify", "finished/triage", "pairs.bin"),
    "audit": ("audit", "faces", "--model", "finished/triage", "--out", "new-audit"),
    "inspect": ("inspect", "faces"),
    "benchmark --steps-only": (*SMALL_BENCHMARK, "--steps-only"),
    "benchmark": SMALL_BENCHMARK,
}
OPTION_ROW = re.compile(r"^[│|] +(?P<star>\*?) *(?P<spellings>(?:--?[a-z][\w-]*[ ,]+)+)(?P<rest>.*)$", re.MULTILINE)
OPTION_VALUE = re.compile(r"<\S+>|[A-Z]{3,}\b")  # Such as <path>, or PATH in other releases of Typer.
REQUIRED = "<required>"


def describe_python():
    """Return a description of every public name, by its dotted name."""
    described = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            described[f"{module.__name__}.{name}"] = _describe_value(value)
    return described


def _describe_value(value):
    if inspect.isclass(value):
        return _describe_class(value)
    return describe_function(value) if inspect.isfunction(value) else {}  # A constant or an annotation need only exist.


def describe_function(function):
    parameters = inspect.signature(function).parameters.values()
    return {"parameters": [[item.name, item.kind.name.lower(), _default(item)] for item in parameters]}


def _default(parameter):
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return "<any number>"
    if parameter.default is parameter.empty:
        return REQUIRED
    if repr(parameter.default) == "<factory>" or dataclasses.is_dataclass(parameter.default):
        return "<object>"
    return "<function>" if callable(parameter.default) else repr(parameter.default)


def _describe_class(cls):
    own_classes = [base for base in cls.__mro__ if base.__module__.startswith("facenoise")]
    names = {name for base in own_classes for name in (*vars(base), *inspect.get_annotations(base))}
    members = {}
    for name in sorted(names):
        if not name.startswith("_"):
            member = getattr(cls, name, None)
            is_method = inspect.isfunction(member) and name not in getattr(cls, "__dataclass_fields__", ())
            members[name] = describe_function(member) if is_method else {}
    return {
        **({} if cls.__name__ in HANDED_OUT else describe_function(cls)),
        "bases": [base.__name__ for base in own_classes[1:] if base.__name__ in plugin.__all__],
        "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
        "members": members,
        "choices": _choices(cls),
    }


def _choices(cls):
    hints = typing.get_type_hints(cls) if dataclasses.is_dataclass(cls) else {}
    # A field may take its named choices, or something else too.
    forms = [(name, form) for name, hint in hints.items() for form in (hint, *typing.get_args(hint))]
    literals = {name: form for name, form in forms if typing.get_origin(form) is typing.Literal}
    return {name: list(typing.get_args(hint)) for name, hint in literals.items()}


def describe_recipe_fields():
    """Return the default of each field, by the name that `--set` takes."""
    return flatten(facenoise.Recipe(method=ArcFace()).as_dict())


def flatten(tree, prefix=""):
    flat = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def describe_audit_result():
    """Return the shape of each public attribute, for 40 images of 4 people."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(4), 10)
    embeddings = rng.normal(size=(4, 32))[labels] + 0.5 * rng.normal(size=(40, 32))
    result = facenoise.audit_embeddings(embeddings, labels)
    return {name: str(getattr(result, name).shape) for name in AUDIT_ATTRIBUTES}


def describe_subcommand(name):
    """Return a subcommand's arguments and options, as its help lists them."""
    with patch.dict(os.environ, COLUMNS="300"):
        coloured = command_line(name, "--help")
    text = re.sub(r"\x1b\[[\d;]*m", "", coloured)
    usage = re.search(rf"facenoise {name} \[OPTIONS\](.*)", text)[1]
    options = {}
    required = []
    for row in OPTION_ROW.finditer(text):
        value = OPTION_VALUE.match(row["rest"])
        option = {"takes_value": value is not None and value[0] != "<bool>"}
        if default := re.search(r"\[default: (.*?)\]", row["rest"]):
            option["default"] = default[1]
        spellings = re.findall(r"[\w-]+", row["spellings"])
        options |= dict.fromkeys(spellings, option)
        if row["star"]:
            required.append(spellings[0])
    return {
        "parameters": [_describe_argument(word) for word in usage.split()],
        "options": options,
        "required": required,
    }


def _describe_argument(word):
    """Describe an argument from its word in the usage line, such as `[RECIPES]...`."""
    name = re.search(r"\w+", word)[0].lower()
    kind = "var_positional" if "..." in word else "positional_only"
    default = "<optional>" if word.startswith("[") else REQUIRED
    return [name, kind, default]


def describe_json(command):
    """Return the fields that a command of `JSON_COMMANDS` prints. For a list, return each row's fields by its name."""
    printed = json.loads(command_line(*JSON_COMMANDS[command], "--json"))
    if isinstance(printed, list):
        return {row["name"]: list(flatten(row)) for row in printed}
    return list(flatten(printed))


def breaks(released, current, path=""):
    """Return a line for each promise of `released` that `current` does not keep. Additions are no breaks."""
    key = path.rpartition("/")[2]
    if key == "parameters":
        return [f"{path}: {problem}" for problem in _parameter_breaks(released, current)]
    if key in ("abstract", "required"):  # These are demands on the user, so an addition is a break.
        return [f"{path}: {name} is newly demanded" for name in current if name not in released]
    if isinstance(released, dict) and isinstance(current, dict):
        found = []
        for name, value in released.items():
            place = f"{path}/{name}"
            found += breaks(value, current[name], place) if name in current else [f"{place} is gone"]
        return found
    if isinstance(released, list) and isinstance(current, list):
        return [f"{path}: {item} is gone" for item in released if item not in current]
    return [] if released == current else [f"{path} was {released!r}, and is {current!r}"]


def _parameter_breaks(released, current):
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(current)}
    for position, (name, kind, default) in enumerate(released):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_position, new_kind, new_default = now.pop(name)
        widened = new_kind == "positional_or_keyword" and kind in ("positional_only", "keyword_only")
        if new_kind != kind and not widened:
            yield f"{name} was {kind}, and is {new_kind}"
        elif "positional" in kind and new_position != position:
            yield f"{name} has moved"
        if default not in (REQUIRED, new_default):
            yield f"{name} had the default {default}, and has {new_default}"
    for name, (_, _, default) in now.items():
        if default == REQUIRED:
            yield f"{name} is new and has no default"
