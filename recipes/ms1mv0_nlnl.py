"""NLNL on MS1MV0."""

from dataclasses import replace

from facenoise.methods import NLNL
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=NLNL(warmup=0.25, search=0.1, negatives=None, top_k=3))
