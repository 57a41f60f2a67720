"""Checkpoints: tensors and plain values, which load without running any code.

A checkpoint is a numbered folder. state.pt has what all ranks share, and each rank adds a file with its rows of
every tensor that is sharded by class. Any number of ranks can read their own rows back.
"""

import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from facenoise.distributed import any_rank, barrier, from_main, is_main, own_span, rank, world_size
from facenoise.errors import UserError
from facenoise.files import FORMAT, check_format, remove
from facenoise.progress import log

STATE = "state.pt"
_SHARDED = "sharded rows"


@dataclass(frozen=True)
class Shard:
    """This rank's rows of a tensor that has one for each of `classes`."""

    rows: Tensor
    classes: int


def _shard_name(index: int) -> str:
    return f"shard-{index}.pt"


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name))


def _map(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of nested dictionaries, with `convert` applied to the values at every depth."""
    tree = convert(tree)
    return {key: _map(value, convert) for key, value in tree.items()} if isinstance(tree, dict) else tree


def save_checkpoint(folder: Path, content: dict[str, Any], keep: int) -> None:
    """All ranks write, then one renames. Only after that are all but the latest `keep` removed."""
    shards: list[dict[str, Any]] = []

    def set_aside(value: Any) -> Any:
        if not isinstance(value, Shard):
            return value
        shards.append({"start": own_span(value.classes).start, "rows": value.rows})
        return {_SHARDED: len(shards) - 1, "classes": value.classes}

    state = {"format": FORMAT, "shards": world_size(), **_map(content, set_aside)}
    earlier = list_checkpoints(folder)
    number, job = from_main(torch.tensor([int(earlier[-1].name) + 1 if earlier else 1, os.getpid()])).tolist()
    scratch = folder / f".partial-{job}-{number}"
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        _write(scratch / _shard_name(rank()), shards)
        if is_main():
            _write(scratch / STATE, state)
    except OSError:
        # The disk may be full. The folder stays while other ranks write in it, or their error would hide this one.
        remove(scratch if world_size() == 1 else scratch / _shard_name(rank()))
        raise
    barrier()
    if is_main():
        scratch.replace(folder / f"{number:06d}")
        for old in earlier[: max(len(earlier) + 1 - keep, 0)]:
            remove(old.replace(folder / f".partial-old-{old.name}"))  # Renamed, so that none is seen half removed.


def _write(path: Path, content: Any) -> None:
    try:
        with path.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch buries it under its own.
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror or str(cause), str(path)) from None


def read_tensors(path: Path, *, lazily: bool = False) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except Exception:  # A damaged archive or pickle can raise nearly anything.
        raise UserError(
            f"{path} is not a checkpoint, or is cut or damaged, or holds more than tensors and plain values. "
            "Restore it from a copy."
        ) from None


def read_state(checkpoint: Path) -> dict[str, Any]:
    """What all ranks share. `checkpoint` is the folder, or its state.pt."""
    path = checkpoint / STATE if checkpoint.is_dir() else checkpoint
    state = read_tensors(path)
    check_format(state, path)
    return state


def load_checkpoint(checkpoint: Path) -> dict[str, Any]:
    """With this rank's rows of each sharded tensor."""
    state = read_state(checkpoint)
    files = [read_tensors(checkpoint / _shard_name(index), lazily=True) for index in range(state["shards"])]

    def own_rows(value: Any) -> Any:
        if not (isinstance(value, dict) and _SHARDED in value):
            return value
        span, parts = own_span(value["classes"]), [file[value[_SHARDED]] for file in files]
        return torch.cat([p["rows"][max(span.start - p["start"], 0) : max(span.stop - p["start"], 0)] for p in parts])

    return _map(state, own_rows)


def _is_whole(path: Path) -> bool:
    """torch.load does not look at an archive's checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile, ValueError, NotImplementedError, EOFError):
        return False


def latest_whole(folder: Path, *, with_head: bool = True) -> Path | None:
    """The latest checkpoint that is not damaged, or None if there was never one. The ranks share the checking."""
    checkpoints = list_checkpoints(folder)
    for checkpoint in reversed(checkpoints):
        whole = _is_whole(checkpoint / STATE)
        if whole and with_head:
            indices = range(rank(), read_state(checkpoint)["shards"], world_size())
            whole = all(_is_whole(checkpoint / _shard_name(index)) for index in indices)
        if not any_rank(not whole)[0]:
            if checkpoint != checkpoints[-1]:
                log.warning("%s is damaged. Falling back to %s.", checkpoints[-1], checkpoint)
            return checkpoint
    if checkpoints:
        raise UserError(f"Every checkpoint in {folder} is damaged. Restore one from a copy, or start a new run.")
    return None
