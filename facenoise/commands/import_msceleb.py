"""`facenoise import-msceleb` turns an MS-Celeb-1M TSV file into aligned RecordIO."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from facenoise.alignment.aligner import Photo
from facenoise.alignment.importer import import_records
from facenoise.alignment.locator import open_locator
from facenoise.alignment.msceleb import check_tsv, read_tsv
from facenoise.errors import require
from facenoise.files import StrPath
from facenoise.progress import track

# A file is identified by its size and this much of its start. Hashing the whole file would delay each resume.
_IDENTIFYING_BYTES = 1 << 20


def import_msceleb(
    source: StrPath, destination: StrPath, *, weights: StrPath | None = None, detector: StrPath | None = None
) -> dict[str, int]:
    """Align the photos of an MS-Celeb-1M TSV file straight into RecordIO. Call it again to resume.

    Args:
        source: A .tsv file of 6 or 7 columns, with the identity first and a base64 image last.
        destination: A new folder, which appears when the import is complete. Its rejects.csv lists each line that
            gave no crop.
        weights: A file of RetinaFace's weights, to use in place of the download.
        detector: The folder or name of an InsightFace pack, such as "buffalo_l", to use in place of RetinaFace.

    Returns:
        The numbers of `images`, `classes` and `rejected` lines.

    Raises:
        UserError: If `source` is not such a TSV file, `destination` holds something else, the detector cannot be
            loaded, or no line gives a crop.
    """
    source = Path(source)
    require(source.is_file(), f"{source} is not a file. Give one of MS-Celeb-1M's .tsv files.")
    check_tsv(source)
    locator = open_locator(weights, detector)
    size = source.stat().st_size
    with source.open("rb") as file:
        digest = hashlib.sha256(file.read(_IDENTIFYING_BYTES)).hexdigest()

    def photos_after(position: int) -> Iterator[Photo]:
        photos = read_tsv(source, position)
        return track(photos, size - position, "Importing", lambda photo: photo.position - position)

    return import_records(photos_after, locator, {"source": digest, "bytes": size}, Path(destination))
