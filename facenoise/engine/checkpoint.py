"""Checkpoints: tensors and plain values, which load without running any code.

A checkpoint is a numbered folder. state.pt has what all ranks share, and each rank adds a file with its rows of
every tensor that is sharded by class. Any number of ranks can read their own rows back.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from facenoise.distributed import barrier, from_main, is_main, own_span, rank, world_size
from facenoise.files import FORMAT, remove
from facenoise.models.checkpoint_files import STATE, list_checkpoints, read_state, read_tensors, shard_name

_SHARDED = "sharded rows"


@dataclass(frozen=True)
class Shard:
    """This rank's rows of a tensor that has one for each of `classes`."""

    rows: Tensor
    classes: int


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
        _write(scratch / shard_name(rank()), shards)
        if is_main():
            _write(scratch / STATE, state)
    except OSError:
        # The disk may be full. The folder stays while other ranks write in it, or their error would hide this one.
        remove(scratch if world_size() == 1 else scratch / shard_name(rank()))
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


def load_checkpoint(checkpoint: Path) -> dict[str, Any]:
    """With this rank's rows of each sharded tensor."""
    state = read_state(checkpoint)
    files = [read_tensors(checkpoint / shard_name(index), lazily=True) for index in range(state["shards"])]

    def own_rows(value: Any) -> Any:
        if not (isinstance(value, dict) and _SHARDED in value):
            return value
        span, parts = own_span(value["classes"]), [file[value[_SHARDED]] for file in files]
        return torch.cat([p["rows"][max(span.start - p["start"], 0) : max(span.stop - p["start"], 0)] for p in parts])

    return _map(state, own_rows)
