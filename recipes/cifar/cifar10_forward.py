"""Forward on CIFAR-10: 20 epochs to estimate T, then the 100 epochs of cifar10_ce."""

from dataclasses import replace

from facenoise.methods import Forward
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("cifar10_ce", ["schedule.epochs=120", "schedule.milestones=0.5,0.833"]), method=Forward())
