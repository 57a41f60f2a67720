"""Joins the processes that torchrun started, and ends them together."""

import logging
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from facenoise.distributed.collectives import barrier, side_channel
from facenoise.distributed.faults import PeerLost, cannot_connect
from facenoise.distributed.watchdog import RESUME, Watchdog
from facenoise.errors import UserError, describe, require
from facenoise.progress import log

# This allows for one rank's first scan of a large set. The watchdog, and not this timeout, detects a dead process.
_TIMEOUT = timedelta(hours=2)
_JOIN_TIMEOUT = timedelta(minutes=10)
_POLL_SECONDS = 0.05


def under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def claim_gpu() -> None:
    """Make "cuda" refer to the GPU that belongs to this process."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    count = torch.cuda.device_count()
    require(local_rank < count, f"This machine has {count} GPUs. Give torchrun --nproc-per-node {count} or fewer.")
    torch.cuda.set_device(local_rank)


@contextmanager
def job(device: torch.device) -> Iterator[None]:
    """Join the processes that torchrun started into one job for this context. Outside torchrun, do nothing.

    Only rank 0 logs. If any rank fails, the others end with its message.
    """
    if dist.is_initialized():  # An outer job or the caller's code has already joined the processes.
        with side_channel():
            yield
        return
    if not under_torchrun():
        yield
        return
    if device.type == "cuda":
        claim_gpu()
    store, rank, world_size = next(dist.rendezvous("env://", timeout=_JOIN_TIMEOUT))
    store = dist.PrefixStore(_agree_on_name(store, rank, world_size), store)
    with _ending_together(store, rank, world_size), ExitStack() as stack:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        try:  # gloo connects now, and NCCL at its first collective.
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_TIMEOUT)
            stack.enter_context(side_channel())
        except RuntimeError as error:
            if "nccl" in str(error).lower():
                raise UserError(f"NCCL cannot start: {error} `facenoise doctor` checks the installation.") from None
            raise UserError(cannot_connect(error)) from None
        if rank:
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield
        barrier()
    dist.destroy_process_group()


@contextmanager
def _ending_together(store: dist.Store, rank: int, world_size: int) -> Iterator[None]:
    """Tell the other ranks why this rank failed, or report why another rank failed."""
    watchdog = Watchdog(store.clone(), rank, world_size)  # type: ignore[attr-defined, unused-ignore]
    try:
        yield
    except PeerLost as error:
        lost = f"Rank {rank} lost another process, which was killed or whose machine died ({str(error)[-120:]})."
        raise UserError(f"{watchdog.cause() or lost} {RESUME}") from None
    except Exception as error:
        watchdog.announce(f"Rank {rank} failed: {describe(error)}")
        raise
    finally:
        watchdog.stop()


def _agree_on_name(store: dist.Store, rank: int, world_size: int) -> str:
    """Return a prefix for this attempt's keys in torchrun's store, which is the same on all ranks.

    The store outlives a restart, and still holds the addresses of the dead processes. torchrun's restart count cannot
    be the prefix, because it can differ between machines. So each rank posts a request under a new random name, and
    rank 0 answers every request with its prefix until all ranks have confirmed.
    """
    name = uuid.uuid4().hex
    deadline = time.monotonic() + _JOIN_TIMEOUT.total_seconds()
    if rank:
        store.set(f"facenoise/ask/{rank}", name)
        name = store.get(f"facenoise/answer/{name}").decode()
        store.add(f"{name}/joined", 1)
        return name
    while store.add(f"{name}/joined", 0) < world_size - 1:
        require(time.monotonic() < deadline, "Not every process of the job has started. See the other machines' logs.")
        for key in (f"facenoise/ask/{other}" for other in range(1, world_size)):
            if store.check([key]):
                store.set(f"facenoise/answer/{store.get(key).decode()}", name)
        time.sleep(_POLL_SECONDS)
    return name
