"""Writes an overlap's tables, and reads them back after a user has edited them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.auditing.baseline import name_checksums
from facenoise.auditing.cells import ANSWERS, Names, parse_id, read_rows, require_path
from facenoise.auditing.overlap import Overlap
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import csv_line, line_error, new_csv
from facenoise.errors import UserError, require
from facenoise.files import read_json, write_json

STAMP = "overlap.json"
PEOPLE = "people.csv"
DUPLICATES = "duplicates.csv"
SIDES = ("a", "b")
_SIDE_KEYS = ("path", "digest", "aligned_with")


def digest(data: Dataset) -> str:
    """Changes with any image's bytes, label or place."""
    parts = (data.images.contents.checksums, name_checksums(data.classes)[data.labels].astype("<u4"))
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def write_overlap_tables(
    folder: Path, overlap: Overlap, a: Dataset, b: Dataset, stamp: dict[str, Any], *, bom: bool = False
) -> None:
    """Writes people.csv, duplicates.csv, and `stamp` as overlap.json."""
    sizes_in_a = a.class_sizes()
    sizes_in_b = b.class_sizes()
    with new_csv(folder / PEOPLE, bom=bom) as file:
        file.write("a,b,same,score,a_images,b_images\n")
        for (in_a, in_b), is_same, similarity in zip(overlap.people, overlap.is_same, overlap.similarity, strict=True):
            names = (a.classes[in_a], b.classes[in_b])
            sizes = (int(sizes_in_a[in_a]), int(sizes_in_b[in_b]))
            file.write(csv_line([*names, "yes" if is_same else "no", round(float(similarity), 3), *sizes]))

    def cells(data: Dataset, i: int) -> list[str | float]:
        return [i, data.images.source_name(i), data.classes[data.labels[i]]]

    with new_csv(folder / DUPLICATES, bom=bom) as file:
        file.write("a_id,a_path,a_label,b_id,b_path,b_label\n")
        for in_a, in_b in overlap.duplicates:
            file.write(csv_line([*cells(a, int(in_a)), *cells(b, int(in_b))]))
    write_json(folder / STAMP, stamp)


@dataclass(frozen=True)
class OverlapFolder:
    """What `facenoise overlap` wrote, as a user has left it. Each set's own columns are read when it is given."""

    path: Path
    stamp: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "OverlapFolder":
        require((path / STAMP).is_file(), f"{path} has no {STAMP}. Give a folder that `facenoise overlap` wrote.")
        stamp = read_json(path / STAMP)
        is_whole = all(isinstance(stamp.get(side), dict) and set(_SIDE_KEYS) <= set(stamp[side]) for side in SIDES)
        require(is_whole, f"{path / STAMP} is not as `facenoise overlap` wrote it. Restore it.")
        return cls(path, stamp)

    def side_of(self, data: Dataset, source: Path, sides: tuple[str, ...] = SIDES) -> str:
        """Which of `sides` the set at `source` is. It reads every image."""
        own_digest = digest(data)
        for side in sides:
            if self.stamp[side]["digest"] == own_digest:
                return side
        compared = " or ".join(self.stamp[side]["path"] for side in sides)
        raise UserError(f"{source} is not {compared} as {self.path} compared it. Run `facenoise overlap` on this data.")

    def shared_labels(self, side: str, data: Dataset) -> np.ndarray:
        """(m,) the label in `data`, which is the set `side`, of each row of people.csv that says `same`."""
        path = self.path / PEOPLE
        names = Names(data.classes, if_unknown=f"Spell it as {self.stamp[side]['path']} does")
        labels = []
        for line, cells in read_rows(path, *SIDES, "same", instead="same"):
            answer = cells["same"].strip().lower()
            if answer not in ANSWERS or answer in ("", "drop"):
                raise line_error(path, line, f"same is yes or no, not '{cells['same']}'")
            if ANSWERS[answer]:
                labels.append(names.find(cells[side], path, line))
        return np.array(labels, np.int64)

    def shared_images(self, side: str, data: Dataset) -> np.ndarray:
        """(k,) the id in `data`, which is the set `side`, of each row of duplicates.csv."""
        path = self.path / DUPLICATES
        ids = []
        rows = read_rows(path, "a_id", "b_id", optional=(f"{side}_path",), instead="the deletion of a row")
        for line, cells in rows:
            ids.append(parse_id(cells[f"{side}_id"], len(data), path, line))
            if cells[f"{side}_path"].strip():
                require_path(cells[f"{side}_path"], data.images, ids[-1], path, line)
        return np.array(ids, np.int64)
