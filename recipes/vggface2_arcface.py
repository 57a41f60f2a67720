"""Plain ArcFace on VGGFace2 (8,631 people, 3.1 million images). The paper uses MS1MV0's settings here too."""

from facenoise.recipe import load_recipe

recipe = load_recipe("ms1mv0_arcface")
