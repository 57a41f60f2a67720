"""Produces the noisy-LFW and noisy-celebs tables of docs/results.md. Run it again to resume."""

import argparse
from dataclasses import replace
from pathlib import Path

from facenoise import Recipe, compare, load_recipe
from facenoise.devices import cores
from facenoise.methods import S2E, BoundaryFace

# Plain training is ArcFace's recipe with these settings. The gap recovered is measured from the best of them.
PLAIN = {
    "arcface": [],
    "arcface_s32": ["head.learn_scale=false"],  # The papers use this scale.
    "arcface_s8": ["head.learn_scale=false", "head.scale=8"],  # On seed 0, this is within 0.2 points of the best s.
}
# Partial FC with its inter-class filter, at the paper's threshold. A step also uses its batch's classes.
PARTIAL_FC = ["head.sample_rate=0.1", "head.filter=0.4"]
# These settings turn Triage's parts on and off. With equal weights, resampling has no effect.
NO_WEIGHTS = "method.power=0"
MOVES = "method.relabel=0.7"
NEGATIVES = "method.negatives=1"
ABLATIONS = {
    "triage_all_parts": [MOVES, NEGATIVES],
    "triage_moves_only": [NO_WEIGHTS, MOVES],
    "triage_negatives_only": [NO_WEIGHTS, NEGATIVES],
    "triage_no_resampling": [MOVES, NEGATIVES, "method.resample=false"],
}
WITH_OWN_RECIPE = (
    "oracle",
    "corrected_oracle",
    "triage",
    "evidentialmix",
    "extended_t",
    "extended_t2",
    "extended_t3",
)
# The baselines run in ArcFace's recipe, most of them with the options that `--set method=NAME` gives.
BASELINES = (
    "sub_center",
    "boundaryface",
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
NAMES = (*PLAIN, "partial_fc", *WITH_OWN_RECIPE, *ABLATIONS, *BASELINES)
# To save time, the images are decoded once, and verified only at the end.
FAST_RUNTIME = ("runtime.loader=memory", "runtime.eval_every=1000")


def recipe_for(face_set: str, name: str) -> Recipe:
    """Return the recipe of a row in `NAMES`, for the `face_set` "lfw" or "celebs"."""
    arcface = f"noisy_{face_set}_arcface"
    if name in PLAIN:
        return load_recipe(arcface, PLAIN[name])
    if name == "partial_fc":
        return load_recipe(arcface, PARTIAL_FC)
    if name in ABLATIONS:
        return load_recipe(f"noisy_{face_set}_triage", ABLATIONS[name])
    if name in WITH_OWN_RECIPE:
        return load_recipe(f"noisy_{face_set}_{name}")
    if name == "boundaryface":
        # The default warm-up is the authors' choice for their smaller set. The low fixed scale did better on seed 0.
        return replace(load_recipe(arcface, PLAIN["arcface_s8"]), method=BoundaryFace())
    if name == "s2e":  # On MS1MV0 it searches on a twentieth of the people. Here that would be too few.
        return replace(load_recipe(arcface, ["data.validation=0.1"]), method=S2E(groups=2, trials=2, length=0.15))
    settings = []
    if name == "nlnl":  # A small network gives only 1% of the labels a probability over the default, 0.5.
        settings = ["method.threshold=0.01"]
    return load_recipe(arcface, [f"method={name}", *settings])


def print_gap_recovered(accuracies: dict[str, float]) -> None:
    """Print how far each recipe gets from the best plain training (0%) to the oracle (100%), if both have run."""
    plain_names = [name for name in accuracies if name in PLAIN]
    if not plain_names or "oracle" not in accuracies:
        return
    best_plain = max(plain_names, key=accuracies.__getitem__)
    plain = accuracies[best_plain]
    gap = accuracies["oracle"] - plain
    if gap <= 0:
        print(f"There is no gap to recover: {best_plain} does as well as the oracle.")
        return
    shares = [f"{name} {(accuracy - plain) / gap:.0%}" for name, accuracy in accuracies.items()]
    print(f"Gap recovered, of {gap:.2f} points from {best_plain}:", ", ".join(shares))


def parse_options() -> argparse.Namespace:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--noise", choices=("uniform", "web", "none"), default="uniform")
    shared.add_argument("--look-alikes", help="for --noise web: a model, or an .npz of the training set's embeddings")
    shared.add_argument("--eval", nargs="*", default=[], help="further benchmarks, such as aligned CFP")
    shared.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, help="the rows to run")
    shared.add_argument("--set", nargs="*", default=[], help="settings, such as model.backbone=tiny")
    shared.add_argument("--first-seed", type=int, default=10, help="tune on 0 to 2 only")
    shared.add_argument("--seeds", type=int, default=3)
    shared.add_argument("--jobs", type=int, default=cores())
    shared.add_argument("--out", type=Path, help="default: runs/noisy_SET_NOISE")

    parser = argparse.ArgumentParser(description=__doc__)
    face_sets = parser.add_subparsers(dest="face_set", required=True)
    lfw = face_sets.add_parser("lfw", parents=[shared], help="noisy-LFW")
    lfw.add_argument("data", help="aligned LFW")
    lfw.add_argument("exclude", help="the names of the people who are also in CFP")
    celebs = face_sets.add_parser("celebs", parents=[shared], help="noisy-celebs")
    celebs.add_argument("data", help="the people to train on")
    celebs.add_argument("strangers", help="other people, for open-set noise")
    celebs.add_argument("pairs", help="pairs of further people, to verify on")

    options = parser.parse_args()
    if options.noise == "web" and not options.look_alikes:
        parser.error("--noise web needs --look-alikes")
    return options


def main() -> None:
    options = parse_options()
    if options.face_set == "lfw":  # The LFW recipes make their pairs, which are the first benchmark.
        set_setting = f"data.exclude={options.exclude}"
        benchmarks = options.eval
    else:
        set_setting = f"data.outside={options.strangers}"
        benchmarks = [options.pairs, *options.eval]
    noise_settings = {"uniform": [], "web": [f"data.look_alikes={options.look_alikes}"], "none": ["data.noise_rate=0"]}
    out = options.out or Path(f"runs/noisy_{options.face_set}_{options.noise}")

    rows = compare(
        *((name, recipe_for(options.face_set, name)) for name in options.only),
        data=options.data,
        eval=benchmarks,
        settings=[set_setting, *noise_settings[options.noise], *FAST_RUNTIME, *options.set],
        seeds=options.seeds,
        first_seed=options.first_seed,
        jobs=options.jobs,
        out=out,
    )
    print((out / "results.md").read_text(encoding="utf-8"))
    own_benchmark = rows[0]["benchmark"]
    print_gap_recovered({row["recipe"]: row["last"] for row in rows if row["benchmark"] == own_benchmark})


if __name__ == "__main__":
    main()
