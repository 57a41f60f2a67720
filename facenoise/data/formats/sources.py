"""Recognises what kind of data set a path holds, and checks that it can be trained on."""

from pathlib import Path

from facenoise.data.dataset import Dataset
from facenoise.data.formats.folders import open_class_folders
from facenoise.data.formats.lists import open_list
from facenoise.data.formats.records import open_records
from facenoise.data.images import BadImage, FileImages, Images, WrongSize, decode
from facenoise.errors import UserError, require
from facenoise.progress import log

ALIGN_FIRST = "Align photos first with `facenoise align`, or a benchmark with `facenoise import-pairs`."
_RECORD_SUFFIXES = (".rec", ".idx")
# A spot check, quick enough for every start. It catches a set that was never aligned, not the odd bad image.
_SPOT_CHECKED = 64
_MOST_BAD_SHARE = 0.25


def open_dataset(path: Path) -> Dataset:
    """The data set at `path`, with no check of its images.

    Args:
        path: A RecordIO folder, a .rec or .idx file, a folder of class folders, or a list file.

    Raises:
        UserError: If it is none of those, or is damaged.
    """
    require(path.exists(), f"{path} does not exist. Give a RecordIO folder, a folder of class folders, or a list.")
    if path.is_file():
        return open_records(path) if path.suffix in _RECORD_SUFFIXES else open_list(path)
    stems = sorted({file.stem for suffix in _RECORD_SUFFIXES for file in path.glob(f"[!.]*{suffix}")})
    if not stems:
        return open_class_folders(path)
    require("train" in stems or len(stems) == 1, f"{path} holds several .rec files. Give the path of one.")
    stem = "train" if "train" in stems else stems[0]
    return open_records(path / f"{stem}.rec")


def open_crops(path: Path) -> Dataset:
    """`open_dataset`, checked for training. Its faults are logged as warnings.

    Raises:
        UserError: Also if a listed file is missing, or the images are not aligned 112×112 crops.
    """
    data = open_dataset(path)
    require_files(data.images)
    _require_crops(data.images)
    for fault in data.faults:
        log.warning("%s", fault)
    return data


def missing_files(images: Images) -> str | None:
    """A sentence about the listed files that do not exist, if there are any."""
    if not isinstance(images, FileImages):
        return None
    missing = images.missing()
    if not len(missing):
        return None
    example = images.root / images.name(missing[0])
    return f"{len(missing):,} of {len(images):,} listed images are missing, such as {example}."


def require_files(images: Images) -> None:
    """Raise `UserError` if a listed file does not exist."""
    missing = missing_files(images)
    if missing:
        raise UserError(f"{missing} Put the list beside its images, or remove those lines.")


def _require_crops(images: Images) -> None:
    sample = images.spread(_SPOT_CHECKED)
    problems = []
    for position, data in images.stream(sample):
        try:
            decode(data)
        except BadImage as error:
            cure = ALIGN_FIRST if isinstance(error, WrongSize) else "Run `facenoise inspect` on the data."
            problems.append(f"{images.name(position)} {error}. {cure}")
    if len(problems) > _MOST_BAD_SHARE * len(sample):
        raise UserError(f"{len(problems)} of {len(sample)} sampled images cannot be used: {problems[0]}")
