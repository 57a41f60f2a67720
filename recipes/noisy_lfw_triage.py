"""Triage on noisy-LFW."""

from dataclasses import replace

from facenoise.methods import Triage
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("noisy_lfw_arcface"), method=Triage())
