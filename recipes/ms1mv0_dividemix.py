"""DivideMix on MS1MV0."""

from dataclasses import replace

from facenoise.methods import DivideMix
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=DivideMix(warmup=0.2, mixing=0, unlabelled_weight=0))
