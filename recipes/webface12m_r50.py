"""arcface_torch's wf12m_r50, whose settings are wf4m_r50's. It has not been run at full size."""

from facenoise.recipe import load_recipe

recipe = load_recipe("webface4m_r50")
