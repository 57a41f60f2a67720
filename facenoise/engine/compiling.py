"""Compiles a method's backbones and losses, if the run is long enough to win the time back."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from facenoise.distributed import world_size
from facenoise.engine.segments import TunedBackbone
from facenoise.errors import first_line
from facenoise.networks.net import Net
from facenoise.plugin import Batch, Method
from facenoise.progress import log, rank_log

Loss = Callable[[Batch], dict[str, Tensor]]
# Compiling fuses passes over activations, so its gain grows with their number. This is about twice break-even on a
# GPU. On a CPU the compiled step measured no faster than the eager one.
_PAYS_FROM_ACTIVATIONS = 1e13
_MOST_VARIANTS = 32  # Of one function. All segments of all networks count as one, and PyTorch's own limit is 8.


@cache
def compiler_problem(device: torch.device) -> str | None:
    """Why `torch.compile` does not work on `device`, or None if it does."""
    try:
        torch.compile(lambda x: x.relu() + 1)(torch.ones(2, device=device))
    except Exception as error:  # A missing compiler or Triton shows in many ways.
        return first_line(error)
    return None


@torch.no_grad()
def activations(net: Net, image: Tensor) -> int:
    """How many numbers the network normalises for one image: its norms' outputs, and the logits."""
    sizes = [net.head.classes]
    norms = [module for module in net.modules() if isinstance(module, nn.BatchNorm2d | nn.LayerNorm)]
    hooks = [norm.register_forward_hook(lambda _, __, output: sizes.append(output.numel())) for norm in norms]
    # Module by module: a network that is not training may share its backbone with one that is.
    modes = {module: module.training for module in net.modules()}
    net.eval().embed(image)
    for module, training in modes.items():
        module.training = training
    for hook in hooks:
        hook.remove()
    return sum(sizes)


class Compiler:
    """The choice depends on the plan and never on a clock, so a resumed run makes the same one."""

    def __init__(self, method: Method, mode: str, backbones: dict[Net, TunedBackbone]) -> None:
        """`mode` is `runtime.compile`."""
        self.method = method
        self.mode = mode
        self.backbones = backbones
        self.enabled: bool | None = None  # The first batch decides.
        self._losses: dict[Loss, Loss] = {}

    def loss(self, eager: Loss, batch: Batch) -> Loss:
        """The function to call in place of the `eager` loss."""
        if self.enabled is None:
            self.enabled = self._is_wanted(batch) and _is_possible(batch.images.device)
            if self.enabled:
                self._compile_backbones()
        if not self.enabled or world_size() > 1:  # There the loss is full of collectives, which stay eager.
            return eager
        if eager not in self._losses:
            self._losses[eager] = _compiled(eager)
        return self._losses[eager]

    def _is_wanted(self, batch: Batch) -> bool:
        if self.mode != "auto" or not batch.images.is_cuda:
            return self.mode == "on"
        passes = sum(round_.loss is not None for round_ in self.method.plan())
        images = passes * len(self.method.setup.labels) / world_size()
        return images * activations(self.method.net, batch.images[:1]) >= _PAYS_FROM_ACTIVATIONS

    def _compile_backbones(self) -> None:
        log.info("Compiling, which takes a minute or two.")
        for net, backbone in self.backbones.items():
            for segment in backbone.segments:
                segment.run = _compiled(segment.run_eagerly)
            if net.tuned is None:
                # Kept apart from the loss, so that each new stage compiles only its own few lines.
                net.tuned = torch.compiler.disable(backbone.__call__)


def _is_possible(device: torch.device) -> bool:
    problem = compiler_problem(device)
    if problem:
        rank_log.warning("Compiling is impossible here, so training runs eagerly, which is slower: %s", problem)
    return not problem


def _compiled(function: Callable) -> Callable:
    compiled = torch.compile(partial(function), dynamic=False)

    def call(argument: object) -> object:
        # A plug-in's loss may hold anything. What the compiler cannot take runs eagerly.
        with torch._dynamo.config.patch(suppress_errors=True, recompile_limit=_MOST_VARIANTS):
            return compiled(argument)

    return call
