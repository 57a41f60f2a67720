"""EvidentialMix on CIFAR-10, after its authors' code. docs/compare.md lists where that differs from their paper."""

from dataclasses import replace

from facenoise.methods import EvidentialMix
from facenoise.recipe import load_recipe

recipe = replace(
    load_recipe(
        "cifar10_ce",
        [
            "model.backbone=preact18_stem",
            "schedule.epochs=210",
            "schedule.lr=0.02",
            "schedule.milestones=0.524",
            "data.flip_includes_true=true",
            "data.validation=0",
        ],
    ),
    method=EvidentialMix(),
)
