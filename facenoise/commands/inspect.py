"""`facenoise inspect` reports a data set's counts and faults."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.data.formats.opening import ALIGN_FIRST, missing_files, open_dataset
from facenoise.data.formats.plausibility import misreading
from facenoise.data.images import Images, WrongSize, decoding_error
from facenoise.data.placement import is_assumed_aligned, sample_placement
from facenoise.files import StrPath
from facenoise.progress import track

# The number of images to decode by default. This takes seconds, and is enough to find any common fault.
SAMPLED = 5_000


def inspect(data: StrPath, *, every_image: bool = False) -> dict[str, Any]:
    """Count a data set's images and classes, and look for faults.

    Args:
        data: A data set in any form: class folders, RecordIO, a list, or WebDataset or Parquet shards.
        every_image: Whether to decode all the images, and not only 5,000 evenly spaced images.

    Returns:
        The numbers of `images`, `classes`, `single_image_classes` and `decoded` images; `class_sizes`, with its
        `min`, `median` and `max`; and `faults`, a list of sentences.

    Raises:
        UserError: If `data` cannot be opened. A missing or bad image is a fault, not an error.
    """
    dataset = open_dataset(Path(data))
    images = dataset.images
    sizes = dataset.class_sizes()
    decoded = np.arange(len(images)) if every_image else images.spread(SAMPLED)
    faults = list(dataset.faults)
    if Path(data).is_dir() and (problem := misreading(dataset)):
        faults.insert(0, problem)
    missing = missing_files(images)
    if missing:
        faults.append(missing)
    faults += _bad_images(images, decoded)
    if not is_assumed_aligned() and (placement := sample_placement(images)).is_doubtful:
        faults.append(f"{placement.describe(images)} {ALIGN_FIRST}")
    return {
        "images": len(dataset),
        "classes": len(sizes),
        "class_sizes": {"min": int(sizes.min()), "median": float(np.median(sizes)), "max": int(sizes.max())},
        "single_image_classes": int((sizes == 1).sum()),
        "decoded": len(decoded),
        "faults": faults,
    }


def _bad_images(images: Images, positions: np.ndarray) -> list[str]:
    """Return a sentence for each kind of bad image at `positions`, with the count and one example."""
    counts: defaultdict[type, int] = defaultdict(int)
    examples: dict[type, str] = {}
    for position, encoded in track(images.stream(positions), len(positions), "Decoding"):
        if error := decoding_error(encoded):
            counts[type(error)] += 1
            cure = f" {ALIGN_FIRST}" if isinstance(error, WrongSize) else ""
            examples.setdefault(type(error), f"{images.source_name(position)} {error}.{cure}")
    return [f"{counts[kind]:,} of {len(positions):,} decoded images are like this: {examples[kind]}" for kind in counts]
