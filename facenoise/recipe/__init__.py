"""A recipe is one frozen, typed value that holds everything that defines a run."""

from facenoise.data.loading.augment import Augment
from facenoise.networks.backbones import Model
from facenoise.networks.logits import Head
from facenoise.plugin import Schedule
from facenoise.recipe.fields import Data, Recipe, Runtime
from facenoise.recipe.loading import load_recipe

__all__ = ["Augment", "Data", "Head", "Model", "Recipe", "Runtime", "Schedule", "load_recipe"]
