"""Co-teaching+ on MS1MV0. Set method.forget_rate to the noise rate that you assume."""

from dataclasses import replace

from facenoise.methods import CoTeachingPlus
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=CoTeachingPlus(forget_rate=0.4, ramp=0.3, warmup=0.5))
