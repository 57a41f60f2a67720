"""Produces the fine-tuning table of docs/results.md. Run it again to resume.

Each row fine-tunes a model on a set with 40% injected noise, half of it open-set, and verifies it on other people.
"""

import argparse
from pathlib import Path

import numpy as np

from facenoise import compare, export, load_recipe, verify
from facenoise.evaluation.metrics import Verification
from facenoise.files import read_json

NOISE = ("data.noise_rate=0.4", "data.open_fraction=0.5")
# To save time, the images are decoded once, and verified only at the end.
FAST_RUNTIME = ("runtime.loader=memory", "runtime.eval_every=1000")
ROWS = {
    "triage": [],
    "teacher": ["model.teacher={teacher}"],
    "arcface": ["method=arcface"],
    "extended_t3": ["method=extended_t3"],
    "evidentialmix": ["method=evidentialmix"],
    "oracle": ["method=arcface", "data.clean_only=true"],
}
FAR = "0.001"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the model to start from")
    parser.add_argument("data", help="the people to train on")
    parser.add_argument("strangers", help="other people, for open-set noise")
    parser.add_argument("pairs", help="pairs of further people, to verify on")
    parser.add_argument("--teacher", help="the model for the row `teacher`")
    parser.add_argument("--forgetting", help="a benchmark from the starting model's domain, such as LFW")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), help="the rows to run")
    parser.add_argument("--set", nargs="*", default=[], help="settings, such as data.noise_rate=0")
    parser.add_argument("--first-seed", type=int, default=10, help="tune on 0 to 2 only, and on other pairs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/fine_tuning"))
    options = parser.parse_args()
    if "teacher" in options.only and not options.teacher:
        parser.error("the row `teacher` needs --teacher")
    return options


def spread(values: list[float]) -> str:
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=len(values) > 1):.2f}"


def verify_export(run: Path, benchmark: str) -> Verification:
    """Verify a run through its ONNX file, which is faster on a CPU."""
    if not (run / "model.onnx").exists():
        export(run, run / "model.onnx")
    return verify(run / "model.onnx", benchmark)[0]


def main() -> None:
    options = parse_options()
    shared = [f"model.init={options.model}", f"data.outside={options.strangers}", *NOISE, *FAST_RUNTIME, *options.set]
    for name in options.only:
        recipe = load_recipe("finetune", [setting.format(teacher=options.teacher) for setting in ROWS[name]])
        folder = options.out / name
        seeds = {"seeds": options.seeds, "first_seed": options.first_seed}
        compare((name, recipe), data=options.data, eval=[options.pairs], settings=shared, out=folder, **seeds)

        runs = sorted(path.parent for path in folder.rglob("metrics.json"))
        results = [read_json(run / "metrics.json")["verification"][0] for run in runs]
        cells = {
            f"TAR at {FAR}": [result["tar_at_far"][FAR] for result in results],
            "balanced accuracy": [result["balanced_accuracy"] for result in results],
        }
        if options.forgetting:
            cells[options.forgetting] = [verify_export(run, options.forgetting).accuracy for run in runs]
        print(f"{name}:", ", ".join(f"{title} {spread(values)}" for title, values in cells.items()), flush=True)


if __name__ == "__main__":
    main()
