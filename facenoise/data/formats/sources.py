"""Opens a data set, and checks that its images can be used."""

from dataclasses import replace
from pathlib import Path

from facenoise.data.dataset import Dataset
from facenoise.data.formats.kinds import open_by_kind
from facenoise.data.formats.plausibility import misreading, oddities
from facenoise.data.images import PHOTO_SUFFIXES, SUFFIXES, BadImage, FileImages, Images, WrongSize, decode
from facenoise.errors import UserError, require
from facenoise.progress import log

ALIGN_FIRST = "Align photos first with `facenoise align`, or a benchmark with `facenoise import-pairs`."
# A spot check, quick enough for every start. It catches a set that was never aligned, not the odd bad image.
_SPOT_CHECKED = 64
_MOST_BAD_SHARE = 0.25


def open_dataset(path: Path, suffixes: tuple[str, ...] = SUFFIXES) -> Dataset:
    """The data set at `path`, with no check of its images.

    Args:
        path: A RecordIO folder, a .rec or .idx file, a folder of class folders, a list file, or WebDataset or
            Parquet shards.
        suffixes: Those of the files in class folders that count as images.

    Raises:
        UserError: If it is none of those, or is damaged.
    """
    data = open_by_kind(path, suffixes)
    return replace(data, faults=data.faults + oddities(data))


def open_crops(path: Path) -> Dataset:
    """`open_dataset`, checked for training. Its faults are logged as warnings.

    Raises:
        UserError: Also if a listed file is missing, or the images are not aligned 112×112 crops.
    """
    data = open_dataset(path)
    _refuse_misreading(path, data)
    require_files(data.images)
    require_crops(data.images)
    _log_faults(data)
    return data


def open_photos(path: Path) -> Dataset:
    """As `open_crops`, but the images may also be raw photos, in any format that the aligner reads."""
    data = open_dataset(path, PHOTO_SUFFIXES)
    _refuse_misreading(path, data)
    require_files(data.images)
    if isinstance(data.images, FileImages) and not are_raw_photos(data.images):
        has_other_formats = not all(map(_may_be_crop, data.images.paths))
        data = open_dataset(path) if has_other_formats else data  # The same images as `open_crops` finds.
    _log_faults(data)
    return data


def _refuse_misreading(path: Path, data: Dataset) -> None:
    if path.is_dir() and (problem := misreading(data)):
        raise UserError(problem)


def _may_be_crop(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _log_faults(data: Dataset) -> None:
    for fault in data.faults:
        log.warning("%s", fault)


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


def are_raw_photos(images: FileImages) -> bool:
    """Whether too many of the files have another size or format than crops do, for the set to be an aligned one."""
    problems = _spot_check(images)
    raw = [isinstance(error, WrongSize) or not _may_be_crop(name) for name, error in problems]
    return _is_too_many(sum(raw), images)


def require_crops(images: Images) -> None:
    """Raise `UserError` if too many of the images are not aligned crops."""
    problems = _spot_check(images)
    if _is_too_many(len(problems), images):
        name, error = problems[0]
        cure = ALIGN_FIRST if isinstance(error, WrongSize) else "Run `facenoise inspect` on the data."
        sampled = min(_SPOT_CHECKED, len(images))
        raise UserError(f"{len(problems)} of {sampled} sampled images cannot be used: {name} {error}. {cure}")


def _spot_check(images: Images) -> list[tuple[str, BadImage]]:
    """The name and the fault of each sampled image that is no crop."""
    problems = []
    for position, data in images.stream(images.spread(_SPOT_CHECKED)):
        try:
            decode(data)
        except BadImage as error:
            problems.append((images.name(position), error))
    return problems


def _is_too_many(problems: int, images: Images) -> bool:
    return problems > _MOST_BAD_SHARE * min(_SPOT_CHECKED, len(images))
