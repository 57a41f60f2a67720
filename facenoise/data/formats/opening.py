"""Recognises the format of a data set, opens it, and checks that its images can be used."""

from collections.abc import Collection
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from facenoise.caching import note_data_set
from facenoise.data.dataset import NO_LABEL, Dataset, unlabelled_class
from facenoise.data.formats.folders import folders_of_images, open_class_folders, subfolders
from facenoise.data.formats.labels import COLUMN_MARK, split_column
from facenoise.data.formats.lists import open_list
from facenoise.data.formats.plausibility import misreading, oddities
from facenoise.data.formats.records import open_records
from facenoise.data.formats.shard_sets import find_shards, shard_sets, training_set
from facenoise.data.formats.shards import open_shards
from facenoise.data.images import (
    PHOTO_SUFFIXES,
    SUFFIXES,
    BadImage,
    CannotOpen,
    FileImages,
    Images,
    WrongSize,
    decoding_error,
)
from facenoise.data.placement import SAMPLED, check_placement
from facenoise.errors import UserError, require
from facenoise.files import INCOMPLETE
from facenoise.progress import log

_RECORD_SUFFIXES = (".rec", ".idx")
_OTHER_BINARIES = (".bin", ".npz", ".npy", ".arrow", ".tfrecord", ".h5", ".hdf5", ".mat", ".mdb", ".pkl", ".onnx")
# Folders with these names hold the pictures of a README, and not faces.
_ILLUSTRATIONS = ("assets", "docs", "figs", "figures", "media", "static")
_FORMS = "Give RecordIO, a folder of class folders, a list, or WebDataset or Parquet shards."
# This advice suits every form of data set. `align` reads only folders, and would crop aligned images again.
ALIGN_FIRST = "`facenoise audit` aligns the raw photos in any data set, and `facenoise pack --audit` writes the crops."
# A spot check is quick enough for every start. These limits tolerate a few bad images or stray photos.
_MOST_BAD_SHARE = 0.25
_STRAY_PHOTOS = 3


def open_dataset(path: Path, suffixes: tuple[str, ...] = SUFFIXES, *, loose: bool = False) -> Dataset:
    """Open the data set at `path`, without checking its images.

    Args:
        path: A RecordIO folder, a .rec or .idx file, a folder of class folders, a list file, or WebDataset or
            Parquet shards. For a list or shards, `::` and the name of the label column may follow.
        suffixes: The suffixes of the files that count as images in class folders.
        loose: Whether to include the images that lie beside class folders, or in a flat folder, as `NO_LABEL`.

    Raises:
        UserError: If `path` is none of these forms, is damaged, or could be read in two ways.
    """
    data = _open_by_format(path, suffixes, loose=loose)
    faults = data.faults + oddities(data)
    if not loose and (label := unlabelled_class(data.classes)) >= 0:
        faults += (f"Images in the class {NO_LABEL}, left out: {np.sum(data.labels == label)}.",)
        data = data.labelled_part()
        require(len(data), f"No image in {path} has a label. `facenoise audit` sorts such images into people.")
    return replace(data, faults=faults)


def _open_by_format(path: Path, suffixes: tuple[str, ...], *, loose: bool) -> Dataset:
    """Open a data set with the reader for its format. A folder that could be read in two ways is refused."""
    path, column = split_column(path)
    require(path.exists(), f"{path} does not exist. {_FORMS}")
    note_data_set(path)
    files = _chosen_files(path) if path.is_dir() else [path]
    if files and files[0].suffix not in _RECORD_SUFFIXES:
        if path.is_dir() or find_shards(path):
            return open_shards(path, files, column)
        require(path.suffix.lower() not in _OTHER_BINARIES, f"{path} is not a data set. {_FORMS}")
        return open_list(path, column)
    require(
        column is None, f"Only lists and shards have columns, and {path} is neither. Leave out {COLUMN_MARK}{column}."
    )
    return open_records(files[0]) if files else open_class_folders(path, suffixes, loose=loose)


