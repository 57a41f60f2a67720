from dataclasses import replace

from facenoise.recipe import Model, load_recipe

recipe = replace(load_recipe("ms1mv0_extended_t3"), model=Model(backbone="iresnet50"))
