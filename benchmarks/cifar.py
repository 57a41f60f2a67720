"""Produces the CIFAR table of docs/results.md, in a CPU-sized setting where cross entropy memorises the noise."""

import argparse
from dataclasses import replace
from pathlib import Path

from facenoise import Recipe, compare, load_recipe, methods
from facenoise.devices import cores

FIRST_SEED = 10  # docs/results.md reports this seed.
# A small network memorises only a small set, and only with no random crop. CE's training loss chose these values.
MEMORISING = [
    "data.subset=0.1",
    "data.augment.crop=0",
    "model.backbone=small32",
    "model.embedding_size=256",
    "schedule.epochs=50",
    "schedule.lr=0.05",
    "schedule.decay=cosine",
    "runtime.eval_every=5",
]
# As in the EvidentialMix and DivideMix papers: 10 epochs of warm-up, and 16 over which λ_u rises.
WARMUP = 10 / 50
RAMP = 16 / 50
METHODS = {
    "ce": methods.CE(),
    "extended_t": methods.DenseExtendedT(warmup=WARMUP),
    # The matrix must be estimated before memorising starts. These options were tuned on images outside the subset.
    "extended_t_early": methods.DenseExtendedT(warmup=WARMUP / 2, shrink=0),
    "dividemix": methods.DivideMix(warmup=WARMUP, ramp=RAMP),
    "evidentialmix": methods.EvidentialMix(warmup=WARMUP, ramp=RAMP),
    "evidentialmix_by_class": methods.EvidentialMix(warmup=WARMUP, ramp=RAMP, scaling="by_class"),
}


def all_recipes() -> dict[str, Recipe]:
    """Return the recipe of each row of the table."""
    base = load_recipe("cifar10_ce", MEMORISING)
    recipes = {name: replace(base, method=method) for name, method in METHODS.items()}
    recipes["oracle"] = load_recipe("cifar10_ce", [*MEMORISING, "data.clean_only=true"])
    return recipes


def main() -> None:
    recipes = all_recipes()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", help="the folder with CIFAR-10 and CIFAR-100")
    parser.add_argument("--only", nargs="+", choices=recipes, default=list(recipes), help="the rows to run")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=cores())
    parser.add_argument("--out", type=Path, default=Path("runs/cifar"))
    options = parser.parse_args()
    chosen = ((name, recipes[name]) for name in options.only)
    compare(*chosen, data=options.cifar, seeds=options.seeds, first_seed=FIRST_SEED, jobs=options.jobs, out=options.out)
    print((options.out / "results.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
