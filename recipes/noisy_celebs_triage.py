"""Triage on noisy-celebs."""

from dataclasses import replace

from facenoise.methods import Triage
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("noisy_celebs_arcface"), method=Triage())
