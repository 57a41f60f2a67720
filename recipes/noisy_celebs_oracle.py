"""ArcFace on only those samples of noisy-celebs that the injector left clean: what perfect filtering would give."""

from facenoise.recipe import load_recipe

recipe = load_recipe("noisy_celebs_arcface", ["data.clean_only=true"])
