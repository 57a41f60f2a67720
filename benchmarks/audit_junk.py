"""Mixes real junk, such as dead-link placeholders, with real faces, and measures how well an audit separates them."""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

from facenoise import audit

PEOPLE = 60
PHOTOS_EACH = 20
FLOODED = 15  # When 500 junk images go into this many folders, they are the majority in each.


def measure(faces: list[tuple[Path, str]], junk: list[tuple[Path, str]], model: Path) -> str:
    """Audit the (image, label) pairs of both lists as one set, and return a line of results."""
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "list.csv")
        with listing.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("path", "label"), *faces, *junk])
        summary = audit(listing, model=model, out=Path(scratch, "audit"))
        with Path(scratch, "audit/samples.csv").open(encoding="utf-8", newline="") as file:
            verdicts = np.array([row["verdict"] for row in csv.DictReader(file)])
    is_kept = (verdicts[: len(faces)] == "clean").reshape(PEOPLE, PHOTOS_EACH)
    return (
        f"junk dropped {np.mean(verdicts[len(faces) :] == 'open'):.1%}, faces flagged {1 - is_kept.mean():.2%}, "
        f"owners lost {np.sum(is_kept.mean(1) < 0.5)}, merges {summary['same_as_another']}, reasons {summary['junk']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("celebs", type=Path, help="a folder with train.txt, a list of clean faces, and junk/")
    parser.add_argument("model", type=Path)
    options = parser.parse_args()
    folder = options.celebs.resolve()
    photos: dict[str, list[Path]] = {}
    for path, label in map(str.split, (folder / "train.txt").read_text(encoding="utf-8").splitlines()):
        photos.setdefault(label, []).append(folder / path)
    rng = np.random.default_rng(0)
    people = rng.permutation([label for label, paths in photos.items() if len(paths) >= PHOTOS_EACH])[:PEOPLE]
    faces = [(path, label) for label in people for path in photos[label][:PHOTOS_EACH]]
    junk = sorted((folder / "junk").iterdir())
    for title, folders in (("Scattered", people), ("As a majority", people[:FLOODED])):
        placed = list(zip(junk, rng.choice(folders, len(junk)), strict=True))
        print(f"{title}: {measure(faces, placed, options.model)}", flush=True)


if __name__ == "__main__":
    main()
