"""Follows arcface_torch's wf4m_r50, with its batch size for 8 GPUs. It has not been run at full size."""

from facenoise.recipe import load_recipe

recipe = load_recipe("ms1mv3_r50", ["head.kind=cosface", "head.margin=0.4"])
