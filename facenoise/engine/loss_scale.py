"""Loss scaling for fp16, in which small gradients would round to 0. It runs on the device, so it can be in a graph."""

from collections.abc import Container

import torch
from torch import Tensor, nn

_FIRST_SCALE = 2.0**16
_GROWS_AFTER = 100  # The scale doubles after this many steps without an overflow, as in arcface_torch.


class LossScale(nn.Module):
    """The factor that multiplies the loss. It halves at each overflow, and doubles after enough steps without one."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.tensor(_FIRST_SCALE))
        self.good_steps = nn.Buffer(torch.tensor(0))

    @torch.no_grad()
    def unscale(self, optimiser: torch.optim.Optimizer, sharded: Container[Tensor]) -> Tensor:
        """Divide the gradients by the scale, and update the scale. Return 1 if they overflowed, and otherwise 0.

        Only the replicated gradients are checked, so that all ranks agree. The `sharded` parameters belong to the head,
        which computes in fp32.
        """
        parameters = [each for group in optimiser.param_groups for each in group["params"] if each.grad is not None]
        torch._foreach_div_([parameter.grad for parameter in parameters], self.scale)
        replicated = [parameter.grad for parameter in parameters if parameter not in sharded]
        is_finite = nn.utils.get_total_norm(replicated).to(self.scale.device).isfinite()

        self.good_steps.copy_((self.good_steps + 1) * is_finite % _GROWS_AFTER)
        growth = torch.where(self.good_steps == 0, 2.0, 1.0)
        self.scale.mul_(torch.where(is_finite, growth, 0.5))
        return (~is_finite).float()
