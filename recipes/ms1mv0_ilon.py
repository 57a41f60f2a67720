"""ILON on MS1MV0."""

from dataclasses import replace

from facenoise.methods import ILON
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=ILON(warmup=0.2, per_class=4))
