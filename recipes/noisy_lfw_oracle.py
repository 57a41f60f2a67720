"""ArcFace on only those samples of noisy-LFW that the injector left clean: what perfect filtering would give."""

from facenoise.recipe import load_recipe

recipe = load_recipe("noisy_lfw_arcface", ["data.clean_only=true"])
