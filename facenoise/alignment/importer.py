"""Aligns a stream of photos straight into RecordIO, and can carry on after being killed."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from facenoise.alignment.aligner import Aligner, Photo
from facenoise.data.formats.recordio import frame_record
from facenoise.data.formats.records import describe_records
from facenoise.data.formats.text import csv_line, printable
from facenoise.errors import UserError, require
from facenoise.files import read_json, remove, remove_partials, require_new, write_json
from facenoise.progress import log

_STATE = "import.json"
_CLASSES = ".classes.jsonl"
_GROWING = ("train.rec", "train.idx", "train.lst", "rejects.csv", _CLASSES)
_SECONDS_BETWEEN_COMMITS = 2.0

Stream = Callable[[int], Iterator[Photo]]  # The photos that follow a position in the source.


def import_records(stream: Stream, aligner: Aligner, job: dict[str, Any], destination: Path) -> dict[str, int]:
    """Each photo's `target` is its class. `job` identifies the source and the options.

    The files only grow, so a commit is their lengths, and resuming cuts them back to it.
    """
    work = destination.resolve().with_name(destination.resolve().name + ".unfinished")
    if (destination / _STATE).is_file():
        return _counts(_load_state(destination, job))
    require_new(destination)
    remove_partials(work)
    if not (work / _STATE).is_file():
        require_new(work)
        counts = {"position": 0, "images": 0, "classes": 0, "rejected": 0}
        write_json(work / _STATE, {"job": job, "lengths": dict.fromkeys(_GROWING, 0), **counts})
    state = _load_state(work, job)
    if state["position"]:
        log.info("Resuming after %d photos.", state["images"] + state["rejected"])

    with ExitStack() as stack:
        writer = _Writer(work, {name: stack.enter_context((work / name).open("ab+")) for name in _GROWING}, state)
        committed = time.monotonic()
        for chunk in aligner.chunks(stream(state["position"])):
            for photo in chunk:
                writer.add(photo)
            if time.monotonic() - committed >= _SECONDS_BETWEEN_COMMITS:
                writer.commit()
                committed = time.monotonic()
        writer.commit()
    if not state["images"]:
        with (work / "rejects.csv").open(encoding="utf-8") as file:
            rejects = file.readlines(1000)[1:2]
        remove(work)
        raise UserError(f"No photo could be imported. The first reject: {''.join(rejects).strip() or 'none'}.")
    describe_records(work, list(writer.labels))
    work.replace(destination)
    return _counts(state)


def _load_state(folder: Path, job: dict[str, Any]) -> dict[str, Any]:
    state = read_json(folder / _STATE)
    require(
        state.get("job") == job,
        f"{folder} holds an import of other photos, or with other options. Choose a new folder.",
    )
    return state


def _counts(state: dict[str, Any]) -> dict[str, int]:
    return {name: state[name] for name in ("images", "classes", "rejected")}


class _Writer:
    """The flat layout, which unlike the indexed one needs no second pass to group the classes."""

    def __init__(self, folder: Path, files: dict[str, BinaryIO], state: dict[str, Any]) -> None:
        self.folder, self.files, self.state = folder, files, state
        for name, file in files.items():
            require(file.tell() >= state["lengths"][name], f"{folder / name} is cut. Remove {folder} to start again.")
            file.seek(file.truncate(state["lengths"][name]))
        files[_CLASSES].seek(0)
        self.labels = {json.loads(line): label for label, line in enumerate(files[_CLASSES])}
        if not state["lengths"]["rejects.csv"]:
            self._write("rejects.csv", csv_line(["source", "reason"]))

    def _write(self, name: str, line: str) -> None:
        self.files[name].write(line.encode())

    def add(self, photo: Photo) -> None:
        state = self.state
        state["position"] = photo.position
        if not photo.crop:
            state["rejected"] += 1
            self._write("rejects.csv", csv_line([photo.name, photo.problem]))
            return
        if photo.target not in self.labels:
            self.labels[photo.target] = len(self.labels)
            self._write(_CLASSES, json.dumps(photo.target) + "\n")
        key, label = state["images"], self.labels[photo.target]
        self._write("train.idx", f"{key}\t{self.files['train.rec'].tell()}\n")
        self._write("train.lst", f"{key}\t{label}\t{printable(photo.name)}\n")
        self.files["train.rec"].write(frame_record(key, label, photo.crop))
        state["images"], state["classes"] = key + 1, len(self.labels)

    def commit(self) -> None:
        for name, file in self.files.items():
            file.flush()
            os.fsync(file.fileno())
            self.state["lengths"][name] = file.tell()
        write_json(self.folder / _STATE, self.state)
