"""Triage on noisy-LFW."""

from dataclasses import replace

from facenoise.recipe import load_recipe

recipe = replace(load_recipe("noisy_lfw_arcface"), method=load_recipe("ms1mv0_triage").method)
