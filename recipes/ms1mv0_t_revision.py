"""T-Revision on MS1MV0."""

from dataclasses import replace

from facenoise.methods import TRevision
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=TRevision(warmup=0.25, revise=0.05))
