"""Measures the time and memory of `verify` on precomputed synthetic embeddings of IJB-C's size and layout."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

IMAGES = 469_375
GALLERY = 3531  # The gallery has one template for each person. The other templates are probes.
TEMPLATES = 23_124
PAIRS = 15_658_489
EMBEDDING_SIZE = 512


def write_set(folder: Path) -> None:
    """Write the lists in IJBC/meta, and embeddings.npz."""
    rng = np.random.default_rng(0)
    (folder / "IJBC/meta").mkdir(parents=True)
    names = [f"{i + 1}.jpg" for i in range(IMAGES)]
    templates = np.arange(IMAGES) % TEMPLATES
    lists = {
        "name_5pts_score": (f"{name} 38 52 74 52 56 72 42 92 71 92 0.9\n" for name in names),
        "face_tid_mid": (f"{name} {3 * templates[i]} {i % 100_000}\n" for i, name in enumerate(names)),
    }
    first = rng.integers(GALLERY, size=PAIRS)
    second = rng.integers(GALLERY, TEMPLATES, size=PAIRS)
    columns = (3 * first, 3 * second, (first == second % GALLERY).astype(int))
    lists["template_pair_label"] = (
        f"{a} {b} {same}\n" for a, b, same in zip(*(column.data for column in columns), strict=True)
    )
    for name, lines in lists.items():
        with (folder / f"IJBC/meta/ijbc_{name}.txt").open("w") as file:
            file.writelines(lines)

    embeddings = 6 * rng.standard_normal((IMAGES, EMBEDDING_SIZE), np.float32)
    embeddings += rng.standard_normal((GALLERY, EMBEDDING_SIZE), np.float32)[templates % GALLERY]
    np.savez(folder / "embeddings.npz", paths=names, embeddings=embeddings)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_set(folder)
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "facenoise", "verify", folder / "embeddings.npz", folder / "IJBC"], check=True
        )
        seconds = time.perf_counter() - start
    print(f"{seconds:.0f} s, {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
