"""`facenoise import-pairs` turns a benchmark of raw photos into an aligned .bin file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from facenoise.alignment.aligner import Aligner, Photo, is_temporary
from facenoise.alignment.detector import Detector
from facenoise.alignment.locator import open_locator
from facenoise.alignment.search import MIN_SCORE
from facenoise.data.images import MemoryImages
from facenoise.errors import UserError, require
from facenoise.evaluation.benchmark_files import open_for_bin
from facenoise.evaluation.bins import write_bin
from facenoise.files import StrPath, require_new
from facenoise.progress import log, track

_GUESS_SCORE = 0.02  # At this low threshold, the detector returns its best guess for nearly any photo.


def import_pairs(
    source: StrPath, destination: StrPath, *, weights: StrPath | None = None, detector: StrPath | None = None
) -> dict[str, int]:
    """Align a benchmark of raw photos, such as CFP, AgeDB, CALFW or CPLFW, into a new .bin file.

    No pair is dropped. Where no face is found, the detector's best guess is used, and a warning names the photo.

    Args:
        source: The benchmark's pair list, or its folder.
        destination: A new file whose name ends in .bin. If `source` holds several benchmarks, the name selects the
            benchmark, as in cfp_fp.bin.
        weights: A file of RetinaFace's weights, to use in place of the download.
        detector: The folder or name of an InsightFace pack, such as "buffalo_l", to use in place of RetinaFace.

    Returns:
        The numbers of `pairs`, of distinct `images`, and of crops that were `guessed`.

    Raises:
        UserError: If `destination` exists or has another suffix, the benchmark or the detector cannot be loaded,
            or a photo gives no crop at all.
    """
    destination = Path(destination)
    require(destination.suffix == ".bin", f"{destination} must end in .bin.")
    require_new(destination)
    pair_set = open_for_bin(Path(source), destination)
    images = pair_set.images
    locator = open_locator(weights, detector)

    stream = track(images.stream(np.arange(len(images))), len(images), "Aligning")
    photos = list(Aligner(locator.detector).each(Photo(images.name(position), encoded) for position, encoded in stream))
    missed = [photo for photo in photos if not photo.crop]
    _guess_crops(missed, locator.detector)
    crops = MemoryImages([photo.crop or b"" for photo in photos])
    write_bin(replace(pair_set, source=crops), destination)
    return {"pairs": len(pair_set.same), "images": len(photos), "guessed": len(missed)}


def _guess_crops(missed: list[Photo], detector: Detector | None) -> None:
    """Crop each missed photo at the detector's best guess, because dropping a pair would change the benchmark."""
    for photo in missed:
        photo.problem = None
    for photo in Aligner(detector, min_score=_GUESS_SCORE).each(missed):
        if not photo.crop:
            cure = "Make it readable." if is_temporary(photo.problem) else "Replace it."
            raise UserError(f"{photo.name} {photo.problem}, and a benchmark needs every image. {cure}")
        log.warning("%s: no face reached the score %g, so its crop is a guess.", photo.name, MIN_SCORE)
