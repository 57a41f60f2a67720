"""Follows arcface_torch's glint360k_r50, with its batch size for 8 GPUs. It has not been run at full size."""

from facenoise.recipe import load_recipe

recipe = load_recipe("webface4m_r50", ["schedule.weight_decay=1e-4"])
