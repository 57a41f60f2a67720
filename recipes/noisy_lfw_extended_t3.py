"""Extended T-3 on noisy-LFW."""

from dataclasses import replace

from facenoise.methods import ExtendedT
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("noisy_lfw_arcface"), method=ExtendedT(clusters=3))
