from dataclasses import replace
from pathlib import Path

import numpy as np

from facenoise.alignment.aligner import Aligner, Photo
from facenoise.alignment.locator import open_locator
from facenoise.alignment.search import MIN_SCORE
from facenoise.data.images import MemoryImages
from facenoise.errors import UserError, require
from facenoise.evaluation.bins import write_bin
from facenoise.evaluation.sources import open_for_bin
from facenoise.files import StrPath, require_new
from facenoise.progress import log, track

_LAST_RESORT = 0.02


def import_pairs(
    source: StrPath, destination: StrPath, *, weights: StrPath | None = None, detector: StrPath | None = None
) -> dict[str, int]:
    """Align a raw benchmark, such as CFP, AgeDB, CALFW or CPLFW, into a new .bin file."""
    destination = Path(destination)
    require(destination.suffix == ".bin", f"{destination} must end in .bin.")
    require_new(destination)
    benchmark = open_for_bin(Path(source), destination)
    images, finder = benchmark.images, open_locator(weights, detector).detector
    stream = track(images.stream(np.arange(len(images))), len(images), "Aligning")
    photos = [p for chunk in Aligner(finder).chunks(Photo(images.name(i), data) for i, data in stream) for p in chunk]

    # Dropping a pair would make another benchmark, so a missed face gets the detector's best guess.
    missed = [photo for photo in photos if not photo.crop]
    for photo in missed:
        photo.problem = None
    for chunk in Aligner(finder, min_score=_LAST_RESORT).chunks(missed):
        for photo in chunk:
            if not photo.crop:
                raise UserError(f"{photo.name} {photo.problem}, and a benchmark needs every image. Replace it.")
            log.warning("%s: no face scored %g, so its crop is a guess.", photo.name, MIN_SCORE)
    write_bin(replace(benchmark, source=MemoryImages([photo.crop or b"" for photo in photos])), destination)
    return {"pairs": len(benchmark.same), "images": len(photos), "guessed": len(missed)}
