"""One optimisation step, and the optimiser that takes it."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from facenoise.distributed import rank, world_size
from facenoise.engine.replicas import Replicas
from facenoise.models.net import Net
from facenoise.plugin import Batch, Optim, Round


class Stepper:
    def __init__(self, replicas: Replicas, clip: float) -> None:
        self.replicas, self.method, self.clip = replicas, replicas.method, clip
        self._live: tuple[str, torch.optim.Optimizer] | None = None

    def begin(self, optim: Optim) -> torch.optim.Optimizer:
        """Puts a round's modules in train mode, and builds its optimiser unless the last round had the same."""
        self.method.eval()
        for module in optim.modules:
            module.train()
        if not self._live or self._live[0] != optim.name:
            self._live = optim.name, optim.build(nn.ModuleList(optim.modules).parameters())
        return self._live[1]

    def step(self, round_: Round, batch: Batch, lr: float, seed: int) -> dict[str, Tensor]:
        assert self._live
        optimiser = self._live[1]
        for group in optimiser.param_groups:
            group["lr"] = lr
        torch.manual_seed(seed + rank())  # For dropout.
        with ExitStack() as stack:
            for head in self.replicas.heads.values():
                stack.enter_context(head.step(batch.labels, seed))
            terms = round_.loss(batch)
        (terms["loss"] / world_size()).backward()
        self.replicas.after_backward()
        for net in self.method.children():
            if self.clip and isinstance(net, Net) and net.training:
                nn.utils.clip_grad_norm_(net.backbone.parameters(), self.clip)
        optimiser.step()
        self.method.zero_grad()
        return terms

    def state(self) -> dict[str, Any] | None:
        return self._live and {"name": self._live[0], "state": self.replicas.mark_optimiser(self._live[1])}

    def restore(self, saved: dict[str, Any] | None, optim: Optim) -> None:
        """`optim` is the coming round's. Another optimiser's state is of no more use."""
        if saved and saved["name"] == optim.name:
            self.begin(optim).load_state_dict(saved["state"])
