"""Replays a backbone's forward and backward passes as CUDA graphs, for steps that also contain collectives.

No collective is captured. A rank whose capture fails can therefore run eagerly, and stay in step with the others.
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
    """The shape, type and device of the images in one call of the backbone."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _CapturedSegment:
    """The forward and backward graphs of one segment. They read and write the same tensors at every replay."""

    def __init__(self, segment: Segment, inputs: Tensor, pool: Any) -> None:
        self.inputs = inputs
        self.parameters = [parameter for parameter in segment.layers.parameters() if parameter.requires_grad]
        self.outputs, self.replay_forward = capture(lambda: segment.run(inputs), pool)
        self.output_gradient = torch.empty_like(self.outputs)
        # The gradient of the inputs comes first, and then the gradient of each parameter.
        self.gradients: list[Tensor | None] = []
        self.replay_backward: Callable[[], None] = lambda: None

    def capture_backward(self, pool: Any) -> None:
        if not self.outputs.requires_grad:  # This segment and all earlier segments are frozen.
            return
        needs_input = self.inputs.requires_grad
        leaves = [self.inputs, *self.parameters] if needs_input else self.parameters
        gradients, self.replay_backward = capture(
            lambda: torch.autograd.grad(self.outputs, leaves, self.output_gradient, allow_unused=True), pool
        )
        self.gradients = [*gradients] if needs_input else [None, *gradients]
        # Free the capture's autograd nodes. They belong to the capture's stream, and real steps would reuse them.
        self.outputs = self.outputs.detach()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: _CapturedSegment, inputs: Tensor, *parameters: Tensor) -> Tensor:
        ctx.captured = captured
        # A later segment reads the previous segment's outputs in place, and needs no copy.
        if inputs.data_ptr() != captured.inputs.data_ptr():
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
    """A replacement for `backbone` that replays CUDA graphs.

    Once a few consecutive steps have made the same calls, each call in a step gets separate graphs.
    """

    def __init__(self, backbone: TunedBackbone) -> None:
        self.backbone = backbone
        self.refused = False
        self.replays = 0
        self.release()

    def release(self) -> None:
        """Free the graphs and their memory."""
        self._calls: list[_Call] = []  # These are the calls of the current step.
        self._usual_calls: list[_Call] = []
        self._usual_steps = 0  # This many consecutive steps made the usual calls.
        self._captured: list[list[_CapturedSegment]] = []  # Each usual call has one list of segments.

    def begin_step(self) -> None:
        """Start a step, and capture the graphs if they are due.

        Capturing is safe only between steps, when no autograd graph is alive and no collective is running on the host.
        """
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
        return x.clone()  # The loss may modify the result in place, or keep it past the next replay.
