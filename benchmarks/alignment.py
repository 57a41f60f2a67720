"""Measures the speed and peak memory of `facenoise align`, on more and more copies of a folder of photos."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from facenoise.data.formats.folders import walk_files


def measure(photos: Path, copies: int, weights: str | None) -> tuple[float, float]:
    """Return the seconds and the peak megabytes that `align` takes for `copies` links to the folder `photos`."""
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as crops:
        for copy in range(copies):
            Path(source, str(copy)).symlink_to(photos.resolve())
        command = [sys.executable, "-m", "facenoise", "align", source, crops]
        if weights:
            command += ["--weights", weights]
        start = time.perf_counter()
        child = subprocess.Popen(command)
        # This gives the peak of this child alone, and not of all children so far.
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit("align failed")
    return seconds, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of unaligned photos")
    parser.add_argument("--weights", help="RetinaFace's weights, in place of the download")
    parser.add_argument("--copies", type=int, nargs="+", default=[5, 50], help="the repeats in each measurement")
    options = parser.parse_args()
    photos_in_folder = sum(1 for _ in walk_files(options.photos))
    for copies in options.copies:
        seconds, megabytes = measure(options.photos, copies, options.weights)
        count = copies * photos_in_folder
        print(f"{count:,} photos: {count / seconds:.0f} a second with start-up, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
