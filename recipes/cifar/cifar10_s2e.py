"""S2E on CIFAR-10: 60 full runs of Co-teaching."""

from dataclasses import replace

from facenoise.methods import S2E
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("cifar10_co_teaching"), method=S2E())
