"""Extended T-3 on synthetic faces with 40% wrong labels. It needs no download and no GPU."""

from facenoise.methods import ExtendedT
from facenoise.recipe import Augment, Data, Model, Recipe, Runtime, Schedule

recipe = Recipe(
    method=ExtendedT(clusters=3),
    model=Model(backbone="small", embedding_size=128, dropout=0.3),
    schedule=Schedule(epochs=20, batch_size=128, lr=0.03, decay="cosine", ramp=0.15),
    data=Data(
        source="synthetic",
        identities=200,
        noise_rate=0.4,
        open_fraction=0.5,
        validation=0.05,
        augment=Augment(rotate=5, zoom=0.05, shift=0.03, colour=0.1),
    ),
    runtime=Runtime(eval_every=2),
)
