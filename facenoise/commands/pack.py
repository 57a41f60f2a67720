"""`facenoise pack`: a data set to RecordIO, cleaned if an audit is given; or a benchmark to a .bin file."""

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

_SKIPPED = "skipped.txt"


def pack(
    source: StrPath,
    destination: StrPath,
    *,
    audit: StrPath | None = None,
    drop_duplicates: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """Write a data set as a RecordIO folder or, if `destination` ends in .bin, a benchmark as a .bin file.

    Images keep their bytes. A data set's bad images are left out, and listed in skipped.txt.

    Args:
        source: Aligned 112×112 crops, as RecordIO, class folders or a list; or a benchmark's pair list or folder.
        destination: A new folder or .bin file, which appears only when it is complete.
        audit: The folder that `audit` wrote for this data set, edited or not. Images are dropped, relabelled and
            merged as its tables say, and changes.csv lists each change.
        drop_duplicates: Also drop the near-duplicates that the audit lists.
        force: Apply the audit even if it says that it is unreliable.

    Returns:
        For a data set, the numbers of `images`, `classes` and `skipped` images, and with an audit also of images
        `dropped`, `relabelled` and `merged`. For a benchmark, the number of `pairs`.

    Raises:
        UserError: If `destination` exists, `source` cannot be opened or is not aligned, the options do not go
            together, or the audit is unreliable, is of other data, or has a bad edit.
    """
    source = Path(source)
    destination = Path(destination)
    require(destination.suffix != ".rec", f"Give a folder, not {destination}: pack writes train.rec inside it.")
    require_new(destination)
    require(audit or not drop_duplicates, "--drop-duplicates needs --audit.")
    require(audit or not force, "--force needs --audit: it applies one that is unreliable.")
    if destination.suffix == ".bin":
        require(not audit, "--audit cleans a data set, not a benchmark. Give a folder as the destination.")
        return _pack_pairs(source, destination)

    data = open_crops(source)
    with staged(destination) as scratch:
        if audit:
            counts = _pack_cleaned(data, scratch, Path(audit), drop_duplicates=drop_duplicates, force=force)
        else:
            counts = _pack_images(data, scratch)
    if counts["skipped"]:
        log.warning("Left out %d bad images. %s lists them.", counts["skipped"], destination / _SKIPPED)
    return counts


def _pack_cleaned(data: Dataset, folder: Path, audit: Path, *, drop_duplicates: bool, force: bool) -> dict[str, int]:
    from facenoise.auditing.cleaning import CHANGES, Cleaning  # Brings in torch.

    cleaning = Cleaning(data, audit, drop_duplicates=drop_duplicates, force=force)
    cleaning.announce()
    counts = _pack_images(cleaning.cleaned(), folder)
    with (folder / CHANGES).open("w", encoding="utf-8", newline="") as file:
        file.writelines(cleaning.lines())
    return counts | cleaning.counts()


def _pack_images(data: Dataset, folder: Path) -> dict[str, int]:
    images, classes = write_records(folder, _usable_samples(data, folder / _SKIPPED))
    return {"images": images, "classes": classes, "skipped": len(data) - images}


def _usable_samples(data: Dataset, skipped: Path) -> Iterator[tuple[bytes, str, str]]:
    """The samples whose image decodes. The others are listed in the file `skipped`."""
    for encoded, class_name, name in track(samples_of(data), len(data), "Packing"):
        try:
            decode(encoded)
        except BadImage as error:
            with skipped.open("a", encoding="utf-8") as file:
                file.write(f"{name} {error}\n")
        else:
            yield encoded, class_name, name


def _pack_pairs(source: Path, destination: Path) -> dict[str, int]:
    pair_set = open_for_bin(source, destination)
    pair_set.check_images()
    write_bin(pair_set, destination)
    return {"pairs": len(pair_set.same)}
