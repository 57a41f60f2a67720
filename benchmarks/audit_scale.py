"""Measures the time and memory of a whole `audit`, on synthetic embeddings with 40% wrong labels or none."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from audit_clustering import bcubed

from facenoise import read_audit
from facenoise.data.dataset import NO_LABEL, distinct
from facenoise.data.formats.records import open_records, write_records
from facenoise.data.formats.row_files import write_npz_array
from facenoise.data.synthetic import synthetic_faces

EMBEDDING_SIZE = 128
CLOSED_RATE = 0.2
OPEN_RATE = 0.2
CHUNK = 1 << 16
VERDICT_COLUMN = 3  # The index of the verdict in a row of samples.csv.


def simulate_embeddings(
    labels: np.ndarray, classes: int, is_closed: np.ndarray, is_open: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the (N, d) embeddings in parts. Each is its person's centre plus noise of the same magnitude."""
    rng = np.random.default_rng(1)
    centres = rng.standard_normal((classes, EMBEDDING_SIZE), np.float32)
    people = np.where(is_closed, (labels + rng.integers(1, classes, len(labels))) % classes, labels)
    for start in range(0, len(labels), CHUNK):
        part = slice(start, start + CHUNK)
        strangers, noise = rng.standard_normal((2, len(people[part]), EMBEDDING_SIZE), np.float32)
        yield np.where(is_open[part, None], strangers, centres[people[part]]) + noise


def write_set(folder: Path, images: int, classes: int, *, unlabelled: bool) -> np.ndarray:
    """Write records/ and embeddings.npz in `folder`, and return (N,) whether each label is wrong.

    The records repeat a few drawn faces, so that the report has something to decode.
    """
    labels = np.arange(images) * classes // images
    faces = synthetic_faces(16, 4, seed=0).images
    pictures = faces.read(np.arange(len(faces)))
    samples = (
        (pictures[i % len(pictures)], NO_LABEL if unlabelled else f"{label:07d}", "") for i, label in enumerate(labels)
    )
    write_records(folder / "records", samples)

    draw = np.random.default_rng(0).random(images)
    is_closed = (draw < CLOSED_RATE) & (not unlabelled)
    is_open = draw > 1 - OPEN_RATE
    names = open_records(folder / "records/train.rec").images.names(np.arange(images))
    with zipfile.ZipFile(folder / "embeddings.npz", "w") as archive:
        write_npz_array(archive, "paths", np.dtype("<U20"), (images,), np.array_split(names, images // CHUNK + 1))
        embeddings = simulate_embeddings(labels, classes, is_closed, is_open)
        write_npz_array(archive, "embeddings", np.dtype("<f4"), (images, EMBEDDING_SIZE), embeddings)
    return is_closed | is_open


def read_flagged(audit: Path) -> np.ndarray:
    """Return (N,) whether the audit in this folder calls each label wrong."""
    verdicts = np.loadtxt(audit / "samples.csv", "U6", delimiter=",", skiprows=1, usecols=VERDICT_COLUMN, comments=None)
    return verdicts != "clean"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--classes", type=int, default=10_000)
    parser.add_argument("--unlabelled", action="store_true", help="hide the labels, and measure the clustering")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the data and audit/")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        is_wrong = write_set(folder, options.images, options.classes, unlabelled=options.unlabelled)
        out = folder / "audit"
        command = ["audit", folder / "records", "--model", folder / "embeddings.npz", "--out", out]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "facenoise", *command], check=True)
        seconds = time.perf_counter() - start
        if options.unlabelled:  # Every open-set image shows a person of its own.
            ids = np.arange(options.images)
            people = np.where(is_wrong, options.classes + ids, ids * options.classes // options.images)
            score = bcubed(people, distinct(read_audit(out).samples["suggested_label"])[1])
        else:
            is_flagged = read_flagged(out)
            score = f"F1 {2 * np.sum(is_flagged & is_wrong) / (is_flagged.sum() + is_wrong.sum()):.4f}"
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"{seconds:.0f} s, {cpu_seconds:.0f} CPU seconds, {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {score}")


if __name__ == "__main__":
    main()
