"""JoCoR on MS1MV0. Set method.forget_rate to the noise rate that you assume."""

from dataclasses import replace

from facenoise.methods import JoCoR
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=JoCoR(forget_rate=0.4, ramp=0.3, agreement=0.1))
