"""GCE on MS1MV0."""

from dataclasses import replace

from facenoise.methods import GCE
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=GCE(q=0.2, warmup=0.25))
