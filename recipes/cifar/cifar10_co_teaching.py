"""Co-teaching on CIFAR-10, with its authors' schedule. It is told the injected noise rate."""

from dataclasses import replace

from facenoise.methods import CoTeaching
from facenoise.recipe import load_recipe

recipe = replace(
    load_recipe(
        "cifar10_ce",
        [
            "schedule.optimiser=adam",
            "schedule.lr=1e-3",
            "schedule.epochs=200",
            "schedule.decay=linear",
            "schedule.milestones=0.4",
            "schedule.weight_decay=0",
        ],
    ),
    method=CoTeaching(),
)
