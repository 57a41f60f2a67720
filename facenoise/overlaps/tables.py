"""Writes an overlap's tables, and reads them back after a user has edited them."""

import hashlib
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.alignment.photo_faces import PhotoFaces
from facenoise.auditing.cells import ANSWERS, Names, image_id, read_rows
from facenoise.auditing.findings import name_checksums
from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import csv_line, from_cell, line_error, new_csv
from facenoise.errors import UserError, require
from facenoise.files import read_json, write_json
from facenoise.overlaps.matching import Overlap

STAMP = "overlap.json"
_FORMAT = 2  # Format 1 has no table of strays, and gives its near misses the answer "no".
PEOPLE = "people.csv"
DUPLICATES = "duplicates.csv"
STRAYS = "strays.csv"
_FACES = "faces_{side}.npz"  # This file exists only if a photo is represented by another face than its main face.
_MAYBE = "maybe"  # The answer of a near miss in the column `same`.
_DELETION = "the deletion of a row"
SIDES = ("a", "b")
_SIDE_KEYS = ("path", "digest", "aligned_with")


def digest(data: Dataset) -> str:
    """Return a hash that changes if any image's bytes, label or position does."""
    parts = (data.images.contents.checksums, name_checksums(data.classes)[data.labels].astype("<u4"))
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def write_overlap_tables(
    folder: Path, overlap: Overlap, a: Dataset, b: Dataset, stamp: dict[str, Any], *, bom: bool = False
) -> None:
    """Write people.csv, duplicates.csv and strays.csv, and write `stamp` as overlap.json."""
    sizes_in_a = a.class_sizes()
    sizes_in_b = b.class_sizes()
    with new_csv(folder / PEOPLE, bom=bom) as file:
        file.write("a,b,same,score,a_images,b_images\n")
        for (in_a, in_b), is_same, similarity in zip(overlap.people, overlap.is_same, overlap.similarity, strict=True):
            names = (a.classes[in_a], b.classes[in_b])
            sizes = (int(sizes_in_a[in_a]), int(sizes_in_b[in_b]))
            file.write(csv_line([*names, "yes" if is_same else _MAYBE, round(float(similarity), 3), *sizes]))

    def cells(data: Dataset, i: int) -> list[str | float]:
        return [i, data.images.source_name(i), data.classes[data.labels[i]]]

    with new_csv(folder / DUPLICATES, bom=bom) as file:
        file.write("a_id,a_path,a_label,b_id,b_path,b_label\n")
        for in_a, in_b in overlap.duplicates:
            file.write(csv_line([*cells(a, int(in_a)), *cells(b, int(in_b))]))
    with new_csv(folder / STRAYS, bom=bom) as file:
        file.write("set,id,path,label,shows\n")
        for side, data, other, strays in zip(SIDES, (a, b), (b, a), overlap.strays, strict=True):
            for i, shown in strays:
                file.write(csv_line([side, *cells(data, int(i)), other.classes[shown]]))
    write_json(folder / STAMP, {"format": _FORMAT} | stamp)


def write_chosen_faces(folder: Path, side: str, faces: PhotoFaces | None) -> None:
    """Store the faces that were compared, so that `pack` writes the same crops."""
    if faces and faces.chosen.any():
        np.savez(folder / _FACES.format(side=side), **faces.as_arrays())


@dataclass(frozen=True)
class OverlapFolder:
    """The folder that `facenoise overlap` wrote, with any edits that a user has made."""

    path: Path
    stamp: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "OverlapFolder":
        require((path / STAMP).is_file(), f"{path} has no {STAMP}. Give a folder that `facenoise overlap` wrote.")
        stamp = read_json(path / STAMP, _FORMAT)
        is_whole = all(isinstance(stamp.get(side), dict) and set(_SIDE_KEYS) <= set(stamp[side]) for side in SIDES)
        require(is_whole, f"{path / STAMP} is not as `facenoise overlap` wrote it. Restore it.")
        return cls(path, stamp)

    def side_of(self, data: Dataset, source: Path, sides: tuple[str, ...] = SIDES) -> str:
        """Return which of `sides` the set at `source` is. It reads every image."""
        own_digest = digest(data)
        for side in sides:
            if self.stamp[side]["digest"] == own_digest:
                return side
        compared = " or ".join(self.stamp[side]["path"] for side in sides)
        raise UserError(f"{source} is not {compared} as {self.path} compared it. Run `facenoise overlap` on this data.")

    def chosen_faces(self, side: str) -> PhotoFaces | None:
        """Return the faces that were compared in the set `side`, or None if they were the photos' main faces."""
        path = self.path / _FACES.format(side=side)
        if not path.exists():
            return None
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                return PhotoFaces.from_arrays(arrays)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise UserError(f"{path} is damaged. Restore it, or run `facenoise overlap` again.") from None

    def matched_labels(self, side: str, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels in `data`, which is the set `side`, of the sure matches and of the near misses.

        Each has an entry for every row of people.csv with that answer, in the table's order.
        """
        path = self.path / PEOPLE
        names = Names(data.classes, if_unknown=f"Spell it as {self.stamp[side]['path']} does")
        labels: dict[bool, list[int]] = {True: [], False: []}
        for line, cells in read_rows(path, *SIDES, "same", instead="same"):
            answer = cells["same"].strip().lower()
            if answer != _MAYBE and (answer not in ANSWERS or answer in ("", "drop")):
                raise line_error(path, line, f"same is yes, no or {_MAYBE}, not '{cells['same']}'")
            is_sure = ANSWERS.get(answer, False)
            if is_sure or answer == _MAYBE or (from_cell(cells["a"]), from_cell(cells["b"])) in self._unmarked_misses:
                labels[is_sure].append(names.find(cells[side], path, line))
        return np.array(labels[True], np.int64), np.array(labels[False], np.int64)

    @cached_property
    def _unmarked_misses(self) -> set[tuple[str, str]]:
        """Return the near misses of an overlap of format 1, whose table gave them the answer "no"."""
        return {(row["a"], row["b"]) for row in self.stamp["near_misses"]} if self.stamp["format"] == 1 else set()

    def strays(self, side: str, data: Dataset) -> np.ndarray:
        """Return the ids in `data`, which is the set `side`, of its rows in strays.csv."""
        path = self.path / STRAYS
        ids = []
        rows = read_rows(path, "set", "id", optional=("path",), instead=_DELETION) if self.stamp["format"] > 1 else ()
        for line, cells in rows:
            row_side = cells["set"].strip().lower()
            if row_side not in SIDES:
                raise line_error(path, line, f"set is {' or '.join(SIDES)}, not '{cells['set']}'")
            if row_side == side:
                ids.append(image_id(cells["id"], cells["path"], data.images, path, line))
        return np.array(ids, np.int64)

    def shared_images(self, side: str, data: Dataset) -> np.ndarray:
        """Return (k,) the ids in `data`, which is the set `side`, of the rows of duplicates.csv."""
        path = self.path / DUPLICATES
        rows = read_rows(path, "a_id", "b_id", optional=(f"{side}_path",), instead=_DELETION)
        ids = [image_id(cells[f"{side}_id"], cells[f"{side}_path"], data.images, path, line) for line, cells in rows]
        return np.array(ids, np.int64)
