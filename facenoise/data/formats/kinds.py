"""Recognises the format of a data set. A folder that could be read in two ways is refused."""

from itertools import chain, islice
from pathlib import Path

from facenoise.caching import note_data_set
from facenoise.data.dataset import Dataset
from facenoise.data.formats.folders import folders_of_images, open_class_folders, subfolders
from facenoise.data.formats.labels import COLUMN_MARK, split_column
from facenoise.data.formats.lists import open_list
from facenoise.data.formats.records import open_records
from facenoise.data.formats.shard_sets import find_shards, shard_sets, training_set
from facenoise.data.formats.shards import open_shards
from facenoise.data.formats.text import is_image_path
from facenoise.errors import UserError, require
from facenoise.files import INCOMPLETE
from facenoise.progress import log

_RECORD_SUFFIXES = (".rec", ".idx")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_OTHER_BINARIES = (".bin", ".npz", ".npy", ".arrow", ".tfrecord", ".h5", ".hdf5", ".mat", ".mdb", ".pkl", ".onnx")
# Folders with these names hold the pictures of a README, and not faces.
_ILLUSTRATIONS = ("assets", "docs", "figs", "figures", "media", "static")
_FORMS = "Give RecordIO, a folder of class folders, a list, or WebDataset or Parquet shards."


def open_by_kind(path: Path, suffixes: tuple[str, ...]) -> Dataset:
    """Open a data set with the reader for its format.

    Args:
        path: A file or a folder. For a list or shards, `::` and the name of the label column may follow.
        suffixes: The suffixes of the files that count as images in class folders.

    Raises:
        UserError: If `path` is not a data set, is damaged, or could be read in two ways.
    """
    path, column = split_column(path)
    require(path.exists(), f"{path} does not exist. {_FORMS}")
    note_data_set(path)
    files = _chosen_files(path) if path.is_dir() else [path]
    if files and files[0].suffix not in _RECORD_SUFFIXES:
        if path.is_dir() or find_shards(path):
            return open_shards(path, files, column)
        _require_text(path)
        return open_list(path, column)
    require(
        column is None, f"Only lists and shards have columns, and {path} is neither. Leave out {COLUMN_MARK}{column}."
    )
    return open_records(files[0]) if files else open_class_folders(path, suffixes)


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


def _require_text(path: Path) -> None:
    """Refuse a file that is surely no list, since the advice for a list in the wrong encoding would not fit it."""
    suffix = path.suffix.lower()
    require(suffix not in _SPREADSHEETS, f"{path} is a spreadsheet. Save it as CSV in UTF-8, and give that file.")
    require(suffix not in _OTHER_BINARIES and not is_image_path(path.name), f"{path} is not a data set. {_FORMS}")
