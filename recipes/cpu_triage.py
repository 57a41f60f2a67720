"""Triage on your own faces, with a network that a CPU trains in minutes. It is for trying things, not for products."""

from dataclasses import replace

from facenoise.recipe import Data, load_recipe

# The settings that were chosen on noisy-LFW, without its injected noise.
_tuned = load_recipe("noisy_lfw_triage")
recipe = replace(_tuned, data=Data(augment=_tuned.data.augment))
