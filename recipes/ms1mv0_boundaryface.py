"""BoundaryFace on MS1MV0. Its authors warm up for 10 of 24 epochs on MS1M."""

from dataclasses import replace

from facenoise.methods import BoundaryFace
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=BoundaryFace(warmup=0.4))
