"""Extended T on noisy-celebs."""

from dataclasses import replace

from facenoise.methods import ExtendedT
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("noisy_celebs_arcface"), method=ExtendedT(clusters=1))
