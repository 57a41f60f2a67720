"""DivideMix on CIFAR-10, with its authors' schedule."""

from dataclasses import replace

from facenoise.methods import DivideMix
from facenoise.recipe import load_recipe

recipe = replace(
    load_recipe("cifar10_evidentialmix", ["schedule.epochs=300", "schedule.milestones=0.5"]), method=DivideMix()
)
