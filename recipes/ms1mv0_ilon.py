"""ILON on MS1MV0. At the paper's weight of 1, the contrastive loss makes it worse than plain ArcFace."""

from dataclasses import replace

from facenoise.methods import ILON
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=ILON(warmup=0.2, contrast=0.1, per_class=4))
