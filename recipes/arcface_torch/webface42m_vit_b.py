"""Follows arcface_torch's wf42m_pfc03_40epoch_8gpu_vit_b. It has not been run at full size."""

from facenoise.methods import ArcFace
from facenoise.recipe import Head, Model, Recipe, Schedule

recipe = Recipe(
    method=ArcFace(),
    model=Model(backbone="vit_b", embedding_size=512),
    head=Head(kind="cosface", scale=64, learn_scale=False, margin=0.4, sample_rate=0.3),
    # Each of 8 GPUs takes 256 images at a time, and a step accumulates the gradients of 12 such batches.
    schedule=Schedule(
        epochs=40,
        batch_size=8 * 256 * 12,
        accumulate=12,
        optimiser="adamw",
        lr=1e-3,
        decay="polynomial",
        ramp=0.1,
        weight_decay=0.1,
    ),
)
