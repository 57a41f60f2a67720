"""Triage on your own faces, with a network that a CPU trains in minutes. It is for trials, not for products."""

from dataclasses import replace

from facenoise.recipe import Data, load_recipe

# This recipe uses the settings that were tuned on noisy-LFW, but injects no noise.
_tuned = load_recipe("noisy_lfw_triage")
recipe = replace(_tuned, data=Data(augment=_tuned.data.augment))
