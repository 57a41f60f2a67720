"""Plain cross entropy on CIFAR-10's frozen ImageNet features: a CPU's stand-in for PreAct ResNet-18.

Like that network, the MLP is strong and memorises wrong labels. No image is augmented. The other frozen_cifar10 recipes
are variants of this one.
"""

from dataclasses import replace

from facenoise.recipe import Model, Schedule, load_recipe

recipe = replace(
    load_recipe("cifar10_ce", ["data.augment.flip=false", "data.augment.crop=0"]),
    model=Model(backbone="frozen-timm:resnet18.a1_in1k", embedding_size=256),
    schedule=Schedule(epochs=20, batch_size=512, lr=0.1, decay="cosine", clip=0),
)
