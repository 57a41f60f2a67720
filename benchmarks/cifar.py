"""The CIFAR table of docs/results.md: every method on one short schedule that a CPU can run."""

import argparse
from dataclasses import replace
from pathlib import Path

from facenoise import compare, load_recipe
from facenoise import methods as m
from facenoise.devices import cores

SHORT = [
    "model.backbone=small32",
    "model.embedding_size=64",
    "schedule.epochs=12",
    "schedule.lr=0.1",
    "schedule.decay=cosine",
]
# The papers' warm-ups are shares of 100 epochs or more. Of 12, they would be too short to learn anything.
METHODS = {
    "ce": m.CE(),
    "extended_t": m.DenseExtendedT(warmup=0.33),
    "extended_t2": m.DenseExtendedT(warmup=0.33, clusters=2),
    "extended_t3": m.DenseExtendedT(warmup=0.33, clusters=3),
    "evidentialmix": m.EvidentialMix(
        warmup=0.5,
        evidence_milestones=(0.34, 0.42, 0.5),  # NetS settles before it judges, and NetD is too weak to teach it.
        split="exp",
        scaling="by_class",
        clean_under=0.7,
        closed_over=0.8,
        mixing=0,
        unlabelled_weight=0,
        temperature=1,
    ),
    "gce": m.GCE(),
    "dmi": m.DMI(tune=0.1),
    "nlnl": m.NLNL(search=0.33, search_lr=0.1, negatives=None, warmup=0.17, threshold=0.2),
    "co_teaching": m.CoTeaching(ramp=0.8),
    "co_teaching_plus": m.CoTeachingPlus(ramp=0.8, warmup=0.33),
    "jocor": m.JoCoR(ramp=0.8, agreement=0.5),
    "s2e": m.S2E(groups=2, trials=2, length=0.17),
    "forward": m.Forward(warmup=0.33),
    "t_revision": m.TRevision(warmup=0.33),
    "dividemix": m.DivideMix(warmup=0.5, ramp=0.3, mixing=0, unlabelled_weight=0),
    "rog": m.RoG(),
    "ilon": m.ILON(warmup=0.33, interval=0.25),
}


def main() -> None:
    base = load_recipe("cifar10_ce", SHORT)
    recipes = {name: replace(base, method=method) for name, method in METHODS.items()} | {
        "apl": load_recipe("cifar10_apl", [*SHORT, "schedule.lr=0.02"]),  # Its gradient is several times CE's.
        "sub_center": load_recipe("cifar10_sub_center", [*SHORT, "method.search=0.5"]),
        "oracle": load_recipe("cifar10_ce", [*SHORT, "data.clean_only=true"]),
        "no_noise": load_recipe("cifar10_ce", [*SHORT, "data.noise_rate=0"]),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", help="the folder with CIFAR-10 and CIFAR-100")
    parser.add_argument("--only", nargs="+", choices=recipes, default=list(recipes))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=cores())
    parser.add_argument("--out", type=Path, default=Path("runs/cifar"))
    options = parser.parse_args()
    chosen = ((name, recipes[name]) for name in options.only)
    compare(*chosen, data=options.cifar, seeds=options.seeds, first_seed=10, jobs=options.jobs, out=options.out)
    print((options.out / "results.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
