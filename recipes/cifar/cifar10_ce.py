"""Plain cross entropy on CIFAR-10, with the Extended T paper's network and schedule. CIFAR-100 is the outside set."""

from facenoise.methods import CE
from facenoise.recipe import Augment, Data, Head, Model, Recipe, Schedule

recipe = Recipe(
    method=CE(),
    model=Model(backbone="preact18", embedding_size=512),
    head=Head(kind="linear", learn_scale=False),
    schedule=Schedule(epochs=100, batch_size=128, lr=0.01, milestones=(0.4, 0.8), clip=0),
    data=Data(
        source="cifar10",
        outside="cifar100",
        noise_rate=0.6,
        open_fraction=0.5,
        validation=0.1,
        augment=Augment(crop=4),
    ),
)
