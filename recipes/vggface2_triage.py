"""Triage on VGGFace2."""

from dataclasses import replace

from facenoise.methods import Triage
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("vggface2_arcface"), method=Triage())
