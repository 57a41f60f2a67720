"""Writes a data set as class folders, or as a list of its files."""

import operator
import os
import re
from pathlib import Path, PurePosixPath

import numpy as np

from facenoise.data.dataset import Dataset, distinct
from facenoise.data.formats.folders import is_hidden
from facenoise.data.formats.lists import open_list
from facenoise.data.formats.text import csv_line, new_csv
from facenoise.data.images import PHOTO_SUFFIXES, suffix_of
from facenoise.errors import UserError, require
from facenoise.progress import log, track

# Some systems forbid these characters in a name, hide a name that starts with a dot, or trim its end.
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$')


def write_class_folders(root: Path, data: Dataset) -> None:
    """Copy each image's bytes to the new folder `root`, under its class and its own file's name.

    Raises:
        UserError: If an image cannot be read. The caller leaves out those that it knows of.
    """
    root.mkdir()
    folders: dict[int, Path] = {}
    # If two images of a class have one name, the one that was moved in is renamed.
    order = np.lexsort((_comes_from_elsewhere(data), data.labels))
    for position, encoded in track(data.images.stream(order), len(data), "Copying"):
        if not encoded:
            name = data.images.name(position)
            raise UserError(f"{name} became unreadable while it was being packed. Run the command again.")
        label = int(data.labels[position])
        if label not in folders:
            folders[label] = _new_class_folder(root, str(data.classes[label]))
        name = PurePosixPath(data.images.source_name(position)).name
        if not name.lower().endswith(PHOTO_SUFFIXES):  # A record's key.
            name += suffix_of(encoded)
        _unused(folders[label] / _safe(name)).write_bytes(encoded)


def _comes_from_elsewhere(data: Dataset) -> np.ndarray:
    """(N,) whether an image's folder so far has another name than its class."""
    folders = (PurePosixPath(data.images.source_name(position)).parent.name for position in range(len(data)))
    return np.fromiter(map(operator.ne, folders, data.classes[data.labels]), bool, len(data))


def _new_class_folder(root: Path, name: str) -> Path:
    folder = root / (_safe(name) or "%00")
    require(not folder.exists(), f"Two identities would share the folder {folder.name}. Write records or a list.")
    if folder.name != name:
        log.warning("The identity %a cannot be a folder's name, and is written as %s.", name, folder.name)
    folder.mkdir()
    return folder


def _safe(name: str) -> str:
    escaped = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name)
    # A folder named like a system's own, such as #recycle, would be left out when the set is read.
    return f"%{ord(escaped[0]):02X}{escaped[1:]}" if is_hidden(escaped) else escaped


def _unused(path: Path) -> Path:
    """`path`, or if a moved image meets another of its name, 1.jpg becomes 1.2.jpg, 1.3.jpg and so on."""
    candidate = path
    copy = 1
    while candidate.exists():
        copy += 1
        candidate = path.with_suffix(f".{copy}{path.suffix}")
    return candidate


def write_list(path: Path, data: Dataset, *, bom: bool = False) -> None:
    """Writes a CSV file of `path` and `label`. The paths lead from its folder to the images, which are not copied.

    Raises:
        UserError: If an image has no file of its own, or the list would not read back as this set.
    """
    folder = path.parent.resolve()
    with new_csv(path, bom=bom) as file:
        file.write("path,label\n")
        for position, label in enumerate(data.labels):
            image = data.images.file(position)
            if image is None:
                raise UserError("A list names files, and these images are in records. Write records or folders.")
            relative = Path(os.path.relpath(image.parent.resolve() / image.name, folder)).as_posix()
            # With ./ in front, no path starts as a spreadsheet's formula does.
            file.write(csv_line([relative if relative.startswith("../") else f"./{relative}", data.classes[label]]))
    _require_same_set(path, data)


def _require_same_set(path: Path, data: Dataset) -> None:
    """A list's reader takes 007 and 7 for one label, and some characters of a path cannot be written."""
    cure = "Write records or folders instead."
    try:
        listed = open_list(path)
    except UserError as error:
        raise UserError(f"A list of this set would not read back: {error} {cure}") from None
    same_classes = len(listed.classes) == len(distinct(data.labels)[0])
    require(same_classes, f"In a list, some labels could not be told apart, as 7 and 007 cannot. {cure}")
    files = (listed.images.file(position) for position in range(len(listed)))
    missing = next((file for file in files if file and not file.is_file()), None)
    require(missing is None, f"A list cannot hold the name of {missing}. {cure}")
