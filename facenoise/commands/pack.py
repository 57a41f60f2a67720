from collections.abc import Iterator
from pathlib import Path
from typing import Any

from facenoise.data.dataset import Dataset
from facenoise.data.formats.records import samples_of, write_records
from facenoise.data.formats.sources import open_crops
from facenoise.data.images import BadImage, decode
from facenoise.errors import require
from facenoise.evaluation.bins import write_bin
from facenoise.evaluation.sources import open_for_bin
from facenoise.files import StrPath, require_new, staged
from facenoise.progress import log, track


def pack(
    source: StrPath, destination: StrPath, *, audit: StrPath | None = None, drop_duplicates: bool = False
) -> dict[str, Any]:
    """Write a data set as a RecordIO folder or, if `destination` ends in .bin, a benchmark as a .bin file.

    With the folder of an `audit`, drop, relabel and merge as its tables say.
    """
    source, destination = Path(source), Path(destination)
    require(destination.suffix != ".rec", f"Give a folder, not {destination}: pack writes train.rec inside it.")
    require_new(destination)
    require(audit or not drop_duplicates, "--drop-duplicates needs --audit.")
    if destination.suffix == ".bin":
        require(not audit, "--audit cleans a data set, not a benchmark. Give a folder as the destination.")
        return _pack_pairs(source, destination)
    data = open_crops(source)
    with staged(destination) as scratch:
        if not audit:
            return _pack_images(data, scratch, destination)
        from facenoise.auditing.cleaning import CHANGES, Cleaning  # Brings in torch.

        cleaning = Cleaning(data, Path(audit), drop_duplicates=drop_duplicates)
        counts = _pack_images(cleaning.cleaned(), scratch, destination)
        with (scratch / CHANGES).open("w", encoding="utf-8", newline="") as file:
            file.writelines(cleaning.lines())
        return counts | cleaning.counts()


def _pack_images(data: Dataset, scratch: Path, destination: Path) -> dict[str, Any]:

    def usable(skipped: Path) -> Iterator[tuple[bytes, str, str]]:
        for encoded, class_name, name in track(samples_of(data), len(data), "Packing"):
            try:
                decode(encoded)
            except BadImage as error:
                with skipped.open("a", encoding="utf-8") as file:
                    file.write(f"{name} {error}\n")
            else:
                yield encoded, class_name, name

    images, classes = write_records(scratch, usable(scratch / "skipped.txt"))
    if skipped := len(data) - images:
        log.warning("Left out %d bad images. %s lists them.", skipped, destination / "skipped.txt")
    return {"images": images, "classes": classes, "skipped": skipped}


def _pack_pairs(source: Path, destination: Path) -> dict[str, Any]:
    benchmark = open_for_bin(source, destination)
    benchmark.check_images()
    write_bin(benchmark, destination)
    return {"pairs": len(benchmark.same)}
