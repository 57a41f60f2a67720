"""Keeps a run that an earlier facenoise began training as it did, though shipped recipes have changed since.

A run's age shows in the fields that its stored recipe lacks.
"""

from collections.abc import Collection

from facenoise.methods import ExtendedT, Triage
from facenoise.recipe import Recipe

# Each field with the value that trains as facenoise did before it had the field.
_OF_ANY_RUN = {"head.learn_scale": "false"}
_OF_METHODS_THAT_DRAW = {"method.resample": "false"}
_OLDEST_FIELD = "head.learn_scale"  # A run that lacks it is older than all the others too.


def former_values(recipe: Recipe) -> dict[str, str]:
    """The fields of `recipe` that an older run may lack, and the value of each that such a run had in effect."""
    if isinstance(recipe.method, Triage | ExtendedT):
        return _OF_ANY_RUN | _OF_METHODS_THAT_DRAW
    return _OF_ANY_RUN


def former_settings(recipe: Recipe, absent: Collection[str]) -> list[str]:
    """The settings with which `recipe` trains as it did when the fields `absent` did not exist."""
    values = {name: value for name, value in former_values(recipe).items() if name in absent or _OLDEST_FIELD in absent}
    if isinstance(recipe.method, Triage) and "method.resample" in values and recipe.method.warmup is None:
        values["method.warmup"] = str(Triage.warmup)  # The shipped recipes then had the default.
    return [f"{name}={value}" for name, value in values.items()]
