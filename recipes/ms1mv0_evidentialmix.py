"""EvidentialMix on MS1MV0."""

from dataclasses import replace

from facenoise.methods import EvidentialMix
from facenoise.recipe import load_recipe

recipe = replace(
    load_recipe("ms1mv0_arcface"),
    method=EvidentialMix(
        split="cosines",
        evidence_milestones=None,
        warmup=0.2,
        evidence_warmup=1,
        mixing=0,
        unlabelled_weight=0.3,
        ramp=0.5,
    ),
)
