import hashlib
from collections.abc import Iterator
from pathlib import Path

from facenoise.alignment.aligner import Aligner, Photo
from facenoise.alignment.importer import import_records
from facenoise.alignment.locator import open_locator
from facenoise.alignment.msceleb import check_tsv, read_tsv
from facenoise.errors import require
from facenoise.files import StrPath
from facenoise.progress import track


def import_msceleb(
    source: StrPath, destination: StrPath, *, weights: StrPath | None = None, detector: StrPath | None = None
) -> dict[str, int]:
    """Align the photos of an MS-Celeb-1M TSV file straight into RecordIO. Run it again to resume."""
    source = Path(source)
    require(source.is_file(), f"{source} is not a file. Give one of MS-Celeb-1M's .tsv files.")
    check_tsv(source)
    locator, size = open_locator(weights, detector), source.stat().st_size
    with source.open("rb") as file:
        job = {"source": hashlib.sha256(file.read(1 << 20)).hexdigest(), "bytes": size, "faces": locator.name}

    def stream(position: int) -> Iterator[Photo]:
        return track(read_tsv(source, position), size - position, "Importing", lambda photo: photo.position - position)

    return import_records(stream, Aligner(locator.detector), job, Path(destination))
