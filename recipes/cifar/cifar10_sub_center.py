"""Sub-center ArcFace on CIFAR-10, with a margin that suits ten classes."""

from dataclasses import replace

from facenoise.methods import SubCenter
from facenoise.recipe import load_recipe

recipe = replace(
    load_recipe("cifar10_ce", ["head.kind=arcface", "head.scale=8", "head.margin=0.2"]), method=SubCenter()
)
