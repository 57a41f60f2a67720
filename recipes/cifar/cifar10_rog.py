"""RoG on CIFAR-10."""

from dataclasses import replace

from facenoise.methods import RoG
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("cifar10_ce"), method=RoG())
