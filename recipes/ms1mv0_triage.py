"""Triage on MS1MV0."""

from dataclasses import replace

from facenoise.methods import Triage
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=Triage())
