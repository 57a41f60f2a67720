"""Adapts a pretrained embedder to your own faces, on a CPU or a GPU. Give the model with --set model.init=MODEL."""

from facenoise.methods import Triage
from facenoise.recipe import Augment, Data, Head, Model, Recipe, Schedule

recipe = Recipe(
    method=Triage(),
    # The first layers see only edges and textures. Freezing them cost no accuracy, and saves 40% of the time.
    # A teacher only judges the labels, because matching it on a few thousand faces made a pretrained student worse.
    model=Model(freeze=0.38, distillation=0),
    head=Head(kind="arcface", scale=32, learn_scale=False, margin=0.5),
    schedule=Schedule(epochs=2, batch_size=32, optimiser="adam", lr=2e-4, decay="cosine", ramp=0.1, weight_decay=0),
    data=Data(augment=Augment(erase=0.4)),
)
