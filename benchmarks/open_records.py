"""Time and memory to open a large, read-only RecordIO set: the first scan, then from the cache.

The records are synthetic, with 8 bytes in place of each image. Opening reads no image, but a real file's first
scan also waits for the disk to find each record.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from facenoise.data.formats.recordio import HEADER, MAGIC

# VmHWM is this process's own peak; getrusage's would include its parent's.
OPEN = """
import sys
from pathlib import Path
from facenoise.data.formats.sources import open_dataset
data = open_dataset(Path(sys.argv[1]))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(f"{len(data):,} records, {len(data.classes):,} classes, {int(peak.split()[1]) * 1024 / 1e6:.0f} MB", end="")
"""


def write_records(folder: Path, count: int, classes: int) -> None:
    words = np.zeros((count, 10), "<u4")
    words[:, 0], words[:, 1] = MAGIC, HEADER.size + 8
    words[:, 3] = (np.arange(count) * classes // count).astype("<f4").view("<u4")
    words.tofile(folder / "train.rec")
    with (folder / "train.idx").open("w") as idx:
        idx.writelines(f"{key}\t{40 * key}\n" for key in range(count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000_000)
    parser.add_argument("--classes", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
        write_records(Path(data), options.records, options.classes)
        Path(data).chmod(0o555)
        for title in ("first scan", "cached"):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", OPEN, data], check=True, env=os.environ | {"FACENOISE_CACHE": cache})
            print(f", {time.perf_counter() - start:.2f} s with Python's start: {title}", flush=True)


if __name__ == "__main__":
    main()
