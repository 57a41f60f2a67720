"""The noisy-LFW tables of docs/results.md. Run it again to carry on."""

import argparse
from dataclasses import replace
from pathlib import Path

from facenoise import Recipe, compare, load_recipe
from facenoise.devices import cores
from facenoise.methods import S2E

WITH_OWN_RECIPE = ("arcface", "oracle", "triage", "evidentialmix", "extended_t", "extended_t2", "extended_t3")
# These have no noisy_lfw recipe. They run in ArcFace's, most with the options of their MS1MV0 recipe.
BASELINES = (
    "sub_center",
    "gce",
    "apl",
    "dmi",
    "nlnl",
    "co_teaching",
    "co_teaching_plus",
    "jocor",
    "s2e",
    "forward",
    "t_revision",
    "dividemix",
    "ilon",
)
NAMES = WITH_OWN_RECIPE + BASELINES
# To save time, the images are decoded once, and verified only at the end.
FAST_RUNTIME = ("runtime.loader=memory", "runtime.eval_every=1000")


def recipe_for(name: str) -> Recipe:
    """The noisy-LFW recipe of one of `NAMES`."""
    if name in WITH_OWN_RECIPE:
        return load_recipe(f"noisy_lfw_{name}")
    if name == "s2e":  # On MS1MV0 it searches on a twentieth of the people. Of 351, that would be too few.
        base = load_recipe("noisy_lfw_arcface", ["data.validation=0.1"])
        return replace(base, method=S2E(groups=2, trials=2, length=0.15))
    settings = []
    if name == "nlnl":  # A small network gives only 1% of the labels a probability over the default, 0.5.
        settings = ["method.threshold=0.01"]
    method = load_recipe(f"ms1mv0_{name}", settings).method
    return replace(load_recipe("noisy_lfw_arcface"), method=method)


def print_gap_recovered(accuracies: dict[str, float]) -> None:
    """How far each recipe gets from plain ArcFace (0%) to the oracle (100%), if both of those have run."""
    if "arcface" not in accuracies or "oracle" not in accuracies:
        return
    plain = accuracies["arcface"]
    gap = accuracies["oracle"] - plain
    shares = [f"{name} {(accuracy - plain) / gap:.0%}" for name, accuracy in accuracies.items()]
    print("Gap recovered:", ", ".join(shares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", help="aligned LFW")
    parser.add_argument("exclude", help="the names of the people who are also in CFP")
    parser.add_argument("--eval", nargs="*", default=[], help="further benchmarks, such as aligned CFP")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, help="the rows to run")
    parser.add_argument("--set", nargs="*", default=[], help="such as model.backbone=tiny")
    parser.add_argument("--first-seed", type=int, default=10, help="tune on 0 to 2 only")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=cores())
    parser.add_argument("--out", type=Path, default=Path("runs/noisy_lfw"))
    options = parser.parse_args()
    rows = compare(
        *((name, recipe_for(name)) for name in options.only),
        data=options.lfw,
        eval=options.eval,
        settings=[f"data.exclude={options.exclude}", *FAST_RUNTIME, *options.set],
        seeds=options.seeds,
        first_seed=options.first_seed,
        jobs=options.jobs,
        out=options.out,
    )
    print((options.out / "results.md").read_text(encoding="utf-8"))
    print_gap_recovered({row["recipe"]: row["last"] for row in rows if row["benchmark"] == "noisy_lfw"})


if __name__ == "__main__":
    main()
