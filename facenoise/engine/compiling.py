"""Compiles a round's backbones and loss, if the run is long enough to win the time back."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from facenoise.distributed import world_size
from facenoise.models.net import Net
from facenoise.plugin import Batch, Method, Round
from facenoise.progress import log

Loss = Callable[[Batch], dict[str, Tensor]]
# Compiling fuses passes over activations, so its gain grows with their number. This is about twice break-even on a
# GPU. On a CPU the compiled step measured no faster than the eager one.
_PAYS_FROM = 1e13


@cache
def can_compile(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.relu() + 1)(torch.ones(2, device=device))
    except Exception as error:  # A missing compiler or Triton shows in many ways.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        log.warning("Compiling is impossible here, so training runs eagerly, which is slower: %s", reason)
        return False
    return True


@torch.no_grad()
def activations(net: Net, image: Tensor) -> int:
    """How many numbers the network normalises for one sample: batch norm's outputs, and the logits."""
    sizes, training = [net.head.classes], net.training
    norms = [module for module in net.modules() if isinstance(module, nn.BatchNorm2d)]
    hooks = [norm.register_forward_hook(lambda _, __, output: sizes.append(output.numel())) for norm in norms]
    net.eval().embed(image)
    net.train(training)
    for hook in hooks:
        hook.remove()
    return sum(sizes)


class Compiler:
    """The choice depends on the plan and never on a clock, so a resumed run makes the same one."""

    def __init__(self, method: Method, mode: str) -> None:
        self.method, self.mode = method, mode
        self._losses: dict[Loss, Loss] = {}
        self._pays: bool | None = None

    def loss(self, round_: Round, batch: Batch) -> Loss:
        assert round_.loss
        if self._pays is None:
            self._pays = self._decide(batch) and can_compile(batch.images.device)
            if self._pays:
                log.info("Compiling, which takes a minute or two.")
                for net in filter(lambda module: isinstance(module, Net), self.method.modules()):
                    # Kept apart from the loss, so that each new stage compiles only its own few lines.
                    net.tuned = torch.compiler.disable(_compiled(net.plain_embed))  # type: ignore[arg-type]
        if not self._pays or world_size() > 1:  # There the loss is full of collectives, which stay eager.
            return round_.loss
        if round_.loss not in self._losses:
            self._losses[round_.loss] = _compiled(round_.loss)
        return self._losses[round_.loss]

    def _decide(self, batch: Batch) -> bool:
        if self.mode != "auto" or not batch.images.is_cuda:
            return self.mode == "on"
        images = len(self.method.setup.labels) * sum(round_.loss is not None for round_ in self.method.plan())
        work = images * activations(self.method.net, batch.images[:1]) / world_size()
        return work >= _PAYS_FROM


def _compiled(function: Callable) -> Callable:
    compiled = torch.compile(partial(function), dynamic=False)

    def call(argument: object) -> object:
        # A plug-in's loss may hold anything. What the compiler cannot take runs eagerly.
        with torch._dynamo.config.patch(suppress_errors=True, recompile_limit=32):
            return compiled(argument)

    return call
