"""Which of a method's tensors are sharded across the ranks, and which are copies. Only class centres are sharded."""

from typing import Any

import torch
from torch import Tensor, nn

from facenoise.distributed import from_main
from facenoise.engine.checkpoint import Shard
from facenoise.networks.head import ShardedHead


class Replicas:
    def __init__(self, method: nn.Module) -> None:
        self.method = method
        # By the name that their centres have in the `state_dict`.
        self.heads = {f"{name}.centres": head for name, head in method.named_modules() if isinstance(head, ShardedHead)}
        self.sharded: dict[Tensor, int] = {head.centres: head.classes for head in self.heads.values()}

    def after_prepare(self) -> None:
        """Copies rank 0's state to the others. Each computed the same, but a GPU's sums differ in their last bits."""
        for name, tensor in self.method.state_dict().items():
            if name not in self.heads:
                from_main(tensor)

    def mark_weights(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        """The method's `state_dict`, with its shards marked for a checkpoint."""
        return weights | {name: Shard(weights[name], head.classes) for name, head in self.heads.items()}

    def mark_optimiser(self, optimiser: torch.optim.Optimizer) -> dict[str, Any]:
        """The optimiser's `state_dict`, with the momentum of sharded parameters marked likewise."""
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
