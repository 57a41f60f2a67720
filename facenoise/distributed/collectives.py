"""Collectives. Tensors on a GPU go through NCCL, and those on the CPU through gloo, so flags never stall a GPU.

The gradient rule: a collective's backward sums over ranks, and every rank backpropagates loss / world size. Then
a shard's gradient is whole, and a replicated parameter's is whole once it is summed over ranks.
"""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from facenoise.distributed.faults import explain_collective
from facenoise.errors import require

# The side channel may wait for hours. The watchdog, and not this timeout, detects a dead process.
_SIDE_TIMEOUT = timedelta(days=1)
_side_groups: list[dist.ProcessGroup] = []
_alone = threading.Event()


@contextmanager
def alone() -> Iterator[None]:
    """Within this, the process acts as a job of its own, whatever process group it belongs to."""
    was_alone = _alone.is_set()
    _alone.set()
    try:
        yield
    finally:
        if not was_alone:
            _alone.clear()


def _in_group() -> bool:
    return dist.is_initialized() and not _alone.is_set()


def rank() -> int:
    return dist.get_rank() if _in_group() else 0


def world_size() -> int:
    return dist.get_world_size() if _in_group() else 1


def is_main() -> bool:
    return rank() == 0


def own_span(count: int) -> slice:
    """This rank's part of `count` things. The parts differ in size by one at most."""
    return _span(count, rank())


def rank_spans(count: int) -> list[slice]:
    """Every rank's `own_span`, in order."""
    return [_span(count, other) for other in range(world_size())]


def _span(count: int, of_rank: int) -> slice:
    return slice(count * of_rank // world_size(), count * (of_rank + 1) // world_size())


def _reduced(tensor: Tensor, operation: Any) -> Tensor:
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    with explain_collective():
        dist.all_reduce(result, operation)
    return result


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _reduced(tensor, dist.ReduceOp.SUM)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _reduced(gradient, dist.ReduceOp.SUM)


def all_sum(tensor: Tensor) -> Tensor:
    """The sum of all ranks' tensors."""
    return _AllSum.apply(tensor) if world_size() > 1 else tensor


def all_max(tensor: Tensor) -> Tensor:
    """The largest of all ranks' values at each place. It passes no gradient."""
    return _reduced(tensor, dist.ReduceOp.MAX) if world_size() > 1 else tensor.detach()


def start_sum(tensor: Tensor) -> Callable[[], None]:
    """Starts to sum `tensor` over ranks, in place. Call the result before reading it: a GPU's host does not wait."""
    with explain_collective():
        work = dist.all_reduce(tensor, async_op=True)

    def finish() -> None:
        with explain_collective():
            work.wait()

    return finish


def exchange_counts(count: int) -> list[int]:
    """Every rank's `count`. The hosts wait for each other."""
    counts = torch.zeros(world_size(), dtype=torch.long)
    counts[rank()] = count
    return all_sum(counts).tolist()


_find_counts: ContextVar[Callable[[int], list[int]]] = ContextVar("find_counts", default=exchange_counts)


class RowCounts:
    """For the steps of one round. The ranks ask each other until two steps in a row have the same counts."""

    def __init__(self) -> None:
        self._last_step: list[list[int]] | None = None  # For each gather in order, each rank's count.
        self._this_step: list[list[int]] = []
        self._known = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """Wrap each step's forward pass in this."""
        self._this_step = []
        token = _find_counts.set(self._counts)
        try:
            yield
        finally:
            _find_counts.reset(token)
        if not self._known:
            self._known = self._this_step == self._last_step
            self._last_step = self._this_step

    def _counts(self, own: int) -> list[int]:
        position = len(self._this_step)
        if self._known and self._last_step and position < len(self._last_step):
            counts = self._last_step[position]
            require(
                counts[rank()] == own,
                f"The method's loss embeds {own} images where earlier steps embedded {counts[rank()]}. On several "
                "processes, a round's steps must keep their shapes: select samples with weights, not by indexing.",
            )
        else:
            counts = exchange_counts(own)
        self._this_step.append(counts)
        return counts


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int]) -> Tensor:
        first = sum(counts[: rank()])
        ctx.own = slice(first, first + len(rows))
        # NCCL gathers equal sizes in one call, and unequal ones in a call for each rank.
        if len(rows) < max(counts):
            rows = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
        rows = rows.contiguous()
        parts = [torch.empty_like(rows) for _ in counts]
        with explain_collective():
            dist.all_gather(parts, rows)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _reduced(gradient, dist.ReduceOp.SUM)[ctx.own], None


def gather_rows(rows: Tensor, total: int | None = None) -> Tensor:
    """Every rank's rows, in order of rank. Their numbers may differ.

    Give `total` if each rank has its `own_span` of so many rows. That saves asking the others.
    """
    if world_size() == 1:
        return rows
    if total is None:
        return _GatherRows.apply(rows, _find_counts.get()(len(rows)))
    return _GatherRows.apply(rows, [span.stop - span.start for span in rank_spans(total)])


def stack_ranks(tensor: Tensor) -> Tensor:
    """(ranks, ...) every rank's `tensor`. All must have one shape."""
    return gather_rows(tensor[None], world_size())


def gather_json(value: Any) -> list[Any]:
    """Every rank's `value`, which JSON can hold."""
    text = json.dumps(value) + "\n"
    encoded = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return [json.loads(line) for line in gather_rows(encoded).numpy().tobytes().splitlines()]


def merge_top_k(values: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k largest values over all ranks, and their indices, both (B, k).

    `values` and `indices` are this rank's own best: (B, k), or narrower if it has fewer than k candidates.
    """
    if world_size() == 1:
        return values, indices
    missing = (0, k - values.shape[1])
    # Both fit in float64 without rounding, so one message carries them.
    own = torch.stack([F.pad(values.double(), missing, value=-torch.inf), F.pad(indices.double(), missing)])
    all_values, all_indices = torch.cat(list(stack_ranks(own)), dim=2)
    best, order = all_values.topk(k)
    return best.to(values.dtype), all_indices.gather(1, order).long()


def from_main(tensor: Tensor) -> Tensor:
    """Overwrites `tensor` with rank 0's, and returns it."""
    if world_size() > 1:
        sent = tensor.detach().contiguous()
        with explain_collective():
            dist.broadcast(sent, 0)
        tensor.detach().copy_(sent)
    return tensor


def any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether any rank raised it. All ranks must take the same turn at every fork."""
    return all_max(torch.tensor(flags, dtype=torch.uint8)).bool().tolist()


def barrier() -> None:
    any_rank(False)


@contextmanager
def side_channel() -> Iterator[None]:
    """Opens the group. All ranks do so at once, when they have joined the job."""
    group = dist.new_group(backend="gloo", timeout=_SIDE_TIMEOUT)
    assert isinstance(group, dist.ProcessGroup)  # Only a rank that is left out of a group gets something else.
    _side_groups.append(group)
    try:
        yield
    finally:
        _side_groups.pop()


def side_max(numbers: Sequence[int]) -> list[int]:
    """The largest of all ranks' numbers at each place. Only one thread at a time may call this."""
    result = torch.tensor(numbers, dtype=torch.long)
    if world_size() > 1:
        with explain_collective():
            dist.all_reduce(result, dist.ReduceOp.MAX, group=_side_groups[-1])
    return result.tolist()
