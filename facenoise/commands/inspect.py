from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.data.formats.sources import missing_files, open_dataset
from facenoise.data.images import BadImage, Images, decode
from facenoise.files import StrPath
from facenoise.progress import track

SAMPLED = 5_000


def inspect(data: StrPath, *, every_image: bool = False) -> dict[str, Any]:
    """Counts, class sizes and faults. A spread of the images is decoded, or with `every_image` all of them."""
    dataset = open_dataset(Path(data))
    images, sizes = dataset.images, dataset.class_sizes()
    decoded = np.arange(len(images)) if every_image else images.spread(SAMPLED)
    faults = [*dataset.faults, *filter(None, [missing_files(images)]), *_bad_images(images, decoded)]
    return {
        "images": len(dataset),
        "classes": len(sizes),
        "class_sizes": {"min": int(sizes.min()), "median": float(np.median(sizes)), "max": int(sizes.max())},
        "single_image_classes": int((sizes == 1).sum()),
        "decoded": len(decoded),
        "faults": faults,
    }


def _bad_images(images: Images, positions: np.ndarray) -> list[str]:
    counts: defaultdict[type, int] = defaultdict(int)
    examples: dict[type, str] = {}
    for position, encoded in track(images.stream(positions), len(positions), "Decoding"):
        try:
            decode(encoded)
        except BadImage as error:
            counts[type(error)] += 1
            examples.setdefault(type(error), f"{images.name(position)} {error}")
    return [
        f"{counts[kind]:,} of {len(positions):,} decoded images are like this: {examples[kind]}." for kind in counts
    ]
