"""Writes a data set in any layout, so that it appears whole or not at all."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.data.formats.file_sets import write_class_folders, write_list
from facenoise.data.formats.records import samples_of, write_records
from facenoise.data.formats.text import new_csv
from facenoise.data.images import BadImage, decode
from facenoise.files import require_new, staged
from facenoise.progress import log, track

LAYOUTS = ("records", "folders", "list")
_SKIPPED = "skipped.txt"


def write_set(
    data: Dataset,
    destination: Path,
    layout: str,
    notes: Mapping[str, Iterable[str]] | None = None,
    *,
    bom: bool = False,
) -> dict[str, int]:
    """Returns the numbers of `images`, `classes` and `skipped` images.

    Args:
        data: The images and their labels.
        destination: A new folder, or for a list a new file.
        layout: One of `LAYOUTS`.
        notes: The lines of further files, by name. `note_path` says where each goes.
        bom: As for `new_csv`.
    """
    notes = notes or {}
    images = len(data)
    classes = len(np.unique(data.labels))
    with ExitStack() as stack:
        scratch = stack.enter_context(staged(destination))
        if layout == "records":
            images, classes = write_records(scratch, _usable_samples(data, scratch / _SKIPPED))
        elif layout == "folders":
            write_class_folders(scratch, data)
        else:
            write_list(scratch, data, bom=bom)
        for name, lines in notes.items():
            path = scratch / name
            if layout == "list":
                require_new(note_path(destination, layout, name))
                path = stack.enter_context(staged(note_path(destination, layout, name)))
            with new_csv(path, bom=bom) as file:
                file.writelines(lines)
    if images < len(data):
        log.warning("Left out %d bad images. %s lists them.", len(data) - images, destination / _SKIPPED)
    return {"images": images, "classes": classes, "skipped": len(data) - images}


def note_path(destination: Path, layout: str, name: str) -> Path:
    """In the set's folder or, beside the list clean.csv, such as clean.changes.csv."""
    return destination.with_name(f"{destination.stem}.{name}") if layout == "list" else destination / name


def _usable_samples(data: Dataset, skipped: Path) -> Iterator[tuple[bytes, str, str]]:
    """The samples whose image decodes. The others are listed in the file `skipped`."""
    for encoded, class_name, name in track(samples_of(data), len(data), "Packing"):
        try:
            decode(encoded)
        except BadImage as error:
            with skipped.open("a", encoding="utf-8") as file:
                file.write(f"{name} {error if encoded else 'is empty, or gave no crop'}\n")
        else:
            yield encoded, class_name, name
