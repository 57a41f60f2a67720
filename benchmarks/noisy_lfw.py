"""The noisy-LFW tables of docs/results.md. Run it again to carry on."""

import argparse
from dataclasses import replace
from pathlib import Path

from facenoise import Recipe, compare, load_recipe
from facenoise.devices import cores
from facenoise.methods import S2E

OWN = ("arcface", "oracle", "triage", "evidentialmix", "extended_t", "extended_t2", "extended_t3")
# These take their options from their MS1MV0 recipes.
BORROWED = (
    *("sub_center", "gce", "apl", "dmi", "nlnl", "co_teaching", "co_teaching_plus", "jocor", "s2e", "forward"),
    *("t_revision", "dividemix", "ilon"),
)


def recipe_for(name: str) -> Recipe:
    if name in OWN:
        return load_recipe(f"noisy_lfw_{name}")
    if name == "s2e":  # A twentieth of 351 people would be too few to search on.
        base = load_recipe("noisy_lfw_arcface", ["data.validation=0.1"])
        return replace(base, method=S2E(groups=2, trials=2, length=0.15))
    settings = ["method.threshold=0.01"] * (name == "nlnl")  # A small network is half sure of only 1% of the labels.
    return replace(load_recipe("noisy_lfw_arcface"), method=load_recipe(f"ms1mv0_{name}", settings).method)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", help="aligned LFW")
    parser.add_argument("exclude", help="the names of the people who are also in CFP")
    parser.add_argument("--eval", nargs="*", default=[], help="further benchmarks, such as aligned CFP")
    parser.add_argument("--only", nargs="+", choices=OWN + BORROWED, default=OWN + BORROWED)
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
        settings=[f"data.exclude={options.exclude}", "runtime.loader=memory", "runtime.eval_every=1000", *options.set],
        seeds=options.seeds,
        first_seed=options.first_seed,
        jobs=options.jobs,
        out=options.out,
    )
    print((options.out / "results.md").read_text(encoding="utf-8"))
    accuracy = {row["recipe"]: row["last"] for row in rows if row["benchmark"] == "noisy_lfw"}
    if {"arcface", "oracle"} <= accuracy.keys():
        floor, gap = accuracy["arcface"], accuracy["oracle"] - accuracy["arcface"]
        print("Gap recovered:", ", ".join(f"{name} {(value - floor) / gap:.0%}" for name, value in accuracy.items()))


if __name__ == "__main__":
    main()
