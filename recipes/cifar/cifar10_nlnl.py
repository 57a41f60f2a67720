"""NLNL on CIFAR-10, at a quarter of its authors' 3,120 epochs. For the full length, set schedule.epochs=480."""

from dataclasses import replace

from facenoise.methods import NLNL
from facenoise.recipe import load_recipe

recipe = replace(
    load_recipe(
        "cifar10_ce",
        ["schedule.epochs=120", "schedule.lr=0.1", "schedule.milestones=0.4,0.6", "schedule.weight_decay=1e-4"],
    ),
    method=NLNL(),
)
