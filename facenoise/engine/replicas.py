"""Keeps the ranks' copies of a method in step. Class centres are sharded; all else is replicated.

DDP would average different shards, and trip over a network that sits a round out.
"""

from typing import Any

import torch
from torch import Tensor, nn

from facenoise.distributed import all_sum, from_main, world_size
from facenoise.engine.checkpoint import Shard
from facenoise.models.head import ShardedHead


class Replicas:
    def __init__(self, method: nn.Module) -> None:
        self.method = method
        self.heads = {f"{name}.centres": head for name, head in method.named_modules() if isinstance(head, ShardedHead)}
        self._classes = {head.centres: head.classes for head in self.heads.values()}
        self._parameters = [parameter for parameter in method.parameters() if parameter not in self._classes]
        self._norms = [module for module in method.modules() if getattr(module, "running_mean", None) is not None]

    @torch.no_grad()
    def after_backward(self) -> None:
        """Sums the gradients and averages the batch-norm statistics, in one message."""
        if world_size() == 1:
            return
        statistics = [buffer for norm in self._norms if norm.training for buffer in norm.buffers() if buffer.dim()]
        tensors = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        tensors += [buffer.div_(world_size()) for buffer in statistics]
        if tensors:
            total = all_sum(torch.cat([tensor.flatten() for tensor in tensors]))
            for tensor, part in zip(tensors, total.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def after_prepare(self) -> None:
        """Every rank has computed the same state, but a GPU's sums differ in their last bits."""
        for name, tensor in self.method.state_dict().items():
            if name not in self.heads:
                from_main(tensor)

    def mark_weights(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        """The method's `state_dict`, with its shards marked for a checkpoint."""
        return weights | {name: Shard(weights[name], head.classes) for name, head in self.heads.items()}

    def mark_optimiser(self, optimiser: torch.optim.Optimizer) -> dict[str, Any]:
        saved = optimiser.state_dict()
        parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]

        def mark(parameter: nn.Parameter, value: Any) -> Any:
            sharded = parameter in self._classes and getattr(value, "shape", None) == parameter.shape
            return Shard(value, self._classes[parameter]) if sharded else value

        state = {
            i: {key: mark(parameters[i], value) for key, value in slots.items()} for i, slots in saved["state"].items()
        }
        return saved | {"state": state}
