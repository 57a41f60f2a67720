"""Follows arcface_torch's wf42m_pfc02_r100, with its batch size for 8 GPUs. It has not been run at full size."""

from facenoise.recipe import load_recipe

recipe = load_recipe("webface4m_r50", ["model.backbone=iresnet100", "head.sample_rate=0.2"])
