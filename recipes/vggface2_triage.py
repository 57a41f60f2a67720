"""Triage on VGGFace2."""

from dataclasses import replace

from facenoise.recipe import load_recipe

recipe = replace(load_recipe("vggface2_arcface"), method=load_recipe("ms1mv0_triage").method)
