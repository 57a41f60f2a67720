"""APL on MS1MV0."""

from dataclasses import replace

from facenoise.methods import APL
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=APL(warmup=0.25, alpha=10))