def _chosen_files(folder: Path) -> list[Path]:
    """Return the .rec file or the shards of the data set in `folder`. Return [] if it holds class folders."""
    require(
        not (folder / INCOMPLETE).exists(),
        f"{folder} is incomplete: the command that wrote it was stopped. Empty it, and run that command again.",
    )
    folders = subfolders(folder)
    records = {file.name: [file] for file in sorted(folder.glob("[!.]*.rec"))}
    shards = shard_sets(folder)
    if not (records or shards):
        # Opening a truncated or incomplete set gives the user a better message than "no images were found" would.
        remains = [*folder.glob("[!.]*.idx"), *folder.glob("[!.]*.parquet"), *folder.glob("data/[!.]*.parquet")]
        return [] if not remains or _class_folders(folders) else sorted(remains)[:1]

    readings = {name: files for sets in (records, shards) for name, files in training_set(folder, sets).items()}
    examples = _class_folders(folders)
    if len(readings) == 1 and not examples:
        return next(iter(readings.values()))
    names = [*readings, f"class folders such as {' and '.join(examples)}"] if examples else list(readings)
    cure = "Put the set that you mean in a folder of its own. Links to its files are enough."
    if single := next((files[0] for files in readings.values() if len(files) == 1), None):
        cure += f" A set in one file can also be given by its path, such as {single}."
    if len(shards) > 1 and not (records or examples):
        cure += " If they are one set, number them in one series."
    raise UserError(f"{folder} holds several sets: {'; '.join(names)}. {cure}")


def _class_folders(folders: list[Path]) -> list[str]:
    """Return two folders of images at or below `folders`, or [] if there are too few to be a data set."""
    found = chain.from_iterable(_readable_folders_of_images(each) for each in folders)
    examples = list(islice(found, 2))
    return examples if len(examples) == 2 else []


def _readable_folders_of_images(folder: Path) -> list[str]:
    if folder.name.lower() in _ILLUSTRATIONS:
        return []
    try:
        return list(islice(folders_of_images(folder), 2))
    except UserError as error:  # Records or shards are still usable if a folder beside them is unreadable.
        log.warning("%s", error)
        return []


def open_crops(path: Path) -> Dataset:
    """Open a data set of aligned crops, check it for training, and log its faults as warnings.

    Raises:
        UserError: If the set cannot be opened, a listed file is missing, or the images are not aligned 112×112 crops.
    """
    return _checked(path, open_dataset(path), needs_crops=True)


def open_photos(path: Path, audited_counts: Collection[int] = (), *, loose: bool = False) -> Dataset:
    """Open a data set as `open_crops` does, but also accept raw photos in any format that the aligner reads.

    Args:
        path: The data set.
        audited_counts: The numbers of images that a stored audit or overlap found in the set. Class folders are read in
            the way that gives a matching count. A training run's audit leaves out loose photos, and also the formats
            that only the aligner reads, such as HEIC.
        loose: Whether to include the photos that have no label, if there are no `audited_counts`.
    """
    data = open_dataset(path, PHOTO_SUFFIXES, loose=loose or bool(audited_counts))
    if audited_counts and len(data) not in audited_counts and isinstance(data.images, FileImages):
        labelled = data.images.paths[data.labels != unlabelled_class(data.classes)]
        if len(labelled) in audited_counts:
            data = open_dataset(path, PHOTO_SUFFIXES)
        elif sum(name.lower().endswith(SUFFIXES) for name in labelled) in audited_counts:
            data = open_dataset(path)
    return _checked(path, data, needs_crops=False)


def _checked(path: Path, data: Dataset, *, needs_crops: bool) -> Dataset:
    """Return `data` after logging its faults. Raise `UserError` if it was misread or its images cannot be used."""
    if path.is_dir() and (problem := misreading(data)):
        raise UserError(problem)
    require_files(data.images)
    if needs_crops:
        _require_crops(data.images)
    for fault in data.faults:
        log.warning("%s", fault)
    return data


def missing_files(images: Images) -> str | None:
    """Return a sentence about the listed files that do not exist, or None if all exist."""
    if not isinstance(images, FileImages):
        return None
    is_missing = np.fromiter((not (images.root / path).is_file() for path in images.paths), bool)
    if not is_missing.any():
        return None
    example = images.file(int(is_missing.argmax()))
    return f"{is_missing.sum():,} of {len(images):,} listed images are missing, such as {example}."


def require_files(images: Images) -> None:
    """Raise `UserError` if a listed file does not exist."""
    missing = missing_files(images)
    if missing:
        raise UserError(f"{missing} Put the list beside its images, or remove those lines.")


def _require_crops(images: Images) -> None:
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
    """Return the name and the error of each bad image in a sample."""
    sample = images.stream(images.spread(SAMPLED))
    return [(images.source_name(position), error) for position, data in sample if (error := decoding_error(data))]


def _require_few(problems: list[tuple[str, BadImage]], sampled: int) -> None:
    if len(problems) > _MOST_BAD_SHARE * sampled:
        name, error = problems[0]
        cure = "Make the files readable." if isinstance(error, CannotOpen) else "Run `facenoise inspect` on the data."
        raise UserError(f"{len(problems)} of {sampled} sampled images cannot be used: {name} {error}. {cure}")
