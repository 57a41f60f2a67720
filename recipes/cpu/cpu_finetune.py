"""Fine-tunes a trained MobileFaceNet on a few hundred people, on a CPU. Give the model with --set model.init=RUN."""

from facenoise.methods import Triage
from facenoise.recipe import Head, Model, Recipe, Schedule

recipe = Recipe(
    # The network already tells people apart, so the labels are judged after every epoch.
    method=Triage(warmup=0.15, interval=1),
    model=Model(backbone="mobilefacenet", embedding_size=512),
    head=Head(kind="arcface", scale=32, learn_scale=False, margin=0.5),
    # The head starts at random. A low learning rate with a ramp keeps the first gradients from harming the backbone.
    schedule=Schedule(epochs=5, batch_size=64, lr=0.005, decay="cosine", ramp=0.2),
)
