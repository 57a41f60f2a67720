from collections.abc import Iterator
from pathlib import Path
from typing import Any

from facenoise.data.images import BadImage, decode
from facenoise.data.records import samples_of, write_records
from facenoise.data.sources import open_crops
from facenoise.errors import require
from facenoise.evaluation.bins import write_bin
from facenoise.evaluation.sources import open_for_bin
from facenoise.files import StrPath, require_new, staged
from facenoise.progress import log, track


def pack(source: StrPath, destination: StrPath) -> dict[str, Any]:
    """Write a data set as a RecordIO folder or, if `destination` ends in .bin, a benchmark as a .bin file."""
    source, destination = Path(source), Path(destination)
    require(destination.suffix != ".rec", f"Give a folder, not {destination}: pack writes train.rec inside it.")
    require_new(destination)
    return _pack_pairs(source, destination) if destination.suffix == ".bin" else _pack_images(source, destination)


def _pack_images(source: Path, destination: Path) -> dict[str, Any]:
    data = open_crops(source)

    def usable(skipped: Path) -> Iterator[tuple[bytes, str, str]]:
        for encoded, class_name, name in track(samples_of(data), len(data), "Packing"):
            try:
                decode(encoded)
            except BadImage as error:
                with skipped.open("a", encoding="utf-8") as file:
                    file.write(f"{name} {error}\n")
            else:
                yield encoded, class_name, name

    with staged(destination) as scratch:
        images, classes = write_records(scratch, usable(scratch / "skipped.txt"))
    if skipped := len(data) - images:
        log.warning("Left out %d bad images. %s lists them.", skipped, destination / "skipped.txt")
    return {"images": images, "classes": classes, "skipped": skipped}


def _pack_pairs(source: Path, destination: Path) -> dict[str, Any]:
    benchmark = open_for_bin(source, destination)
    benchmark.check_images()
    write_bin(benchmark, destination)
    return {"pairs": len(benchmark.same)}
