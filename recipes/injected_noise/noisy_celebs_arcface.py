"""Plain ArcFace on noisy-celebs: noisy-LFW's settings, on a set with about 80 images a person.

Give the people to train on as --data, the strangers as data.outside, and pairs of further people as --eval.
"""

from facenoise.recipe import load_recipe

recipe = load_recipe("noisy_lfw_arcface", ["data.source=files", "model.backbone=tiny", "schedule.epochs=16"])
