"""Sums the gradients of the replicated parameters over the ranks, while the backward pass is still running.

PyTorch's DDP does not fit here. It would average the different shards of the class centres, and it would fail on a
network that a round does not train.
"""

from collections.abc import Callable, Container, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from facenoise.distributed import start_sum, world_size
from facenoise.engine.segments import split_backbone
from facenoise.networks.net import nets_of


class _Bucket:
    """One message between ranks, with the gradients of `parameters` to sum and the `statistics` to average."""

    def __init__(self, parameters: Sequence[Tensor], statistics: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.statistics = statistics
        members = [*parameters, *statistics]
        dtype = reduce(torch.promote_types, (member.dtype for member in members))
        self._flat = members[0].new_empty(sum(member.numel() for member in members), dtype=dtype)
        self._averaged = self._flat[sum(parameter.numel() for parameter in parameters) :]
        parts = self._flat.split([member.numel() for member in members])
        # Each view has the strides of its gradient, so that one kernel can copy all the gradients.
        self._views = [
            part.as_strided(member.shape, torch.empty_like(member, device="meta").stride())
            for part, member in zip(parts, members, strict=True)
        ]
        self.wait: Callable[[], None] = lambda: None

    def holds(self, parameters: Sequence[Tensor], statistics: Sequence[Tensor]) -> bool:
        return list(map(id, [*self.parameters, *self.statistics])) == list(map(id, [*parameters, *statistics]))

    def _tensors(self) -> list[Tensor]:
        return [*(parameter.grad for parameter in self.parameters if parameter.grad is not None), *self.statistics]

    @torch.no_grad()
    def start(self) -> None:
        torch._foreach_copy_(self._views, self._tensors())
        if self.statistics:
            self._averaged.div_(world_size())
        self.wait = start_sum(self._flat)

    @torch.no_grad()
    def finish(self) -> None:
        self.wait()
        torch._foreach_copy_(self._tensors(), self._views)


class GradientSums:
    """Runs the backward pass, and sums its gradients over the ranks in buckets.

    Each segment of each backbone has a bucket, with the parameters that had a gradient in the previous step. A bucket
    is sent as soon as all these parameters have a new gradient. All ranks send the same buckets in the same order,
    whatever the order in which their gradients arrive. The last bucket also holds all remaining parameters, and the
    batch-norm statistics.
    """

    def __init__(self, method: nn.Module, sharded: Container[Tensor]) -> None:
        self._groups = _group_parameters(method, sharded)
        self._norms = [module for module in method.modules() if getattr(module, "running_mean", None) is not None]
        self._buckets: list[_Bucket | None] = [None] * len(self._groups)
        self._group_of = {parameter: index for index, group in enumerate(self._groups) for parameter in group}
        self._hooked: set[Tensor] = set()
        # The attributes below are the state of one backward pass.
        # For each bucket except the last, this holds the parameters that have no gradient yet.
        self._awaited: list[set[Tensor]] = []
        self._sent = 0  # This many buckets have been sent.
        self._outdated: set[int] = set()  # These buckets received a further gradient after they were sent.

    def backward(self, loss: Tensor, *, is_last: bool = True) -> None:
        """Backpropagate the `loss` of one part of the global batch. After the last part, all ranks have the sums."""
        if world_size() == 1:
            loss.backward()
            return
        if not is_last:
            (loss / world_size()).backward()
            return
        self._awaited = [set(bucket.parameters if bucket else ()) for bucket in self._buckets[:-1]]
        self._sent = 0
        self._outdated = set()
        try:
            (loss / world_size()).backward()
        finally:
            self._awaited = []
        for index in range(len(self._groups)):
            if index >= self._sent or index in self._outdated or not self._is_current(index):
                self._rebuild_and_send(index)
        for bucket in filter(None, self._buckets):
            bucket.finish()

    def _on_gradient(self, parameter: Tensor) -> None:
        index = self._group_of[parameter]
        if index >= len(self._awaited):
            return
        if index < self._sent:
            self._outdated.add(index)
        self._awaited[index].discard(parameter)
        while self._sent < len(self._awaited) and not self._awaited[self._sent]:
            if bucket := self._buckets[self._sent]:
                bucket.start()
            self._sent += 1

    def _contents(self, index: int) -> tuple[list[Tensor], list[Tensor]]:
        """Return the parameters and the statistics that bucket `index` must carry in this step."""
        parameters = [parameter for parameter in self._groups[index] if parameter.grad is not None]
        if index < len(self._groups) - 1:
            return parameters, []
        return parameters, [
            buffer for norm in self._norms if norm.training for buffer in norm.buffers() if buffer.dim()
        ]

    def _is_current(self, index: int) -> bool:
        bucket = self._buckets[index]
        parameters, statistics = self._contents(index)
        return bucket.holds(parameters, statistics) if bucket else not (parameters or statistics)

    def _rebuild_and_send(self, index: int) -> None:
        """Send bucket `index` now. Rebuild it first if this step gave other parameters a gradient."""
        if index < self._sent and (outdated := self._buckets[index]):
            outdated.wait()
        if not self._is_current(index):
            parameters, statistics = self._contents(index)
            self._buckets[index] = _Bucket(parameters, statistics) if parameters or statistics else None
            for parameter in set(parameters) - self._hooked:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)
                self._hooked.add(parameter)
        if bucket := self._buckets[index]:
            bucket.start()


def _group_parameters(method: nn.Module, sharded: Container[Tensor]) -> list[list[Tensor]]:
    """Group the replicated parameters by segment, roughly in the order in which the backward pass reaches them."""
    backbones = dict.fromkeys(net.backbone for net in nets_of(method))  # Two heads may share a backbone.
    segments = [segment for backbone in backbones for segment in split_backbone(backbone)]
    seen: set[Tensor] = set()
    groups: list[list[Tensor]] = []
    for module in [*reversed(segments[1:]), method]:  # The last group has the first segment and all the rest.
        groups.append([each for each in module.parameters() if each not in seen and each not in sharded])
        seen.update(groups[-1])
    return groups
