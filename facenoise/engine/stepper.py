"""One optimisation step, and the optimisers that take it."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from facenoise.devices import fast_kernels
from facenoise.distributed import rank, world_size
from facenoise.distributed.collectives import RowCounts
from facenoise.engine.backbone_graphs import BackboneGraphs
from facenoise.engine.compiling import Compiler, Loss
from facenoise.engine.gradients import GradientSums
from facenoise.engine.graphs import StepGraph
from facenoise.engine.loss_scale import LossScale
from facenoise.engine.replicas import Replicas
from facenoise.engine.segments import TunedBackbone
from facenoise.networks.head import Sample
from facenoise.networks.net import Net, nets_of
from facenoise.plugin import Batch, Method, Optim, Round
from facenoise.recipe import Recipe


class Stepper:
    """Takes optimisation steps, and owns the optimisers.

    On one GPU, the whole step is a CUDA graph. On several GPUs, only the backbones are graphs, and the rest runs
    eagerly.
    """

    def __init__(self, method: Method, recipe: Recipe) -> None:
        self.method = method
        self.clip = recipe.schedule.clip
        self.trains_head = True  # Whether the latest step gave any class centres a gradient.
        self.replicas = Replicas(method)
        self._gradients = GradientSums(method, self.replicas.sharded)
        self._row_counts = RowCounts()
        self._optimisers: dict[str, torch.optim.Optimizer] = {}
        self._lr = method.setup.labels.new_zeros((), dtype=torch.float)
        self.loss_scale = LossScale().to(self._lr.device) if method.net.fp16 else None

        backbones = {net: TunedBackbone(net) for net in nets_of(method)}
        self.compiler = Compiler(method, recipe.runtime.compile, backbones)
        use_graphs = recipe.runtime.graph and self._lr.is_cuda
        self.graph = StepGraph() if use_graphs and world_size() == 1 else None
        self._backbone_graphs: list[BackboneGraphs] = []
        if use_graphs and world_size() > 1:
            for net, backbone in backbones.items():
                net.tuned = BackboneGraphs(backbone)
                self._backbone_graphs.append(net.tuned)

    @property
    def _graphs(self) -> Sequence[StepGraph | BackboneGraphs]:
        return [self.graph] if self.graph else self._backbone_graphs

    @property
    def used_graphs(self) -> bool:
        """Return whether graphs were replayed, and no step had to fall back to eager mode."""
        return any(graph.replays for graph in self._graphs) and not any(graph.refused for graph in self._graphs)

    def begin(self, optim: Optim) -> torch.optim.Optimizer:
        """Put a round's modules in train mode and return its optimiser. Rounds share an optimiser by its name."""
        self.method.eval()
        for module in optim.modules:
            module.train()
        self._row_counts = RowCounts()
        if optim.name not in self._optimisers:
            optimiser = optim.build(nn.ModuleList(optim.modules).parameters())
            _allocate_momentum(optimiser)
            self._optimisers[optim.name] = optimiser
        return self._optimisers[optim.name]

    def end(self) -> None:
        """Free the graphs, which hold the memory of a whole step, so that the scans between rounds can use it."""
        for graph in self._graphs:
            graph.release()
        if self._graphs:
            torch.cuda.empty_cache()

    def keep_only(self, rounds: Sequence[Round]) -> None:
        """Free the optimisers that none of `rounds` uses."""
        names = {round_.optim.name for round_ in rounds if round_.optim}
        self._optimisers = {name: optimiser for name, optimiser in self._optimisers.items() if name in names}

    def step(self, round_: Round, parts: Sequence[Batch], lr: float, seed: int) -> dict[str, Tensor]:
        """Train on the micro-batches `parts`, and return the loss's scalars. The next step may overwrite them."""
        assert round_.optim and round_.loss
        optimiser = self._optimisers[round_.optim.name]
        loss = self.compiler.loss(round_.loss, parts[0])
        # A graph must read the learning rate from the device, which only the fused optimisers can do.
        graph = self.graph if _is_fused(optimiser) else None
        for group in optimiser.param_groups:
            group["lr"] = self._lr.fill_(lr) if graph else lr
            if "capturable" in group:
                group["capturable"] = bool(graph)
        # This seeds dropout. `torch.manual_seed` would also record a stack trace for each kind of device not in use.
        torch.default_generator.manual_seed(seed + rank())
        if self._lr.is_cuda:
            torch.cuda.manual_seed(seed + rank())
        labels = parts[0].labels if len(parts) == 1 else torch.cat([part.labels for part in parts])
        class_samples = [head.draw(labels, seed) for head in self.replicas.heads.values()]

        step = partial(self._step, loss, optimiser)
        with fast_kernels(tf32=self.method.net.precision != "fp32"):
            if graph:
                return graph.run((loss, round_.optim.name), step, (parts, class_samples))
            return step((parts, class_samples))

    def _step(
        self, loss: Loss, optimiser: torch.optim.Optimizer, inputs: tuple[Sequence[Batch], list[Sample | None]]
    ) -> dict[str, Tensor]:
        parts, class_samples = inputs
        try:
            with self._row_counts.step(), ExitStack() as stack:
                for head, sample in zip(self.replicas.heads.values(), class_samples, strict=True):
                    stack.enter_context(head.using(sample))
                terms = self._backpropagate(loss, parts)
            self.trains_head = any(head.centres.grad is not None for head in self.replicas.heads.values())
            self._update(optimiser)
        finally:
            self.method.zero_grad()
        return terms

    def _backpropagate(self, loss: Loss, parts: Sequence[Batch]) -> dict[str, Tensor]:
        """Accumulate the gradients of the mean loss over all `parts`, and return the mean of each loss term."""
        size = sum(len(part.ids) for part in parts)
        means: dict[str, Tensor] = {}
        for part in parts:
            for graphs in self._backbone_graphs:
                graphs.begin_step()
            terms = loss(part)
            if len(parts) > 1:
                terms = {name: term * (len(part.ids) / size) for name, term in terms.items()}
            scaled = terms["loss"] * self.loss_scale.scale if self.loss_scale else terms["loss"]
            self._gradients.backward(scaled, is_last=part is parts[-1])
            means = {name: term.detach() + means[name] if means else term.detach() for name, term in terms.items()}
            del terms, scaled  # No autograd graph may be alive when a backbone is captured.
            if self._backbone_graphs and part is parts[0] and len(parts) > 1:
                self._copy_gradients()
        return means

    def _copy_gradients(self) -> None:
        """Copy the replicated gradients out of the graphs' memory, which the next replay overwrites."""
        for parameter in self.method.parameters():
            if parameter.grad is not None and parameter not in self.replicas.sharded:
                parameter.grad = parameter.grad.clone()

    def _update(self, optimiser: torch.optim.Optimizer) -> None:
        has_overflowed = self.loss_scale.unscale(optimiser, self.replicas.sharded) if self.loss_scale else None
        for net in self.method.children():
            if self.clip and isinstance(net, Net) and net.training:
                nn.utils.clip_grad_norm_(net.backbone.parameters(), self.clip, foreach=True)
        if has_overflowed is not None and _is_fused(optimiser):
            # After an overflow, a fused optimiser skips the step on the device, so the host need not read the flag.
            # torch.amp sets the same attributes.
            vars(optimiser).update(found_inf=has_overflowed, grad_scale=None)
        elif has_overflowed:
            return
        optimiser.step()

    def state(self) -> dict[str, Any]:
        """Return each optimiser's `state_dict` by name, for a checkpoint."""
        return {name: self.replicas.mark_optimiser(optimiser) for name, optimiser in self._optimisers.items()}

    def restore(self, saved: dict[str, Any], rounds: Sequence[Round]) -> None:
        """Load the result of `state()`, but only for the optimisers that the remaining `rounds` use."""
        needed = {round_.optim.name: round_.optim for round_ in rounds if round_.optim}
        for name, optim in needed.items():
            if name in saved:
                self.begin(optim).load_state_dict(saved[name])


def _is_fused(optimiser: torch.optim.Optimizer) -> bool:
    return all(group.get("fused") for group in optimiser.param_groups)


def _allocate_momentum(optimiser: torch.optim.Optimizer) -> None:
    """Give every parameter of an SGD optimiser a momentum buffer.

    Fused SGD needs a buffer for all its parameters or for none, but some parameters get their first gradient late.
    """
    if not isinstance(optimiser, torch.optim.SGD):
        return
    for group in optimiser.param_groups:
        if group["momentum"]:
            for parameter in group["params"]:
                optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
