"""DMI on MS1MV0. Its matrix covers only the classes in each batch."""

from dataclasses import replace

from facenoise.methods import DMI
from facenoise.recipe import load_recipe

recipe = replace(load_recipe("ms1mv0_arcface"), method=DMI(classes="batch", tune=0.1))
