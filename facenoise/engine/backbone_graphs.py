"""Replays a backbone's forward and backward passes as CUDA graphs, for steps that also hold collectives.

No collective is captured. So a rank whose capture fails runs eagerly, and stays in step with the others.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from facenoise.engine.graphs import EAGER_STEPS, capture, with_one_retry
from facenoise.engine.segments import Segment, TunedBackbone
from facenoise.errors import first_line
from facenoise.networks.net import channels_last
from facenoise.progress import rank_log


class _Call(NamedTuple):
    """What a step asked of the backbone."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _CapturedSegment:
    """The graphs read and write the same tensors at every replay."""

    def __init__(self, segment: Segment, inputs: Tensor, pool: Any) -> None:
        self.inputs = inputs
        self.parameters = [parameter for parameter in segment.layers.parameters() if parameter.requires_grad]
        self.outputs, self.replay_forward = capture(lambda: segment.run(inputs), pool)
        self.output_gradient = torch.empty_like(self.outputs)
        self.gradients: list[Tensor | None] = []  # Of the inputs, and then of each parameter.
        self.replay_backward: Callable[[], None] = lambda: None

    def capture_backward(self, pool: Any) -> None:
        if not self.outputs.requires_grad:  # Frozen, like all that comes before it.
            return
        needs_input = self.inputs.requires_grad
        leaves = [self.inputs, *self.parameters] if needs_input else self.parameters
        gradients, self.replay_backward = capture(
            lambda: torch.autograd.grad(self.outputs, leaves, self.output_gradient, allow_unused=True), pool
        )
        self.gradients = [*gradients] if needs_input else [None, *gradients]
        # The capture's autograd nodes belong to its stream. Kept alive, they would serve the real steps too.
        self.outputs = self.outputs.detach()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: _CapturedSegment, inputs: Tensor, *parameters: Tensor) -> Tensor:
        ctx.captured = captured
        if inputs.data_ptr() != captured.inputs.data_ptr():  # A later segment reads the last one's outputs in place.
            captured.inputs.copy_(inputs)
        captured.replay_forward()
        return captured.outputs.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        captured = ctx.captured
        captured.output_gradient.copy_(gradient)
        captured.replay_backward()
        return None, *(None if each is None else each.detach() for each in captured.gradients)


class BackboneGraphs:
    """Embeds like `backbone`. Once a few steps have called it alike, each of a step's calls has its own graphs."""

    def __init__(self, backbone: TunedBackbone) -> None:
        self.backbone = backbone
        self.refused = False
        self.replays = 0
        self.release()

    def release(self) -> None:
        """Gives up the graphs and their memory."""
        self._calls: list[_Call] = []  # In this step.
        self._usual_calls: list[_Call] = []
        self._usual_steps = 0  # How many in a row made those calls.
        self._captured: list[list[_CapturedSegment]] = []  # For each usual call.

    def begin_step(self) -> None:
        """Captures between steps, when no autograd graph is alive and no collective is under way on the host."""
        if self._calls != self._usual_calls:
            self._usual_calls = self._calls
            self._usual_steps = 0
            self._captured = []
        self._usual_steps += 1
        self._calls = []
        if self._usual_steps == EAGER_STEPS and not self.refused:
            try:
                # A failed backward capture has used up its autograd graph, so the retry starts from the forward pass.
                self._captured = with_one_retry(lambda: [self._capture(call) for call in self._usual_calls])
            except RuntimeError as error:
                rank_log.warning("The backbone cannot be a CUDA graph, so it runs eagerly: %s", first_line(error))
                self.refused = True

    def _capture(self, call: _Call) -> list[_CapturedSegment]:
        pool = torch.cuda.graph_pool_handle()
        inputs = channels_last(torch.zeros(call.shape, dtype=call.dtype, device=call.device))
        segments = []
        for segment in self.backbone.segments:
            segments.append(_CapturedSegment(segment, inputs, pool))
            outputs = segments[-1].outputs
            inputs = outputs.detach().requires_grad_(outputs.requires_grad)
        for captured in reversed(segments):
            captured.capture_backward(pool)
        return segments

    def __call__(self, images: Tensor) -> Tensor:
        if images.requires_grad or not torch.is_grad_enabled():
            return self.backbone(images)
        position = len(self._calls)
        self._calls.append(_Call(images.shape, images.dtype, images.device))
        if not self._captured or self._calls != self._usual_calls[: position + 1]:
            return self.backbone(images)
        self.replays += 1
        x = images
        for captured in self._captured[position]:
            x = _Replay.apply(captured, x, *captured.parameters)
        return x.clone()  # The loss may change it in place, or keep it past the next replay.
