"""Tells a method's sharded tensors from its replicated tensors. Only the class centres are sharded across ranks."""

from typing import Any

import torch
from torch import Tensor, nn

from facenoise.distributed import from_main
from facenoise.engine.checkpoint import Shard
from facenoise.networks.head import ShardedHead


class Replicas:
    """The layout of a method's tensors across the ranks."""

    def __init__(self, method: nn.Module) -> None:
        self.method = method
        # Each head is stored under the name that its centres have in the `state_dict`.
        self.heads = {f"{name}.centres": head for name, head in method.named_modules() if isinstance(head, ShardedHead)}
        self.sharded: dict[Tensor, int] = {head.centres: head.classes for head in self.heads.values()}

    def after_prepare(self) -> None:
        """Copy rank 0's replicated state to the other ranks.

        All ranks computed the same values, but sums on a GPU can differ in their last bits.
        """
        for name, tensor in self.method.state_dict().items():
            if name not in self.heads:
                from_main(tensor)

    def mark_weights(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        """Return the method's `state_dict` with each sharded tensor wrapped in a `Shard`, for a checkpoint."""
        return weights | {name: Shard(weights[name], head.classes) for name, head in self.heads.items()}

    def mark_optimiser(self, optimiser: torch.optim.Optimizer) -> dict[str, Any]:
        """Return the optimiser's `state_dict` with the momentum of each sharded parameter wrapped in a `Shard`."""
        saved = optimiser.state_dict()
        parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]

        def mark(parameter: Tensor, value: Any) -> Any:
            is_sharded = parameter in self.sharded and getattr(value, "shape", None) == parameter.shape
            return Shard(value, self.sharded[parameter]) if is_sharded else value

        state = {
            index: {name: mark(parameters[index], value) for name, value in values.items()}
            for index, values in saved["state"].items()
        }
        return saved | {"state": state}
