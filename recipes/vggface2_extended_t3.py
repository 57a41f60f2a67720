"""Extended T-3 on VGGFace2."""

from dataclasses import replace

from facenoise.methods import ExtendedT
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("vggface2_arcface"), method=ExtendedT(clusters=3))
