"""Compiles a method's backbones and losses, if the run is long enough to recover the time spent on compiling."""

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
# A run is compiled if it computes at least this many activations. Compiling fuses passes over activations, so its gain
# grows with their number. This value is about twice the break-even point on a GPU. On a CPU, the compiled step measured
# no faster than the eager step.
_PAYS_FROM_ACTIVATIONS = 1e13
# The limit on compiled variants of one function. All segments of all networks count as one function, so PyTorch's
# default of 8 is too low.
_MOST_VARIANTS = 32


@cache
def compiler_problem(device: torch.device) -> str | None:
    """Return why `torch.compile` does not work on `device`, or None if it works."""
    try:
        torch.compile(lambda x: x.relu() + 1)(torch.ones(2, device=device))
    except Exception as error:  # A missing compiler or Triton raises many types of error.
        return first_line(error)
    return None


@torch.no_grad()
def activations(net: Net, image: Tensor) -> int:
    """Return the number of activations for one image: the outputs of the normalisation layers, plus the logits."""
    sizes = [net.head.classes]
    norms = [module for module in net.modules() if isinstance(module, nn.BatchNorm2d | nn.LayerNorm)]
    hooks = [norm.register_forward_hook(lambda _, __, output: sizes.append(output.numel())) for norm in norms]
    # Restore the mode of each module separately, because a network in eval mode may share its backbone with a network
    # in train mode.
    modes = {module: module.training for module in net.modules()}
    net.eval().embed(image)
    for module, training in modes.items():
        module.training = training
    for hook in hooks:
        hook.remove()
    return sum(sizes)


class Compiler:
    """Decides whether to compile, and holds the compiled losses.

    The decision depends on the plan and never on a clock, so a resumed run decides in the same way. `mode` is the
    recipe's `runtime.compile`.
    """

    def __init__(self, method: Method, mode: str, backbones: dict[Net, TunedBackbone]) -> None:
        self.method = method
        self.mode = mode
        self.backbones = backbones
        self.enabled: bool | None = None  # This is decided at the first batch.
        self._losses: dict[Loss, Loss] = {}

    def loss(self, eager: Loss, batch: Batch) -> Loss:
        """Return the function to call for the loss `eager`: its compiled form, or `eager` itself."""
        if self.enabled is None:
            self.enabled = self._is_wanted(batch) and _is_possible(batch.images.device)
            if self.enabled:
                self._compile_backbones()
        if not self.enabled or world_size() > 1:  # On several ranks the loss has many collectives, which stay eager.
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
        log.info("Compiling the network, which takes a minute or two.")
        for net, backbone in self.backbones.items():
            for segment in backbone.segments:
                segment.run = _compiled(segment.run_eagerly)
            if net.tuned is None:
                # The backbone is compiled separately from the loss, so that each new stage compiles only its loss.
                net.tuned = torch.compiler.disable(backbone.__call__)


def _is_possible(device: torch.device) -> bool:
    problem = compiler_problem(device)
    if problem:
        rank_log.warning("Compiling is impossible here, so training runs eagerly, which is slower: %s", problem)
    return not problem


def _compiled(function: Callable) -> Callable:
    compiled = torch.compile(partial(function), dynamic=False)

    def call(argument: object) -> object:
        # A plug-in's loss may contain any code. Code that the compiler cannot handle runs eagerly.
        with torch._dynamo.config.patch(suppress_errors=True, recompile_limit=_MOST_VARIANTS):
            return compiled(argument)

    return call
