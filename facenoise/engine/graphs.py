"""Replays a whole training step as one CUDA graph, which spares the host some thousand kernel launches."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from facenoise.progress import log

Terms = dict[str, Tensor]
EAGER_STEPS = 3  # They compile, let cuDNN choose its kernels, and allocate the optimiser's state.


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value) or isinstance(value, Mapping | tuple | list):
        parts = vars(value) if is_dataclass(value) else value
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from tensors_in(part)


def rehearse(step: Callable[[], Terms]) -> tuple[Terms, bool]:
    """A real step on a side stream, as capture requires; and whether it made the host wait, which capture forbids."""
    side, main, mode = torch.cuda.Stream(), torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()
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


def capture(step: Callable[[], Terms]) -> tuple[Terms, Callable[[], None]]:
    """Records `step` without running it. Returns its results, which each replay overwrites, and the replay."""
    graph = torch.cuda.CUDAGraph()
    # The loader's pinning thread goes on using CUDA meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        terms = step()
    return terms, graph.replay


class StepGraph:
    """Holds one graph, for the latest kind of step. Whatever goes wrong, the step still runs, eagerly."""

    def __init__(self) -> None:
        self._key: object = None
        self.refused: set[object] = set()
        self._forget()

    def _forget(self) -> None:
        self._calls, self._waits, self._inputs = 0, False, None
        self._captured: tuple[Terms, Callable[[], None]] | None = None

    def run(self, kind: object, step: Callable[[Any], Terms], inputs: Any) -> Terms:
        """`step` may depend on nothing that changes but the tensors in `inputs`, and others updated in place."""
        if kind in self.refused:
            return step(inputs)
        if (key := (kind, [tensor.shape for tensor in tensors_in(inputs)])) != self._key:
            self._key = key
            self._forget()
        self._calls += 1
        if self._calls <= EAGER_STEPS:
            terms, self._waits = rehearse(lambda: step(inputs))
            return terms
        if not self._captured:
            try:
                if self._waits:
                    raise RuntimeError("it reads a value on the host")
                self._inputs = copy.deepcopy(inputs)
                self._captured = capture(lambda: step(self._inputs))
            except RuntimeError as error:
                if not self.refused:
                    log.warning("A step cannot be a CUDA graph, so it runs eagerly: %s", str(error).split("\n")[0])
                self.refused.add(kind)
                self._forget()
                return step(inputs)
        for held, new in zip(tensors_in(self._inputs), tensors_in(inputs), strict=True):
            held.copy_(new)
        terms, replay = self._captured
        replay()
        return terms

    @property
    def is_captured(self) -> bool:
        return self._captured is not None
