"""Extended T-2 on CIFAR-10. docs/compare.md lists where the method's defaults differ from the paper."""

from dataclasses import replace

from facenoise.methods import DenseExtendedT
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("cifar10_forward"), method=DenseExtendedT(clusters=2))
