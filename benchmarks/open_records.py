"""Measures the time and memory to open a large, read-only RecordIO set, first by a scan and then from the cache.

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

from facenoise.data.formats.recordio import HEADER, MAGIC, PART

IMAGE_BYTES = 8
RECORD_BYTES = PART.size + HEADER.size + IMAGE_BYTES
# These are the positions of a record's fields, in words of 4 bytes.
MAGIC_WORD = 0
LENGTH_WORD = 1
LABEL_WORD = 3

# This script runs in a new process. VmHWM is that process's peak, whereas getrusage would include its parent's.
OPEN_SCRIPT = """
import sys
from pathlib import Path
from facenoise.data.formats.opening import open_dataset
data = open_dataset(Path(sys.argv[1]))
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(f"{len(data):,} records, {len(data.classes):,} classes, {int(peak.split()[1]) * 1024 / 1e6:.0f} MB", end="")
"""


def write_blank_records(folder: Path, count: int, classes: int) -> None:
    """Write a flat train.rec and its train.idx, with classes of equal size."""
    labels = np.arange(count) * classes // count
    words = np.zeros((count, RECORD_BYTES // 4), "<u4")
    words[:, MAGIC_WORD] = MAGIC
    words[:, LENGTH_WORD] = HEADER.size + IMAGE_BYTES
    words[:, LABEL_WORD] = labels.astype("<f4").view("<u4")
    words.tofile(folder / "train.rec")
    with (folder / "train.idx").open("w") as idx:
        idx.writelines(f"{key}\t{RECORD_BYTES * key}\n" for key in range(count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000_000)
    parser.add_argument("--classes", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
        write_blank_records(Path(data), options.records, options.classes)
        Path(data).chmod(0o555)
        environment = os.environ | {"FACENOISE_CACHE": cache}
        for title in ("first scan", "cached"):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", OPEN_SCRIPT, data], check=True, env=environment)
            print(f", {time.perf_counter() - start:.2f} s with Python's start: {title}", flush=True)


if __name__ == "__main__":
    main()
