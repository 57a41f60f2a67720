"""The CIFAR table of docs/results.md: every method on one short schedule that a CPU can run."""

import argparse
from dataclasses import replace
from pathlib import Path

from facenoise import Recipe, compare, load_recipe, methods
from facenoise.devices import cores

FIRST_SEED = 10  # The one that docs/results.md reports.
SHORT_SCHEDULE = [
    "model.backbone=small32",
    "model.embedding_size=64",
    "schedule.epochs=12",
    "schedule.lr=0.1",
    "schedule.decay=cosine",
]
# The papers' warm-ups are shares of 100 epochs or more. Of 12, they would be too short to learn anything.
METHODS = {
    "ce": methods.CE(),
    "extended_t": methods.DenseExtendedT(warmup=0.33),
    "extended_t2": methods.DenseExtendedT(warmup=0.33, clusters=2),
    "extended_t3": methods.DenseExtendedT(warmup=0.33, clusters=3),
    "evidentialmix": methods.EvidentialMix(
        warmup=0.5,
        # NetS's rate falls to almost nothing by its first split, since NetD's labels are too weak to teach it.
        evidence_milestones=(0.34, 0.42, 0.5),
        split="exp",
        scaling="by_class",
        clean_under=0.7,
        closed_over=0.8,
        mixing=0,
        unlabelled_weight=0,
        temperature=1,
    ),
    "gce": methods.GCE(),
    "dmi": methods.DMI(tune=0.1),
    "nlnl": methods.NLNL(search=0.33, search_lr=0.1, negatives=None, warmup=0.17, threshold=0.2),
    "co_teaching": methods.CoTeaching(ramp=0.8),
    "co_teaching_plus": methods.CoTeachingPlus(ramp=0.8, warmup=0.33),
    "jocor": methods.JoCoR(ramp=0.8, agreement=0.5),
    "s2e": methods.S2E(groups=2, trials=2, length=0.17),
    "forward": methods.Forward(warmup=0.33),
    "t_revision": methods.TRevision(warmup=0.33),
    "dividemix": methods.DivideMix(warmup=0.5, ramp=0.3, mixing=0, unlabelled_weight=0),
    "rog": methods.RoG(),
    "ilon": methods.ILON(warmup=0.33, interval=0.25),
}


def short_recipe(name: str, *settings: str) -> Recipe:
    """A shipped recipe on the short schedule, with `settings` on top."""
    return load_recipe(name, [*SHORT_SCHEDULE, *settings])


def all_recipes() -> dict[str, Recipe]:
    """The recipe of each row of the table."""
    base = short_recipe("cifar10_ce")
    recipes = {name: replace(base, method=method) for name, method in METHODS.items()}
    recipes["apl"] = short_recipe("cifar10_apl", "schedule.lr=0.02")  # Its gradient is several times CE's.
    recipes["sub_center"] = short_recipe("cifar10_sub_center", "method.search=0.5")
    recipes["oracle"] = short_recipe("cifar10_ce", "data.clean_only=true")
    recipes["no_noise"] = short_recipe("cifar10_ce", "data.noise_rate=0")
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
