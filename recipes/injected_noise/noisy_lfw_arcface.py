"""Plain ArcFace on noisy-LFW: real faces with injected noise, small enough for a CPU. --data is aligned LFW."""

from facenoise.methods import ArcFace
from facenoise.recipe import Augment, Data, Model, Recipe, Runtime, Schedule

recipe = Recipe(
    method=ArcFace(),
    model=Model(backbone="small", embedding_size=128, dropout=0.3),
    schedule=Schedule(epochs=30, batch_size=128, lr=0.03, decay="cosine", ramp=0.15),
    data=Data(
        source="noisy-lfw",
        noise_rate=0.4,
        open_fraction=0.5,
        augment=Augment(rotate=8, zoom=0.08, shift=0.04, colour=0.2),
    ),
    runtime=Runtime(eval_every=10),
)
