"""Aligns a stream of photos straight into RecordIO. A killed import can resume."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from facenoise.alignment.aligner import Aligner, Photo, committing, is_temporary
from facenoise.alignment.locator import Locator
from facenoise.data.formats.records import RECORD_FILES, append_record, describe_records
from facenoise.data.formats.text import csv_line, printable
from facenoise.errors import UserError, require
from facenoise.files import (
    LOCK,
    is_unused,
    locked,
    publish,
    read_json,
    remove,
    remove_partials,
    require_new,
    write_json,
)
from facenoise.progress import log

_STATE = "import.json"
_CLASSES = ".classes.jsonl"  # This file has one line with each class's name, in order of label.
_GROWING = (*RECORD_FILES, "rejects.csv", _CLASSES)  # These files are only ever appended to.
# This interval balances the work that a kill loses against the time spent waiting for the disk.
_SECONDS_BETWEEN_COMMITS = 2.0

PhotosAfter = Callable[[int], Iterator[Photo]]


def import_records(
    photos_after: PhotosAfter, locator: Locator, source: dict[str, Any], destination: Path
) -> dict[str, int]:
    """Align photos into a RecordIO folder, or resume an unfinished import.

    The work happens in DESTINATION.unfinished, whose files only grow. A commit records their lengths, and resuming
    truncates the files to the recorded lengths.

    Args:
        photos_after: A function that yields the photos after a given `Photo.position`, or all photos for 0. Each
            photo's `target` is its class name.
        locator: The source of landmarks.
        source: JSON values that identify the photos. Only a job with the same values and the same locator may resume.
        destination: A new folder, or the finished output of the same job.

    Returns:
        The numbers of `images`, `classes` and `rejected` photos.

    Raises:
        UserError: If either folder holds something else, or if no photo gives a crop.
    """
    if (destination / _STATE).is_file():
        return _counts(_load_state(destination, source, locator))
    require_new(destination)
    resolved = destination.resolve()
    work = resolved.with_name(resolved.name + ".unfinished")
    require(is_unused(work) or (work / _STATE).is_file(), f"{work} already exists. Choose another name, or remove it.")

    with locked(work), ExitStack() as stack:
        if destination.is_dir():  # The unfinished work gets the permissions of the empty folder that will receive it.
            shutil.copymode(destination, work)
        state = _start_or_resume(work, source, locator)
        files = {name: stack.enter_context((work / name).open("ab+")) for name in _GROWING}
        writer = _Writer(work, files, state)
        chunks = Aligner(locator.detector).chunks(photos_after(state["position"]))
        for photo in chain.from_iterable(committing(chunks, writer.commit, _SECONDS_BETWEEN_COMMITS)):
            writer.add(photo)
    if not state["images"]:
        reject = _first_reject(work)
        remove(work)
        raise UserError(f"No photo could be imported. The first reject: {reject}.")
    if "unread" in state:
        log.warning(
            "Photos that could not be read: %s. For example, %s. To include them, make them readable and import "
            "into a new folder.",
            f"{state['unread']:,}",
            state["first_unread"],
        )
    describe_records(work, list(writer.labels))
    (work / LOCK).unlink(missing_ok=True)
    publish(work, resolved)
    return _counts(state)


def _start_or_resume(work: Path, source: dict[str, Any], locator: Locator) -> dict[str, Any]:
    """Return the state at the last commit in `work`. A new folder gets an empty state."""
    remove_partials(work)
    if not (work / _STATE).is_file():
        counts = {"position": 0, "images": 0, "classes": 0, "rejected": 0}
        job = source | {"faces": locator.identity}
        write_json(work / _STATE, {"job": job, "lengths": dict.fromkeys(_GROWING, 0), **counts})
    state = _load_state(work, source, locator)
    if state["position"]:
        log.info("Resuming after %d photos.", state["images"] + state["rejected"])
    return state


def _first_reject(work: Path) -> str:
    with (work / "rejects.csv").open(encoding="utf-8") as file:
        file.readline()  # Skip the header.
        return file.readline().strip() or "none"


def _load_state(folder: Path, source: dict[str, Any], locator: Locator) -> dict[str, Any]:
    """Return the state of the import in `folder`. Raise `UserError` if it belongs to another job."""
    state = read_json(folder / _STATE)
    state["job"] = locator.upgrade(state.get("job", {}))
    require(
        state["job"] == source | {"faces": locator.identity},
        f"{folder} holds an import of other photos, or with other options. Choose a new folder.",
    )
    return state


def _counts(state: dict[str, Any]) -> dict[str, int]:
    return {name: state[name] for name in ("images", "classes", "rejected")}


class _Writer:
    """A writer of records in the flat layout. Unlike the indexed layout, it needs no second pass to group classes."""

    def __init__(self, folder: Path, files: Mapping[str, BinaryIO], state: dict[str, Any]) -> None:
        self.folder = folder
        self.files = files
        self.state = state
        for name, file in files.items():  # Whatever was written after the last commit is discarded.
            length = state["lengths"][name]
            require(file.tell() >= length, f"{folder / name} is cut. Remove {folder} to start again.")
            file.truncate(length)
            file.seek(length)
        files[_CLASSES].seek(0)
        self.labels = {json.loads(line): label for label, line in enumerate(files[_CLASSES])}
        if not state["lengths"]["rejects.csv"]:
            files["rejects.csv"].write(csv_line(["source", "reason"]).encode())

    def add(self, photo: Photo) -> None:
        """Append the photo to the records, or to the list of rejects."""
        self.state["position"] = photo.position
        if is_temporary(photo.problem):
            self.state["unread"] = self.state.get("unread", 0) + 1
            self.state.setdefault("first_unread", f"{printable(photo.name)} {photo.problem}")
        if not photo.crop:
            self.state["rejected"] += 1
            self.files["rejects.csv"].write(csv_line([photo.name, photo.problem]).encode())
            return
        if photo.target not in self.labels:
            self.labels[photo.target] = len(self.labels)
            self.files[_CLASSES].write(json.dumps(photo.target).encode() + b"\n")
        files = [self.files[name] for name in RECORD_FILES]
        append_record(files, self.state["images"], self.labels[photo.target], photo.crop, photo.name)
        self.state["images"] += 1
        self.state["classes"] = len(self.labels)

    def commit(self) -> None:
        """Wait until the files are on the disk, and then record their lengths."""
        for name, file in self.files.items():
            file.flush()
            os.fsync(file.fileno())
            self.state["lengths"][name] = file.tell()
        write_json(self.folder / _STATE, self.state)
