"""Plain cross entropy on CIFAR-100, with SVHN for the outside images."""

from facenoise.recipe import load_recipe

recipe = load_recipe("cifar10_ce", ["data.source=cifar100", "data.outside=svhn"])
