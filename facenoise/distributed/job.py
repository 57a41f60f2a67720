"""Joins the processes that torchrun started, and ends them together."""

import logging
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from facenoise.distributed.collectives import PeerLost, barrier
from facenoise.distributed.watchdog import RESUME, Watchdog
from facenoise.errors import Stopped, UserError, describe, require
from facenoise.progress import log

# Long enough for one rank's first scan of a large set. The watchdog is what notices a death.
_TIMEOUT = timedelta(hours=2)
_JOIN_TIMEOUT = timedelta(minutes=10)


@contextmanager
def job(device: torch.device) -> Iterator[None]:
    """Does nothing outside torchrun, or inside another job."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        local, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        require(local < count, f"This machine has {count} GPUs. Give torchrun --nproc-per-node {count} or fewer.")
        torch.cuda.set_device(local)
    store, rank, world_size = next(dist.rendezvous("env://", timeout=_JOIN_TIMEOUT))
    store = dist.PrefixStore(_agree_on_name(store, rank, world_size), store)
    watchdog, level = Watchdog(store.clone(), rank, world_size), log.level  # type: ignore[attr-defined, unused-ignore]
    try:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_TIMEOUT)
        if rank:
            log.setLevel(logging.ERROR)
        yield
        barrier()
    except PeerLost as error:
        lost = f"Rank {rank} lost another process, which was killed or whose machine died ({str(error)[-120:]})."
        raise UserError(f"{watchdog.cause() or lost} {RESUME}") from None
    except Stopped:
        raise
    except Exception as error:
        watchdog.announce(f"Rank {rank} failed: {describe(error)}")
        raise
    finally:
        watchdog.stop()
        log.setLevel(level)
    dist.destroy_process_group()


def _agree_on_name(store: dist.Store, rank: int, world_size: int) -> str:
    """A name for this attempt's keys. torchrun's store outlives a restart, with the addresses of the dead in it.

    Its restart count will not do, as it can differ between machines. So each rank asks under a new name, and rank 0
    answers whatever it finds until all have replied.
    """
    name, deadline = uuid.uuid4().hex, time.monotonic() + _JOIN_TIMEOUT.total_seconds()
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
        time.sleep(0.05)
    return name
