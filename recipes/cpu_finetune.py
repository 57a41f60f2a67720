"""Adapts a trained MobileFaceNet to a few hundred people of your own, on a CPU. Give it with --set model.init=RUN."""

from facenoise.methods import Triage
from facenoise.recipe import Head, Model, Recipe, Schedule

recipe = Recipe(
    # The network already tells people apart, so the labels are judged after every epoch.
    method=Triage(interval=1),
    model=Model(backbone="mobilefacenet", embedding_size=512),
    head=Head(kind="arcface", scale=32, margin=0.5),
    # The head starts from nothing. A low rate, reached slowly, keeps its early gradients from undoing the backbone.
    schedule=Schedule(epochs=5, batch_size=64, lr=0.005, decay="cosine", ramp=0.2),
)
