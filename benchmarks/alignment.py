"""Photos a second and peak memory of `facenoise align`, for a folder of photos repeated more and more times."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from facenoise.data.formats.folders import walk_files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--weights")
    parser.add_argument("--copies", type=int, nargs="+", default=[5, 50])
    options = parser.parse_args()
    each = sum(1 for _ in walk_files(options.photos))
    for copies in options.copies:
        with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as crops:
            for copy in range(copies):
                Path(source, str(copy)).symlink_to(options.photos.resolve())
            command = [sys.executable, "-m", "facenoise", "align", source, crops]
            start = time.perf_counter()
            child = subprocess.Popen(command + ["--weights", options.weights] * bool(options.weights))
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start
        if status:
            sys.exit("align failed")
        count = copies * each
        print(f"{count:,} photos: {count / seconds:.0f} a second with start-up, {usage.ru_maxrss * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
