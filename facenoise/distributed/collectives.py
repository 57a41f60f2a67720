"""Collectives: the operations that all ranks of a job perform together.

Tensors on a GPU go through NCCL. Tensors on the CPU go through gloo, so that exchanging a flag never stalls a GPU.

Gradients follow one rule: a collective's backward pass sums over the ranks, and every rank backpropagates loss / world
size. The gradient of a shard is then complete. The gradient of a replicated parameter is complete once it is summed
over the ranks.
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

# The side channel may wait for hours. Our watchdog.py, and not this timeout, detects a dead process.
_SIDE_TIMEOUT = timedelta(days=1)
_side_groups: list[dist.ProcessGroup] = []
_alone = threading.Event()


@contextmanager
def alone() -> Iterator[None]:
    """Make this process act as a single-process job in this context, even if it belongs to a process group."""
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
    """Return this rank's part of `count` items. The ranks' parts differ in size by at most one."""
    return _span(count, rank())


def rank_spans(count: int) -> list[slice]:
    """Return every rank's `own_span`, in order of rank."""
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
    """Return the sum of all ranks' tensors."""
    return _AllSum.apply(tensor) if world_size() > 1 else tensor


def all_max(tensor: Tensor) -> Tensor:
    """Return the element-wise maximum of all ranks' tensors. No gradient flows through it."""
    return _reduced(tensor, dist.ReduceOp.MAX) if world_size() > 1 else tensor.detach()


def start_sum(tensor: Tensor) -> Callable[[], None]:
    """Start to sum `tensor` over the ranks, in place.

    Returns:
        A function to call before `tensor` is read. For a tensor on a GPU, it makes the GPU wait, and not the host.
    """
    with explain_collective():
        work = dist.all_reduce(tensor, async_op=True)

    def finish() -> None:
        with explain_collective():
            work.wait()

    return finish


def exchange_counts(count: int) -> list[int]:
    """Return every rank's `count`. The hosts wait for each other."""
    counts = torch.zeros(world_size(), dtype=torch.long)
    counts[rank()] = count
    return all_sum(counts).tolist()


_find_counts: ContextVar[Callable[[int], list[int]]] = ContextVar("find_counts", default=exchange_counts)


class RowCounts:
    """A cache of how many rows each rank contributes to each gather in the steps of one round.

    The ranks exchange their counts until two consecutive steps have the same counts. Later steps skip the exchange.
    """

    def __init__(self) -> None:
        # For each gather of the previous step, this holds every rank's count.
        self._last_step: list[list[int]] | None = None
        self._this_step: list[list[int]] = []
        self._known = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """Make `gather_rows` use this cache. Wrap each step's forward pass in this context."""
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
        # Pad the rows, because NCCL gathers equal sizes in one call, but unequal sizes in one call for each rank.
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
    """Return the rows of all ranks, concatenated in order of rank.

    Args:
        rows: This rank's rows. The ranks may have different numbers of rows.
        total: The number of rows over all ranks, if each rank has its `own_span` of them. This avoids a message.
    """
    if world_size() == 1:
        return rows
    if total is None:
        return _GatherRows.apply(rows, _find_counts.get()(len(rows)))
    return _GatherRows.apply(rows, [span.stop - span.start for span in rank_spans(total)])


def stack_ranks(tensor: Tensor) -> Tensor:
    """Return every rank's `tensor`, stacked as (ranks, ...). The tensors must all have the same shape."""
    return gather_rows(tensor[None], world_size())


def gather_json(value: Any) -> list[Any]:
    """Return every rank's `value`, which must be serialisable as JSON."""
    text = json.dumps(value) + "\n"
    encoded = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return [json.loads(line) for line in gather_rows(encoded).numpy().tobytes().splitlines()]


def merge_top_k(values: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each row's k largest values over all ranks, and their indices, both (B, k).

    `values` and `indices` are this rank's best candidates. They are (B, k), or narrower if the rank has fewer than k.
    """
    if world_size() == 1:
        return values, indices
    missing = (0, k - values.shape[1])
    # Values and indices fit in float64 without rounding, so one message carries both.
    own = torch.stack([F.pad(values.double(), missing, value=-torch.inf), F.pad(indices.double(), missing)])
    all_values, all_indices = torch.cat(list(stack_ranks(own)), dim=2)
    best, order = all_values.topk(k)
    return best.to(values.dtype), all_indices.gather(1, order).long()


def from_main(tensor: Tensor) -> Tensor:
    """Overwrite `tensor` with rank 0's values, and return it."""
    if world_size() > 1:
        sent = tensor.detach().contiguous()
        with explain_collective():
            dist.broadcast(sent, 0)
        tensor.detach().copy_(sent)
    return tensor


def any_rank(*flags: bool) -> list[bool]:
    """Return for each flag whether any rank set it. Use this to make all ranks take the same branch."""
    return all_max(torch.tensor(flags, dtype=torch.uint8)).bool().tolist()


def barrier() -> None:
    """Wait until all ranks have called this."""
    any_rank(False)


@contextmanager
def side_channel() -> Iterator[None]:
    """Open a second gloo group for `side_max`. All ranks must do this together, after they have joined the job.

    The group carries messages that are out of step with training, or that may take hours to arrive. The thread that
    writes checkpoints uses it while training continues. Later, the ranks wait on it during an audit's searches.
    """
    group = dist.new_group(backend="gloo", timeout=_SIDE_TIMEOUT)
    assert isinstance(group, dist.ProcessGroup)  # Only a rank outside the new group gets another type.
    _side_groups.append(group)
    try:
        yield
    finally:
        _side_groups.pop()


def side_max(numbers: Sequence[int]) -> list[int]:
    """Return the element-wise maximum of all ranks' numbers, through the side channel.

    Only one thread at a time may call this.
    """
    result = torch.tensor(numbers, dtype=torch.long)
    if world_size() > 1:
        with explain_collective():
            dist.all_reduce(result, dist.ReduceOp.MAX, group=_side_groups[-1])
    return result.tolist()
