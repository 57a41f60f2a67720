"""Writes checkpoints while training continues, and loads them on any number of ranks.

`weights/checkpoint_files.py` describes the files of a checkpoint.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from facenoise.distributed import is_main, own_span, rank, side_max, world_size
from facenoise.files import remove
from facenoise.weights.checkpoint_files import (
    CHECKPOINT_FORMAT,
    STATE,
    list_checkpoints,
    read_state,
    shard_name,
)
from facenoise.weights.model_files import read_tensors

# In state.pt, this key marks a tensor that is stored in the ranks' shard files. Its value is the position in them.
_SHARDED = "sharded rows"


@dataclass(frozen=True)
class Shard:
    """This rank's rows of a tensor that has one row for each of `classes` classes."""

    rows: Tensor
    classes: int


class CheckpointWriter(AbstractContextManager["CheckpointWriter"]):
    """A writer that pauses training only to copy its state. A thread then writes one checkpoint at a time."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        self.keep = keep
        self._pending: Future[None] | None = None

    def __exit__(self, error_type: object, *_: object) -> None:
        """Finish the last checkpoint. If the run has already failed, an error from writing must not hide the cause."""
        if error_type and self._pending:
            self._pending.exception()
        else:
            self.wait()

    def save(self, content: dict[str, Any], unchanging: Iterable[Tensor] = ()) -> None:
        """Start to write a checkpoint. All ranks must call this.

        Args:
            content: Nested dictionaries and lists of tensors, `Shard`s and plain values.
            unchanging: The tensors in `content` that are on the CPU and never change, and so need no copy.
        """
        self.wait()
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending = thread.submit(write_checkpoint, self.folder, _snapshot(content, unchanging), self.keep)
        thread.shutdown(wait=False)

    def is_busy(self) -> bool:
        """Return whether a checkpoint is being written. If the last write failed, raise its error."""
        if self._pending and self._pending.done():
            self.wait()
        return self._pending is not None

    def wait(self) -> None:
        """Wait until this rank has written its part of the last checkpoint. If the write failed, raise its error."""
        if self._pending:
            self._pending.result()
            self._pending = None


def _map(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a copy of nested dictionaries and lists, with `convert` applied to the values at every depth."""
    tree = convert(tree)
    if isinstance(tree, dict):
        return {key: _map(value, convert) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_map(value, convert) for value in tree]
    return tree


def _snapshot(content: dict[str, Any], unchanging: Iterable[Tensor]) -> dict[str, Any]:
    """Return the content of each file that this rank writes, by its name. Training cannot change this copy."""

    def identity(tensor: Tensor) -> tuple[object, ...]:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    copies = {identity(tensor): tensor for tensor in unchanging}
    shards: list[dict[str, Any]] = []

    def copy(tensor: Tensor) -> Tensor:
        """Copy a tensor to the CPU only once, however many names it has, so that the file also holds it once."""
        if identity(tensor) not in copies:
            copies[identity(tensor)] = tensor.detach().to("cpu", copy=True)
        return copies[identity(tensor)]

    def convert(value: Any) -> Any:
        if isinstance(value, Shard):
            shards.append({"start": own_span(value.classes).start, "rows": copy(value.rows)})
            return {_SHARDED: len(shards) - 1, "classes": value.classes}
        return copy(value) if isinstance(value, Tensor) and is_main() else value

    state = {"format": CHECKPOINT_FORMAT, "shards": world_size(), **_map(content, convert)}
    return {shard_name(rank()): shards} | ({STATE: state} if is_main() else {})


def write_checkpoint(folder: Path, files: dict[str, Any], keep: int) -> None:
    """Write this rank's `files` of a checkpoint, and then remove all but the latest `keep` checkpoints.

    All ranks write into a scratch folder, which rank 0 renames when they have all succeeded.
    """
    earlier = list_checkpoints(folder)
    number = int(earlier[-1].name) + 1 if earlier else 1
    number, job = side_max([number, os.getpid()] if is_main() else [0, 0])
    scratch = folder / f".partial-{job}-{number}"
    failed = True
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            _write(scratch / name, content)
        failed = False
    finally:
        # The rank that failed raises the error, which ends the job. The disk may be full, so the partial checkpoint is
        # removed.
        (any_failed,) = side_max([failed])
        if any_failed and is_main():
            remove(scratch)
    if is_main() and not any_failed:
        scratch.replace(folder / f"{number:06d}")
        for old in earlier[: max(len(earlier) + 1 - keep, 0)]:
            # Rename first, so that a half-removed checkpoint is never visible.
            remove(old.replace(folder / f".partial-old-{old.name}"))


def _write(path: Path, content: Any) -> None:
    try:
        with path.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        # PyTorch wraps an OSError in a RuntimeError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror or str(cause), str(path)) from None


def load_checkpoint(checkpoint: Path) -> dict[str, Any]:
    """Return a checkpoint's content on the CPU, with this rank's rows of each sharded tensor."""
    state = read_state(checkpoint)
    files = [read_tensors(checkpoint / shard_name(index), lazily=True) for index in range(state["shards"])]

    def own_rows(value: Any) -> Any:
        if not (isinstance(value, dict) and _SHARDED in value):
            return value
        own = own_span(value["classes"])
        pieces = []
        for file in files:
            shard = file[value[_SHARDED]]
            pieces.append(shard["rows"][max(own.start - shard["start"], 0) : max(own.stop - shard["start"], 0)])
        return torch.cat(pieces)

    return _map(state, own_rows)


def read_sharded_rows(checkpoint: Path, mark: dict[str, int], rows: Tensor) -> Tensor:
    """Return the given `rows` of a tensor that is sharded by class. `mark` is its placeholder in state.pt."""
    names = map(shard_name, range(read_state(checkpoint)["shards"]))
    shards = [read_tensors(checkpoint / name, lazily=True)[mark[_SHARDED]] for name in names]
    found = shards[0]["rows"].new_empty(len(rows), shards[0]["rows"].shape[1])
    for shard in shards:
        places = rows - shard["start"]
        is_here = (places >= 0) & (places < len(shard["rows"]))
        found[is_here] = shard["rows"][places[is_here]]
    return found
