"""S2E on MS1MV0. Its search uses a twentieth of the people."""

from dataclasses import replace

from facenoise.methods import S2E
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=S2E(groups=4, trials=4, length=0.25, subset=0.05))
