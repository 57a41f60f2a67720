"""Follows arcface_torch's ms1mv3_r50, with its batch size for 8 GPUs. It has not been run at full size."""

from facenoise.methods import ArcFace
from facenoise.recipe import Head, Model, Recipe, Schedule

recipe = Recipe(
    method=ArcFace(),
    model=Model(backbone="iresnet50", embedding_size=512),
    head=Head(kind="arcface", scale=64, learn_scale=False, margin=0.5),
    schedule=Schedule(epochs=20, batch_size=8 * 128, lr=0.1, decay="polynomial", weight_decay=5e-4),
)
