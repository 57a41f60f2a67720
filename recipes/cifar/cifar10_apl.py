"""APL on CIFAR-10, with its authors' schedule."""

from dataclasses import replace

from facenoise.methods import APL
from facenoise.recipe import load_recipe

recipe = replace(
    load_recipe(
        "cifar10_ce", ["schedule.epochs=120", "schedule.decay=cosine", "schedule.weight_decay=1e-4", "schedule.clip=5"]
    ),
    method=APL(),
)
