"""Reads list files: im2rec's .lst, InsightFace's .lst, and plain lists of path and label."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset, distinct
from facenoise.data.formats import text
from facenoise.data.formats.folders import PROBED_PATHS, find_root
from facenoise.data.formats.labels import LabelColumn, number_labels, parse_label
from facenoise.data.images import TEXT, FileImages
from facenoise.errors import require

_CHUNK = 1 << 16  # This many rows are held as Python objects before they go into an array.
# In InsightFace's lists, the path is followed by a label, and optionally by 4 box values, 10 landmark values or both.
_INSIGHTFACE_TAILS = (1, 5, 11, 15)


def open_list(path: Path, named_column: str | None = None) -> Dataset:
    """Open the data set that a list file describes. This does not check that its images exist.

    Args:
        path: The list file.
        named_column: The heading of the label column, if the user gave it.

    Raises:
        UserError: If the columns cannot be told apart, or a line is bad.
    """
    header, rows = text.read_table(path)
    first = next(rows)
    path_at = _path_column(path, header, *first)
    column = None
    if header:
        column = LabelColumn(path, header[:path_at] + header[path_at + 1 :], named_column)
        label_at = next(i for i, heading in enumerate(header) if heading == column.heading and i != path_at)
    else:
        require(named_column is None, f"{path} has no header, so it has no column '{named_column}'. Add a header.")
        label_at = _label_by_position(path, *first, path_at)

    paths, given = _as_arrays(_paths_and_labels(path, header, chain([first], rows), path_at, label_at, column))
    labels, classes = number_labels(path, given, paths)
    if column:
        column.check(len(classes))

    distinct_paths, _ = distinct(paths)
    repeats = len(paths) - len(distinct_paths)
    faults = (f"Lines that repeat an earlier line's image: {repeats}.",) if repeats else ()
    root = find_root(path.parent, paths[:PROBED_PATHS].tolist()) or path.parent
    return Dataset(FileImages(root, paths), labels, classes, faults)


def _as_arrays(rows: Iterator[tuple[str, str]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the image paths and the labels as two arrays of text."""
    chunks = iter(lambda: list(islice(rows, _CHUNK)), [])
    tables = [np.array(chunk, TEXT) for chunk in chunks]
    return np.concatenate([table[:, 0] for table in tables]), np.concatenate([table[:, 1] for table in tables])


def _paths_and_labels(
    path: Path, header: list[str], rows: Iterator[text.Row], path_at: int, label_at: int, column: LabelColumn | None
) -> Iterator[tuple[str, str]]:
    """Yield each row's path and label. If the list has a header, `column` observes each row."""
    width = len(header)
    for number, fields in rows:
        if column:
            column.observe(dict(zip(header, fields, strict=False)))
        width = width or len(fields)
        if len(fields) <= max(path_at, label_at) or not fields[label_at] or not text.is_image_path(fields[path_at]):
            raise text.line_error(
                path, number, f"expected an image in column {path_at + 1} and a label in column {label_at + 1}"
            )
        # Only InsightFace's lines may differ in length, because only some have a box and landmarks.
        if len(fields) > width and (header or path_at != 1 or not all(map(text.is_number, fields[width:]))):
            raise text.line_error(path, number, _too_many(fields, width))
        try:
            yield text.as_path(fields[path_at]), parse_label(fields[label_at])
        except ValueError as error:
            raise text.line_error(path, number, str(error)) from None


def _too_many(fields: list[str], width: int) -> str:
    return f"there are {len(fields)} fields, not {width}. If a name holds the separator, put it in quotes"


def _path_column(path: Path, header: list[str], number: int, fields: list[str]) -> int:
    """Return the position of the image's path among the first row's `fields`."""
    images = [i for i, field in enumerate(fields) if text.is_image_path(field)]
    if len(images) != 1:
        raise text.line_error(
            path, number, f"a training list has one image a line, not {len(images)} (pair lists go to `verify`)"
        )
    if header and len(fields) > len(header):
        raise text.line_error(path, number, _too_many(fields, len(header)))
    return images[0]


def _label_by_position(path: Path, number: int, fields: list[str], path_at: int) -> int:
    """Return the position of the label in a list that has no header."""
    columns_after = len(fields) - path_at - 1
    if len(fields) == 1:
        raise text.line_error(path, number, "there is no label")
    if len(fields) == 2:  # The columns are path and label, in either order.
        return 1 - path_at
    if text.is_number(fields[0]):
        if path_at == 1 and columns_after in _INSIGHTFACE_TAILS:  # InsightFace's columns are: aligned, path, label, …
            return 2
        # im2rec's columns are: index, label, …, path
        if not columns_after and all(map(text.is_number, fields[2:path_at])):
            return 1
    cure = "Name it 'label' in a header, or put quotes around a name that holds the separator"
    raise text.line_error(path, number, f"cannot tell which column is the label. {cure}")
