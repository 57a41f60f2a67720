"""JoCoR on CIFAR-10."""

from dataclasses import replace

from facenoise.methods import JoCoR
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("cifar10_co_teaching"), method=JoCoR())
