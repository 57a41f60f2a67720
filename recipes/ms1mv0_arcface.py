"""Plain ArcFace on MS1MV0 (100,000 people, 10 million images), with the Extended T paper's network and schedule."""

from facenoise.methods import ArcFace
from facenoise.recipe import Data, Head, Model, Recipe, Schedule

recipe = Recipe(
    method=ArcFace(),
    model=Model(backbone="mobilefacenet", embedding_size=512),
    # The paper fixes the scale at 32. Here it is learned up to 32, since noise can collapse a run at a fixed scale.
    head=Head(kind="arcface", scale=32, margin=0.5),
    # The learning rate falls tenfold after epochs 5, 10 and 15.
    schedule=Schedule(epochs=20, batch_size=512, lr=0.1, milestones=(0.25, 0.5, 0.75), weight_decay=5e-4),
    data=Data(validation=0.01),
)
