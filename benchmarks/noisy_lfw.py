"""The noisy-LFW table of docs/results.md. Run it again to carry on."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from facenoise.devices import cores

NOISY = ("arcface", "oracle", "extended_t", "extended_t2", "extended_t3")
RUNS = [(name, 0.4) for name in NOISY] + [(name, 0.0) for name in ("arcface", "extended_t", "extended_t3")]


def train(options: argparse.Namespace, name: str, rate: float, seed: int) -> dict[str, Any]:
    out = options.out / f"{name}-{rate}-{seed}"
    if not (out / "model.onnx").exists():
        command = [sys.executable, "-m", "facenoise", "train", f"noisy_lfw_{name}", "--data", options.lfw]
        command += ["--eval", options.cfp, "--out", out, "--set", f"data.exclude={options.exclude}"]
        command += [f"data.noise_rate={rate}", f"seed={seed}", "runtime.eval_every=100"]
        # One thread each: runs side by side use the cores better than threads do.
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return json.loads((out / "metrics.json").read_text())


def print_table(results: dict[tuple[str, float], list[dict[str, Any]]]) -> None:
    accuracies = {key: [run["verification"][0]["balanced_accuracy"] for run in runs] for key, runs in results.items()}
    floor, ceiling = mean(accuracies["arcface", 0.4]), mean(accuracies["oracle", 0.4])
    print("| Recipe | Noise | Accuracy | TAR at 1e-2 | CFP-FP | CFP-FF | Gap recovered | Estimated noise, by seed |")
    print("|---" * 8 + "|")
    for (name, rate), runs in results.items():
        own = accuracies[name, rate]
        lfw, profile, frontal = zip(*(run["verification"] for run in runs), strict=True)
        cells = [
            f"{mean(own):.2f} ± {stdev(own):.2f}" if len(own) > 1 else f"{own[0]:.2f}",
            f"{mean(row['tar_at_far']['0.01'] for row in lfw):.1f}",
            *(f"{mean(row['accuracy'] for row in rows):.1f}" for rows in (profile, frontal)),
            f"{(mean(own) - floor) / (ceiling - floor):.0%}" if rate else "",
            ", ".join(f"{run['estimated_noise']['noise_rate']:.3f}" for run in runs if run["estimated_noise"]),
        ]
        print(f"| {name} | {rate:g} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", help="aligned LFW")
    parser.add_argument("cfp", help="aligned CFP")
    parser.add_argument("exclude", help="the names of the people who are in both")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12], help="tune on 0 1 2 only")
    parser.add_argument("--out", type=Path, default=Path("runs/noisy_lfw"))
    options = parser.parse_args()
    with ThreadPoolExecutor(cores()) as pool:
        jobs = {run: [pool.submit(train, options, *run, seed) for seed in options.seeds] for run in RUNS}
        print_table({run: [job.result() for job in by_seed] for run, by_seed in jobs.items()})


if __name__ == "__main__":
    main()
