"""Finds and reads checkpoints. They hold tensors and plain values only, so loading one runs no code.

A checkpoint is a numbered folder. state.pt has what all ranks share, and each rank adds a file with its rows of
every tensor that is sharded by class. `engine/checkpoint.py` writes them.
"""

from pathlib import Path
from typing import Any

from facenoise.distributed import any_rank, rank, world_size
from facenoise.errors import UserError
from facenoise.files import check_format
from facenoise.progress import log
from facenoise.weights.model_files import is_whole_archive, read_tensors, require_model_content

CHECKPOINTS = "checkpoints"  # The name of the checkpoints' folder inside a run folder.
STATE = "state.pt"
# Format 1 has other names for some of the methods' buffers. `Method.former_names` translates them.
CHECKPOINT_FORMAT = 2


def shard_name(index: int) -> str:
    """Return the name of the file that the rank `index` writes."""
    return f"shard-{index}.pt"


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints in `folder`, oldest first."""
    numbered = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name))


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Return the state that all ranks share. `checkpoint` is the folder, or its state.pt."""
    path = checkpoint / STATE if checkpoint.is_dir() else checkpoint
    state = read_tensors(path)
    check_format(state, path, CHECKPOINT_FORMAT)
    return state


def latest_whole(folder: Path, *, with_head: bool = True) -> Path | None:
    """Return the latest undamaged checkpoint in `folder`, or None if the folder has no checkpoints.

    All ranks call this, and share the checking. Without `with_head`, only state.pt is checked.

    Raises:
        UserError: If there are checkpoints, and all are damaged.
    """
    checkpoints = list_checkpoints(folder)
    for checkpoint in reversed(checkpoints):
        whole = is_whole_archive(checkpoint / STATE)
        if whole and with_head:
            indices = range(rank(), read_state(checkpoint)["shards"], world_size())
            whole = all(is_whole_archive(checkpoint / shard_name(index)) for index in indices)
        (damaged,) = any_rank(not whole)
        if not damaged:
            if checkpoint != checkpoints[-1]:
                log.warning("%s is damaged. Falling back to %s.", checkpoints[-1], checkpoint)
            return checkpoint
    if checkpoints:
        for file in checkpoints[-1].glob("*.pt"):
            require_model_content(file)  # A run that was cloned without Git LFS is not damaged.
        raise UserError(f"Every checkpoint in {folder} is damaged. Restore one from a copy, or start a new run.")
    return None
