"""One optimisation step, and the optimisers that take it."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from facenoise.devices import fast_kernels
from facenoise.distributed import rank, world_size
from facenoise.engine.compiling import Compiler, Loss
from facenoise.engine.graphs import StepGraph
from facenoise.engine.replicas import Replicas
from facenoise.models.head import Sample
from facenoise.models.net import Net
from facenoise.plugin import Batch, Method, Optim, Round
from facenoise.recipe import Recipe


class Stepper:
    def __init__(self, method: Method, recipe: Recipe) -> None:
        self.method, self.replicas, self.clip = method, Replicas(method), recipe.schedule.clip
        self.compiler, self._lr = (
            Compiler(method, recipe.runtime.compile),
            method.setup.labels.new_zeros((), dtype=torch.float),
        )
        self.graph = StepGraph() if recipe.runtime.graph and self._lr.is_cuda and world_size() == 1 else None
        self._optimisers: dict[str, torch.optim.Optimizer] = {}

    def begin(self, optim: Optim) -> torch.optim.Optimizer:
        """Puts a round's modules in train mode, and builds its optimiser unless an earlier round had the same."""
        self.method.eval()
        for module in optim.modules:
            module.train()
        if optim.name not in self._optimisers:
            self._optimisers[optim.name] = live = optim.build(nn.ModuleList(optim.modules).parameters())
            # Fused SGD wants momentum for all of its parameters or none, and some get their first gradient late.
            for group in live.param_groups if isinstance(live, torch.optim.SGD) else ():
                for parameter in group["params"] if group["momentum"] else ():
                    live.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return self._optimisers[optim.name]

    def keep_only(self, rounds: Sequence[Round]) -> None:
        """Frees the optimisers that none of `rounds` uses."""
        names = {round_.optim.name for round_ in rounds if round_.optim}
        self._optimisers = {name: live for name, live in self._optimisers.items() if name in names}

    def step(self, round_: Round, batch: Batch, lr: float, seed: int) -> dict[str, Tensor]:
        """Returns the loss's terms, which the next step may overwrite."""
        assert round_.optim
        optimiser, loss = self._optimisers[round_.optim.name], self.compiler.loss(round_, batch)
        graph = self.graph if all(group.get("fused") for group in optimiser.param_groups) else None
        for group in optimiser.param_groups:
            # A graph reads the rate from the device, which only the fused optimisers can do.
            group["lr"] = self._lr.fill_(lr) if graph else lr
            if "capturable" in group:
                group["capturable"] = bool(graph)
        torch.manual_seed(seed + rank())  # For dropout.
        inputs = batch, [head.draw(batch.labels, seed) for head in self.replicas.heads.values()]
        step = partial(self._step, loss, optimiser)
        with fast_kernels(tf32=self.method.net.bf16):
            return graph.run((loss, round_.optim.name), step, inputs) if graph else step(inputs)

    def _step(
        self, loss: Loss, optimiser: torch.optim.Optimizer, inputs: tuple[Batch, list[Sample | None]]
    ) -> dict[str, Tensor]:
        batch, samples = inputs
        try:
            with ExitStack() as stack:
                for head, sample in zip(self.replicas.heads.values(), samples, strict=True):
                    stack.enter_context(head.using(sample))
                terms = loss(batch)
            (terms["loss"] / world_size()).backward()
            self.replicas.after_backward()
            for net in self.method.children():
                if self.clip and isinstance(net, Net) and net.training:
                    nn.utils.clip_grad_norm_(net.backbone.parameters(), self.clip, foreach=True)
            optimiser.step()
        finally:
            self.method.zero_grad()
        return {name: term.detach() for name, term in terms.items()}

    def state(self) -> dict[str, Any]:
        return {name: self.replicas.mark_optimiser(live) for name, live in self._optimisers.items()}

    def restore(self, saved: dict[str, Any], rounds: Sequence[Round]) -> None:
        """`rounds` are those still to come. Any other optimiser's state is of no more use."""
        for name, optim in {round_.optim.name: round_.optim for round_ in rounds if round_.optim}.items():
            if name in saved:
                self.begin(optim).load_state_dict(saved[name])
