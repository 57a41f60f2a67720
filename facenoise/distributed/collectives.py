"""Collectives. Tensors on a GPU go through NCCL, and those on the CPU through gloo, so flags never stall a GPU.

The gradient rule: a collective's backward sums over ranks, and every rank backpropagates loss / world size. Then
a shard's gradient is whole, and a replicated parameter's is whole once it is summed over ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class PeerLost(Exception):
    """A collective failed, because another process has ended."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def own_span(count: int) -> slice:
    """This rank's part of `count` things. The parts differ in size by one at most."""
    return slice(count * rank() // world_size(), count * (rank() + 1) // world_size())


def _call(collective: Callable[..., object], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DataLoader worker" in str(error):
            raise  # Our own fault, which only happened to surface here.
        raise PeerLost(str(error)) from error


def _reduced(tensor: Tensor, operation: Any) -> Tensor:
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    _call(dist.all_reduce, result, operation)
    return result


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _reduced(tensor, dist.ReduceOp.SUM)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _reduced(gradient, dist.ReduceOp.SUM)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        counts = all_sum(len(rows) * (torch.arange(world_size()) == rank())).tolist()
        ctx.own = slice(sum(counts[: rank()]), sum(counts[: rank() + 1]))
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        _call(dist.all_gather, parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _reduced(gradient, dist.ReduceOp.SUM)[ctx.own]


def all_sum(tensor: Tensor) -> Tensor:
    return _AllSum.apply(tensor) if world_size() > 1 else tensor


def all_max(tensor: Tensor) -> Tensor:
    """Passes no gradient."""
    return _reduced(tensor, dist.ReduceOp.MAX) if world_size() > 1 else tensor.detach()


def gather_rows(rows: Tensor) -> Tensor:
    """Every rank's rows, in order of rank. Their numbers may differ."""
    return _GatherRows.apply(rows) if world_size() > 1 else rows


def top_k(block: Tensor, classes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each row's k largest values over all ranks' columns, and their classes. `classes` names this rank's columns."""
    values, columns = block.topk(min(k, block.shape[1]))
    if world_size() == 1:
        return values, classes[columns]
    values, order = gather_rows(values.T).T.topk(k)
    return values, gather_rows(classes[columns].T).T.gather(1, order)


def from_main(tensor: Tensor) -> Tensor:
    """Overwrites `tensor` with rank 0's, and returns it."""
    if world_size() > 1:
        sent = tensor.detach().contiguous()
        _call(dist.broadcast, sent, 0)
        tensor.detach().copy_(sent)
    return tensor


def any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether any rank raised it. All ranks must take the same turn at every fork."""
    return all_max(torch.tensor(flags, dtype=torch.uint8)).bool().tolist()


def barrier() -> None:
    any_rank(False)
