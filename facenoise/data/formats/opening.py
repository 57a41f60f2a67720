"""Opens a data set, and checks that its images can be used."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from facenoise.data.dataset import Dataset
from facenoise.data.formats.kinds import open_by_kind
from facenoise.data.formats.plausibility import misreading, oddities
from facenoise.data.images import PHOTO_SUFFIXES, SUFFIXES, BadImage, CannotOpen, FileImages, Images, WrongSize, decode
from facenoise.data.placement import SAMPLED, check_placement
from facenoise.errors import UserError
from facenoise.progress import log

# This advice suits every form of data set. `align` reads only folders, and would crop aligned images again.
ALIGN_FIRST = "`facenoise audit` aligns the raw photos in any data set, and `facenoise pack --audit` writes the crops."
# A spot check is quick enough for every start. These limits tolerate a few bad images or stray photos.
_MOST_BAD_SHARE = 0.25
_STRAY_PHOTOS = 3


def open_dataset(path: Path, suffixes: tuple[str, ...] = SUFFIXES) -> Dataset:
    """Open the data set at `path`, without checking its images.

    Args:
        path: A RecordIO folder, a .rec or .idx file, a folder of class folders, a list file, or WebDataset or
            Parquet shards.
        suffixes: The suffixes of the files that count as images in class folders.

    Raises:
        UserError: If `path` is none of these forms, or is damaged.
    """
    data = open_by_kind(path, suffixes)
    return replace(data, faults=data.faults + oddities(data))


def open_crops(path: Path) -> Dataset:
    """Open a data set of aligned crops, check it for training, and log its faults as warnings.

    Raises:
        UserError: If the set cannot be opened, a listed file is missing, or the images are not aligned 112×112 crops.
    """
    data = open_dataset(path)
    _refuse_misreading(path, data)
    require_files(data.images)
    require_crops(data.images)
    _log_faults(data)
    return data


def open_photos(path: Path, audited_counts: Container[int] = ()) -> Dataset:
    """Open a data set as `open_crops` does, but also accept raw photos in any format that the aligner reads.

    Args:
        path: The data set.
        audited_counts: The numbers of images that a stored audit or overlap found in the set. A training run's audit
            leaves out the formats that only the aligner reads, such as HEIC. Those formats are left out here too, if
            that gives a matching count.
    """
    data = open_dataset(path, PHOTO_SUFFIXES)
    if audited_counts and len(data) not in audited_counts and isinstance(data.images, FileImages):
        in_crop_formats = sum(name.lower().endswith(SUFFIXES) for name in data.images.paths)
        data = open_dataset(path) if in_crop_formats in audited_counts else data
    _refuse_misreading(path, data)
    require_files(data.images)
    _log_faults(data)
    return data


def _refuse_misreading(path: Path, data: Dataset) -> None:
    if path.is_dir() and (problem := misreading(data)):
        raise UserError(problem)


def _log_faults(data: Dataset) -> None:
    for fault in data.faults:
        log.warning("%s", fault)


def missing_files(images: Images) -> str | None:
    """Return a sentence about the listed files that do not exist, or None if all exist."""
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


def require_crops(images: Images) -> None:
    """Raise `UserError` if a sample shows that the images are not aligned 112×112 crops."""
    problems = _spot_check(images)
    raw = [(name, error) for name, error in problems if isinstance(error, WrongSize)]
    sampled = min(SAMPLED, len(images))
    if len(raw) > min(_STRAY_PHOTOS, _MOST_BAD_SHARE * sampled):
        name, error = raw[0]
        raise UserError(f"{len(raw)} of {sampled} sampled images are not aligned: {name} {error}. {ALIGN_FIRST}")
    _require_few(problems, sampled)
    check_placement(images, ALIGN_FIRST)


def require_readable(images: Images) -> None:
    """Raise `UserError` if too many sampled images cannot be decoded as 112×112 images."""
    _require_few(_spot_check(images), min(SAMPLED, len(images)))


def _spot_check(images: Images) -> list[tuple[str, BadImage]]:
    """The name and the fault of each sampled image that cannot be decoded as a 112×112 image."""
    problems = []
    for position, data in images.stream(images.spread(SAMPLED)):
        try:
            decode(data)
        except BadImage as error:
            problems.append((images.source_name(position), error.with_traceback(None)))
    return problems


def _require_few(problems: list[tuple[str, BadImage]], sampled: int) -> None:
    if len(problems) > _MOST_BAD_SHARE * sampled:
        name, error = problems[0]
        cure = "Make the files readable." if isinstance(error, CannotOpen) else "Run `facenoise inspect` on the data."
        raise UserError(f"{len(problems)} of {sampled} sampled images cannot be used: {name} {error}. {cure}")
