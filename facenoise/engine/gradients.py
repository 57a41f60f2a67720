"""Sums the replicated parameters' gradients over the ranks, while the backward pass is still running.

DDP would average the different shards of the class centres, and trip over a network that sits a round out.
"""

from collections.abc import Callable, Container, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from facenoise.distributed import start_sum, world_size
from facenoise.engine.segments import split_backbone
from facenoise.networks.net import nets_of


class _Bucket:
    """One message: the gradients of `parameters`, which are summed, and then `statistics`, which are averaged."""

    def __init__(self, parameters: Sequence[Tensor], statistics: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.statistics = statistics
        members = [*parameters, *statistics]
        dtype = reduce(torch.promote_types, (member.dtype for member in members))
        self._flat = members[0].new_empty(sum(member.numel() for member in members), dtype=dtype)
        self._averaged = self._flat[sum(parameter.numel() for parameter in parameters) :]
        parts = self._flat.split([member.numel() for member in members])
        # With a gradient's own strides, so that one kernel copies them all.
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
    """There is a bucket for each segment of each backbone, with the parameters that had a gradient one step before.

    A bucket is sent as soon as those have one again. All ranks send the same buckets in the same order, whatever
    order their gradients come in. The last bucket also has all other parameters, and the batch-norm statistics.
    """

    def __init__(self, method: nn.Module, sharded: Container[Tensor]) -> None:
        self._groups = _group_parameters(method, sharded)
        self._norms = [module for module in method.modules() if getattr(module, "running_mean", None) is not None]
        self._buckets: list[_Bucket | None] = [None] * len(self._groups)
        self._group_of = {parameter: index for index, group in enumerate(self._groups) for parameter in group}
        self._hooked: set[Tensor] = set()
        # The state of one backward pass.
        self._awaited: list[set[Tensor]] = []  # For each bucket but the last, the parameters with no gradient yet.
        self._sent = 0  # How many buckets are on their way.
        self._outdated: set[int] = set()  # Those that got a further gradient after that.

    def backward(self, loss: Tensor, *, is_last: bool = True) -> None:
        """Backpropagates the `loss` of a part of the global batch. After the last, all ranks have the sums."""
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
                self._send_as_it_is(index)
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
        """The parameters and the statistics that the bucket needs in this step."""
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

    def _send_as_it_is(self, index: int) -> None:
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
    """The replicated parameters by segment, in about the order that the backward pass reaches them."""
    backbones = dict.fromkeys(net.backbone for net in nets_of(method))  # Two heads may share one.
    segments = [segment for backbone in backbones for segment in split_backbone(backbone)]
    seen: set[Tensor] = set()
    groups: list[list[Tensor]] = []
    for module in [*reversed(segments[1:]), method]:  # The first segment goes with all the rest.
        groups.append([each for each in module.parameters() if each not in seen and each not in sharded])
        seen.update(groups[-1])
    return groups
