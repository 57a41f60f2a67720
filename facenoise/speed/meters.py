"""Measures time and memory, on a CPU or a GPU."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from statistics import median
from typing import Any

import torch
from torch import Tensor

from facenoise.devices import peak_memory

Work = Callable[[], object]


def seconds(work: Work, device: torch.device, times: int = 1) -> float:
    """Return the mean seconds of `times` calls. As in training, the host does not wait for a GPU between calls."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(times):
        work()
    wait()
    return (time.perf_counter() - start) / times


def in_turn(works: list[Work], device: torch.device, turns: int, times: int = 1) -> list[float]:
    """Return the median seconds of each of `works`. They take turns, so that a busy machine slows them equally."""
    timings = [[seconds(work, device, times) for work in works] for _ in range(turns)]
    return [median(column) for column in zip(*timings, strict=True)]


def peak_bytes(work: Work, device: torch.device, held: Iterable[Tensor]) -> int:
    """Return the peak bytes that `work` allocates, plus the bytes of the tensors that are `held` throughout."""
    resident = sum(tensor.nbytes for tensor in held)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return resident + torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # This silences the profiler's log.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    assert profile.kineto_results
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return resident + max(accumulate((size for _, size in events), initial=0))


def with_peaks(rows: Iterable[dict[str, Any]], device: torch.device) -> Iterator[dict[str, Any]]:
    """Add to each row the peak memory: of the GPU's tensors during that row, or of the whole CPU process so far."""
    reset = torch.cuda.reset_peak_memory_stats if device.type == "cuda" else lambda: None
    reset()
    for row in rows:
        yield row | {"peak_memory_mb": peak_memory(device) / 1e6}
        reset()
