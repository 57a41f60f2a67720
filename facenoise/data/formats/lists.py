"""List files: im2rec's .lst, InsightFace's .lst, and plain lists of path and label."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset, distinct, remap
from facenoise.data.formats import text
from facenoise.data.formats.folders import PROBED_PATHS, find_root
from facenoise.data.images import TEXT, FileImages
from facenoise.errors import UserError

_LABEL_HEADINGS = ("label", "class", "class_id", "identity", "person", "person_id", "subject")
_CHUNK = 1 << 16  # Rows held as Python objects before they go into an array.
_INSIGHTFACE_TAILS = (1, 5, 11, 15)  # Columns after the path: the label, then 4 of a box, 10 of landmarks, or both.


def open_list(path: Path) -> Dataset:
    """The data set that a list file describes. Its images are not yet checked to exist.

    Raises:
        UserError: If the columns cannot be told apart, or a line is bad.
    """
    paths, given = _read_arrays(path)
    numeric = np.strings.isdecimal(given)
    if numeric.all():
        given = given.astype(np.int64)  # So that 2 sorts before 10.
    elif numeric.mean() >= 0.5:  # The rest are such as n/a or #REF!, which would become one person.
        odd = numeric.argmin()
        raise UserError(f"{path}: the labels are numbers, but {paths[odd]} has '{given[odd]}'. Correct that line.")
    labels, classes = remap(given)

    distinct_paths, _ = distinct(paths)
    repeats = len(paths) - len(distinct_paths)
    faults = (f"Lines that repeat an earlier line's image: {repeats}.",) if repeats else ()
    root = find_root(path.parent, paths[:PROBED_PATHS].tolist()) or path.parent
    return Dataset(FileImages(root, paths), labels, classes, faults)


def _read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Every line's image path and label, as two arrays of text."""
    rows = _read_rows(path)
    path_parts = []
    label_parts = []
    while chunk := list(islice(rows, _CHUNK)):
        path_parts.append(np.array([image for image, _ in chunk], TEXT))
        label_parts.append(np.array([label for _, label in chunk], TEXT))
    return np.concatenate(path_parts), np.concatenate(label_parts)


def _read_rows(path: Path) -> Iterator[tuple[str, str]]:
    header, rows = text.read_table(path)
    first = next(rows)
    path_at, label_at = _columns(path, header, *first)
    for number, fields in chain([first], rows):
        if len(fields) <= max(path_at, label_at) or not fields[label_at] or not text.is_image_path(fields[path_at]):
            raise text.line_error(
                path, number, f"expected an image in column {path_at + 1} and a label in column {label_at + 1}"
            )
        label = fields[label_at]
        if text.is_number(label):
            whole = text.whole_number(label)
            if whole is None:
                raise text.line_error(path, number, f"the label {label} is not a whole number from 0 up")
            label = str(whole)
        yield text.as_path(fields[path_at]), label


def _columns(path: Path, header: list[str], number: int, fields: list[str]) -> tuple[int, int]:
    """Which columns hold the path and the label, judging by the header and the first row."""
    images = [i for i, field in enumerate(fields) if text.is_image_path(field)]
    if len(images) != 1:
        raise text.line_error(
            path, number, f"a training list has one image a line, not {len(images)} (pair lists go to `verify`)"
        )
    (path_at,) = images
    named = [header.index(heading) for heading in _LABEL_HEADINGS if heading in header]
    if named and len(header) == len(fields) and named[0] != path_at:
        return path_at, named[0]

    columns_after = len(fields) - path_at - 1
    if path_at == 0 and columns_after == 1:  # path label
        return path_at, 1
    if path_at == 1 and columns_after in _INSIGHTFACE_TAILS:  # aligned path label …
        return path_at, 2
    if columns_after:
        raise text.line_error(path, number, "cannot tell which column is the label: name it 'label' in a header")
    if path_at == 0:
        raise text.line_error(path, number, "there is no label")
    if path_at == 1:  # label path
        return path_at, 0
    return path_at, 1  # im2rec's index label … path
