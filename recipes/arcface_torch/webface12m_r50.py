"""Follows arcface_torch's wf12m_r50, which has the settings of wf4m_r50. It has not been run at full size."""

from facenoise.recipe import load_recipe

recipe = load_recipe("webface4m_r50")
