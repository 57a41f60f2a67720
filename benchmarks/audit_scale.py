"""Time and memory of `audit`, tables and report included, on synthetic embeddings with 40% wrong labels."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from facenoise.data.formats.records import open_records, write_records
from facenoise.data.synthetic import synthetic_faces


def write_set(folder: Path, images: int, classes: int) -> np.ndarray:
    """The records repeat a few drawn faces. Returns whether each label is wrong."""
    rng, given = np.random.default_rng(0), np.arange(images) * classes // images
    pictures = synthetic_faces(16, 4, seed=0).images.read(np.arange(64))
    write_records(folder / "records", ((pictures[i % 64], f"{label:07d}", "") for i, label in enumerate(given)))
    draw, centres = rng.random(images), rng.standard_normal((classes, 128), np.float32)
    rows = centres[np.where(draw < 0.2, (given + rng.integers(1, classes, images)) % classes, given)]
    rows[draw > 0.8] = rng.standard_normal((np.count_nonzero(draw > 0.8), 128), np.float32)
    rows += rng.standard_normal(rows.shape, np.float32)
    names = open_records(folder / "records/train.rec").images.names(np.arange(images))
    np.savez(folder / "embeddings.npz", paths=np.array(names.tolist()), embeddings=rows)
    return (draw < 0.2) | (draw > 0.8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--classes", type=int, default=10_000)
    parser.add_argument("--out", type=Path, help="keep the audit here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        wrong, out = write_set(folder, options.images, options.classes), options.out or folder / "audit"
        command = ["audit", folder / "records", "--model", folder / "embeddings.npz", "--out", out]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "facenoise", *command], check=True)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        flagged = np.loadtxt(out / "samples.csv", "U6", delimiter=",", skiprows=1, usecols=3, comments=None) != "clean"
    f1 = 2 * np.sum(flagged & wrong) / (flagged.sum() + wrong.sum())
    print(f"{seconds:.0f} s, {peak * 1024 / 1e9:.2f} GB, F1 {f1:.4f}")


if __name__ == "__main__":
    main()
