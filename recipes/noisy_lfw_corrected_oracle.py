"""ArcFace on noisy-LFW with the true labels and without the strangers: what perfect relabelling would give."""

from facenoise.recipe import load_recipe

recipe = load_recipe("noisy_lfw_arcface", ["data.correct_labels=true"])
