"""Writes a data set in any layout, so that it appears whole or not at all."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from facenoise.caching import noted_data_sets
from facenoise.data.dataset import Dataset
from facenoise.data.formats.file_sets import write_class_folders, write_list
from facenoise.data.formats.folders import PACKED_MARK
from facenoise.data.formats.records import write_records
from facenoise.data.formats.text import new_csv, printable
from facenoise.data.images import Images, decoding_error
from facenoise.errors import UserError, require
from facenoise.files import require_new, staged, write_json
from facenoise.progress import log, track

LAYOUTS = ("records", "crops", "folders", "list")
CROP_LAYOUTS = ("records", "crops")  # These hold aligned crops. The other layouts keep the source's images as they are.
_SKIPPED = "skipped.txt"
_EMPTY = "is empty, or gave no crop"


def write_set(
    data: Dataset,
    destination: Path,
    layout: str,
    notes: Mapping[str, Iterable[str]] | None = None,
    *,
    bom: bool = False,
    add_files: Callable[[Path], None] | None = None,
) -> dict[str, int]:
    """Write the usable images of `data`, and list the others in skipped.txt.

    Args:
        data: The images and their labels.
        destination: A new or empty folder, or for a list a new file.
        layout: One of `LAYOUTS`.
        notes: The lines of each extra file, by its name. `note_path` gives each file's location.
        bom: Whether to start the CSV files with a byte-order mark.
        add_files: A function that writes further files into the given folder, before that becomes `destination`.

    Returns:
        The numbers of `images`, `classes` and `skipped` images.
    """
    require(layout != "list" or not destination.is_dir(), f"{destination} is a folder. A list needs a file's name.")
    notes = dict(notes or {})
    is_skipped = np.zeros(len(data), bool)
    with ExitStack() as stack:
        scratch = stack.enter_context(staged(destination))
        if layout == "records":
            write_records(scratch, _decodable_samples(data, is_skipped))
        else:
            is_skipped = _is_no_crop(data.images) if layout == "crops" else _lacks_bytes(data.images)
            if is_skipped.all():
                raise UserError(f"No image can be packed: {_skipped_line(data.images, 0).strip()}.")
            readable = data.select(np.flatnonzero(~is_skipped))
            if layout != "list":
                write_class_folders(scratch, readable, are_crops=layout == "crops")
                if _is_inside_a_source(destination):
                    write_json(scratch / PACKED_MARK, {})
            else:
                write_list(scratch, readable, bom=bom)
        if add_files:
            add_files(scratch)
        if is_skipped.any():
            skipped_ids = map(int, np.flatnonzero(is_skipped))
            notes[_SKIPPED] = (_skipped_line(data.images, position) for position in skipped_ids)
        for name, lines in notes.items():
            path = scratch / name
            if layout == "list":
                require_new(note_path(destination, layout, name))
                path = stack.enter_context(staged(note_path(destination, layout, name)))
            with new_csv(path, bom=bom and name != _SKIPPED) as file:
                file.writelines(lines)
    skipped = int(is_skipped.sum())
    if skipped:
        log.warning("Bad images left out: %d. %s lists them.", skipped, note_path(destination, layout, _SKIPPED))
    return {"images": len(data) - skipped, "classes": len(np.unique(data.labels[~is_skipped])), "skipped": skipped}


def note_path(destination: Path, layout: str, name: str) -> Path:
    """Return the path of an extra file. It is in the set's folder, or beside a list, as in clean.changes.csv."""
    return destination.with_name(f"{destination.stem}.{name}") if layout == "list" else destination / name


def _is_inside_a_source(destination: Path) -> bool:
    """Return whether class folders at `destination` would be mistaken for part of a set that this command read."""
    folders = (source if source.is_dir() else source.parent for source in noted_data_sets())
    return any(map(destination.resolve().is_relative_to, folders))


def _decodable_samples(data: Dataset, is_skipped: np.ndarray) -> Iterator[tuple[bytes, str, str]]:
    """Yield the samples for `write_records`, class by class. Mark each bad image in the (N,) `is_skipped`."""
    order = np.argsort(data.labels, kind="stable")
    for position, encoded in track(data.images.stream(order), len(data), "Packing"):
        if decoding_error(encoded):
            is_skipped[position] = True
        else:
            yield encoded, data.classes[data.labels[position]], data.images.source_name(position)


def _is_no_crop(images: Images) -> np.ndarray:
    """Return (N,) whether each image cannot be decoded as a 112×112 crop."""
    stream = track(images.stream(np.arange(len(images))), len(images), "Checking crops")
    return np.fromiter((decoding_error(encoded) is not None for _, encoded in stream), bool, len(images))


def _lacks_bytes(images: Images) -> np.ndarray:
    """Return (N,) whether each image's file is empty or unreadable. Nothing is decoded, as photos have any format."""
    files = (images.file(position) for position in track(range(len(images)), len(images), "Checking files"))
    return np.fromiter((bool(file and _file_problem(file)) for file in files), bool, len(images))


def _file_problem(file: Path) -> str | None:
    try:
        with file.open("rb", buffering=0) as opened:
            return None if opened.read(1) else _EMPTY
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def _skipped_line(images: Images, position: int) -> str:
    """Return an image's line in skipped.txt, with its name and the reason."""
    file = images.file(position)
    reason: object = file and _file_problem(file)
    if not reason:
        (encoded,) = images.read(np.array([position]))
        reason = decoding_error(encoded) if encoded else _EMPTY
    return f"{printable(images.source_name(position))} {reason or 'changed while it was being packed'}\n"
