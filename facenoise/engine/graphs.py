"""Replays a whole training step as one CUDA graph, which saves the host from launching each kernel."""

import copy
import gc
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from facenoise.errors import first_line
from facenoise.progress import log

T = TypeVar("T")
Terms = dict[str, Tensor]  # The named scalars that a loss function returns.
# This many steps run before a capture. They compile, let cuDNN choose its kernels, and allocate the optimiser's state.
EAGER_STEPS = 3


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested dataclasses, mappings, tuples and lists."""
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        yield from tensors_in(vars(value))
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, tuple | list):
        for part in value:
            yield from tensors_in(part)


@cache
def rehearsal_stream(device_index: int) -> torch.cuda.Stream:
    """Return the side stream that all rehearsals on a GPU share, since each new stream costs a cuBLAS workspace."""
    return torch.cuda.Stream(device_index)


def rehearse(step: Callable[[], Terms]) -> tuple[Terms, bool]:
    """Take a real step on a side stream, which CUDA graphs require before a capture.

    Returns:
        The step's terms, and whether it made the host wait for the GPU, which capture forbids.
    """
    side = rehearsal_stream(torch.cuda.current_device())
    main = torch.cuda.current_stream()
    mode = torch.cuda.get_sync_debug_mode()
    side.wait_stream(main)
    with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(side):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            terms = step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    main.wait_stream(side)
    return terms, any("called a synchronizing" in str(warning.message) for warning in caught)


def capture(work: Callable[[], T], pool: Any = None) -> tuple[T, Callable[[], None]]:
    """Record `work` as a CUDA graph without running it.

    Graphs that share a memory `pool` must be replayed in the order of their capture.

    Returns:
        The results of `work`, which each replay overwrites, and the function that replays the graph.
    """
    try:
        return _record(work, pool)
    except RuntimeError:
        # A failed capture can leave the random generator in capture mode, in which dropout fails. A trivial successful
        # capture resets it.
        with suppress(RuntimeError):
            _record(lambda: torch.zeros(1, device="cuda"), None)
        raise


def with_one_retry(attempt: Callable[[], T]) -> T:
    """Call `attempt`, which captures graphs, and call it again if it fails.

    Another thread can break a capture by chance. For example, DALI synchronises the device after a batch is freed.
    """
    with suppress(RuntimeError):
        return attempt()
    return attempt()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector. It could destroy an abandoned graph, which CUDA forbids while another is being captured."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _record(work: Callable[[], T], pool: Any) -> tuple[T, Callable[[], None]]:
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    try:
        # Other threads keep using CUDA during the capture: the loader's thread pins memory, and NCCL has a watchdog.
        with _without_garbage_collection(), torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            results = work()
    finally:
        torch.cuda.set_stream(stream)  # PyTorch does not restore the stream if the capture fails.
    return results, graph.replay


class StepGraph:
    """The CUDA graph of the latest kind of step. If a step cannot be captured, it runs eagerly."""

    def __init__(self) -> None:
        self.refused: set[object] = set()  # These kinds of step could not be captured.
        self.replays = 0
        self._key: object = None
        self._steps = 0  # This counts the steps of the latest kind.
        self._reads_on_host = False
        self._inputs: Any = None  # The graph reads its inputs from these tensors.
        self._captured: tuple[Terms, Callable[[], None]] | None = None

    def release(self) -> None:
        """Free the graph and its memory. The next step captures the graph again."""
        self._inputs = None
        self._captured = None

    def run(self, kind: object, step: Callable[[Any], Terms], inputs: Any) -> Terms:
        """Return `step(inputs)`, by replaying a graph if possible.

        Between calls of one `kind`, only the tensors in `inputs` and tensors that are updated in place may change.
        """
        if kind in self.refused:
            return step(inputs)
        key = (kind, [tensor.shape for tensor in tensors_in(inputs)])
        if key != self._key:
            self._key = key
            self._steps = 0
            self.release()
        self._steps += 1
        if self._steps <= EAGER_STEPS:
            terms, self._reads_on_host = rehearse(lambda: step(inputs))
            return terms
        if not self._captured:
            self._capture(kind, step, inputs)
        if not self._captured:
            return step(inputs)

        for held, new in zip(tensors_in(self._inputs), tensors_in(inputs), strict=True):
            held.copy_(new)
        terms, replay = self._captured
        replay()
        self.replays += 1
        return terms

    def _capture(self, kind: object, step: Callable[[Any], Terms], inputs: Any) -> None:
        try:
            if self._reads_on_host:
                raise RuntimeError("it reads a value on the host")
            self._inputs = copy.deepcopy(inputs)
            self._captured = with_one_retry(lambda: capture(lambda: step(self._inputs)))
        except RuntimeError as error:
            if not self.refused:
                log.warning("A step cannot be a CUDA graph, so it runs eagerly: %s", first_line(error))
            self.refused.add(kind)
            self.release()
