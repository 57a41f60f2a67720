"""Triage on noisy-celebs."""

from dataclasses import replace

from facenoise.recipe import load_recipe

recipe = replace(load_recipe("noisy_celebs_arcface"), method=load_recipe("ms1mv0_triage").method)
