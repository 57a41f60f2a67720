"""List files: im2rec's .lst, InsightFace's .lst, and plain lists of path and label."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset, distinct, remap
from facenoise.data.formats import text
from facenoise.data.formats.folders import find_root
from facenoise.data.images import TEXT, FileImages
from facenoise.errors import UserError

_LABEL_HEADINGS = ("label", "class", "class_id", "identity", "person", "person_id", "subject")
_CHUNK = 1 << 16


def open_list(path: Path) -> Dataset:
    rows = _read_rows(path)
    path_parts, label_parts = [], []
    while chunk := list(islice(rows, _CHUNK)):
        path_parts.append(np.array([row[0] for row in chunk], TEXT))
        label_parts.append(np.array([row[1] for row in chunk], TEXT))
    paths, given = np.concatenate(path_parts), np.concatenate(label_parts)
    numeric = np.strings.isdecimal(given)
    if numeric.mean() >= 0.5 and not numeric.all():  # Such as n/a or #REF!, which would become one person.
        odd = numeric.argmin()
        raise UserError(f"{path}: the labels are numbers, but {paths[odd]} has '{given[odd]}'. Correct that line.")
    labels, classes = remap(given.astype(np.int64) if numeric.all() else given)
    repeats = len(paths) - len(distinct(paths)[0])
    faults = (f"Lines that repeat an earlier line's image: {repeats}.",) if repeats else ()
    root = find_root(path.parent, paths[:8].tolist()) or path.parent
    return Dataset(FileImages(root, paths), labels, classes, faults)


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
            if (whole := text.whole_number(label)) is None:
                raise text.line_error(path, number, f"the label {label} is not a whole number from 0 up")
            label = str(whole)
        yield text.as_path(fields[path_at]), label


def _columns(path: Path, header: list[str], number: int, fields: list[str]) -> tuple[int, int]:
    """Which columns hold the path and the label."""
    images = [i for i, field in enumerate(fields) if text.is_image_path(field)]
    if len(images) != 1:
        raise text.line_error(
            path, number, f"a training list has one image a line, not {len(images)} (pair lists go to `verify`)"
        )
    before, after = images[0], len(fields) - images[0] - 1
    named = [header.index(heading) for heading in _LABEL_HEADINGS if heading in header]
    if named and len(header) == len(fields) and named[0] != before:
        return before, named[0]
    if (before, after) == (0, 1) or (before == 1 and after in (1, 5, 11, 15)):  # plain; InsightFace
        return before, before + 1
    if before and not after:  # label and path; im2rec
        return before, min(before - 1, 1)
    problem = "cannot tell which column is the label: name it 'label' in a header" if after else "there is no label"
    raise text.line_error(path, number, problem)
