"""Recognises which format a data set has."""

from pathlib import Path

from facenoise.data.dataset import Dataset
from facenoise.data.formats.folders import open_class_folders
from facenoise.data.formats.lists import open_list
from facenoise.data.formats.records import open_records
from facenoise.data.formats.shards import find_shards, open_shards
from facenoise.errors import require

_RECORD_SUFFIXES = (".rec", ".idx")


def open_by_kind(path: Path, suffixes: tuple[str, ...]) -> Dataset:
    """Open `path` with the reader for its format. `suffixes` are those of the images in class folders."""
    require(path.exists(), f"{path} does not exist. Give a RecordIO folder, a folder of class folders, or a list.")
    stems = sorted({file.stem for suffix in _RECORD_SUFFIXES for file in path.glob(f"[!.]*{suffix}")})
    if not stems and (shards := find_shards(path)):
        return open_shards(path, shards)
    if path.is_file():
        return open_records(path) if path.suffix in _RECORD_SUFFIXES else open_list(path)
    if not stems:
        return open_class_folders(path, suffixes)
    require("train" in stems or len(stems) == 1, f"{path} holds several .rec files. Give the path of one.")
    stem = "train" if "train" in stems else stems[0]
    return open_records(path / f"{stem}.rec")
