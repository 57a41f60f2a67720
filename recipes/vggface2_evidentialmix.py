"""EvidentialMix on VGGFace2, with MS1MV0's settings."""

from facenoise.recipe import load_recipe

recipe = load_recipe("ms1mv0_evidentialmix")
