"""Extended T on CIFAR-10. The method's defaults are not the paper's choices: docs/compare.md gives those."""

from dataclasses import replace

from facenoise.methods import DenseExtendedT
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("cifar10_forward"), method=DenseExtendedT(clusters=1))
