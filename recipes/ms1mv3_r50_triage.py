"""ms1mv3_r50 with Triage, and a learned scale of up to 64. It has not been run at full size."""

from dataclasses import replace

from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv3_r50", ["head.learn_scale=true"]), method=load_recipe("ms1mv0_triage").method)
