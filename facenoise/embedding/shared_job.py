"""The set-up that the commands which embed a data set share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from facenoise.data.loading.loader import explain_dead_workers
from facenoise.distributed import alone, is_main, job
from facenoise.errors import explain_memory, require
from facenoise.files import is_writable, require_new

_MEMORY_CURE = "Close other programs, or use a larger machine. CUDA_VISIBLE_DEVICES= keeps the work off the GPU."


@contextmanager
def shared_job(device: torch.device, *, distributed: bool) -> Iterator[None]:
    """Join torchrun's processes if `distributed`, and turn a lack of memory or a dead loader into a `UserError`."""
    with job(device) if distributed else alone(), explain_memory(_MEMORY_CURE), explain_dead_workers():
        yield


def scratch_beside(out: Path) -> Path | None:
    """Check that rank 0 can write the new `out`, and return a folder beside it for temporary files (None elsewhere)."""
    if not is_main():
        return None
    require_new(out)
    folder = out.resolve() if out.is_dir() else out.resolve().parent
    require(is_writable(folder), f"Cannot write to {folder}. Choose another place for {out.name}.")
    return folder
