"""Plain ArcFace on noisy-celebs: noisy-LFW's settings, on a set with about 80 images a person.

--data is the people to train on, data.outside the strangers, and --eval pairs of further people.
"""

from facenoise.recipe import load_recipe

recipe = load_recipe("noisy_lfw_arcface", ["data.source=files", "model.backbone=tiny", "schedule.epochs=16"])
