"""Runs `overlap` on LFW and CFP, and compares its matches with the people whom they share by name."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import facenoise

MIN_PHOTOS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="aligned LFW's class folders")
    parser.add_argument("cfp", type=Path, help="aligned CFP")
    parser.add_argument("shared", type=Path, help="LFW's names of the people who are also in CFP")
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, help="keep the overlap here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        found = facenoise.overlap(
            options.lfw, options.cfp, model=options.model, out=options.out or Path(scratch, "out")
        )

    known = set(options.shared.read_text(encoding="utf-8").split())
    matched = {row["a"] for row in found["people"]}
    near = {row["a"] for row in found["near_misses"]}
    photos = {folder.name: len(list(folder.iterdir())) for folder in options.lfw.iterdir()}
    for title, is_deep in ((f"{MIN_PHOTOS} or more photos", True), ("Fewer", False)):
        people = {name for name, count in photos.items() if (count >= MIN_PHOTOS) == is_deep}
        recall = np.mean([name in matched for name in known & people])
        precision = np.mean([name in known for name in matched & people])
        print(f"{title}: {recall:.1%} of {len(known & people)} found, at a precision of {precision:.1%}")
        print("  Matched, but not by name:", *sorted(matched & people - known))
        print("  Near misses:", *sorted(known & people & near - matched))
        print("  Missed:", *sorted(known & people - matched - near))


if __name__ == "__main__":
    main()
