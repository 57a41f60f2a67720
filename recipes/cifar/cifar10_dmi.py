"""DMI on CIFAR-10: 100 epochs of CE, then 100 of fine-tuning."""

from dataclasses import replace

from facenoise.methods import DMI
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("cifar10_ce"), method=DMI())
