"""Backbones that started as another trainer's model, and that carry their own description in their state.

A checkpoint of such a backbone needs neither the original file nor any code. The description is JSON, and a graph can
name only the functions in `OPERATORS`.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from facenoise.errors import require
from facenoise.networks.inputs import InputAdapter, PixelFormat
from facenoise.networks.onnx_operators import OPERATORS

IMAGES = "images"  # The name of a graph's input.
_DESCRIPTION = "description"
# The weights of a network with batch norm are about this large, so learning rates that suit one suit a graph too.
_USUAL_WEIGHT = 0.05


class Node(NamedTuple):
    """One operation of a graph. Its inputs and outputs are the names of tensors."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[str, Any]


class Graph(nn.Module):
    """A trainable network that runs a list of ONNX operations. The last operation gives the embeddings.

    An exported network has its batch norms folded in, so the sizes of its weights differ by orders of magnitude, and no
    one learning rate suits them all. Each weight is therefore trained as `start + step_size * change`, where the step
    size is proportional to the starting weights. Weight decay then pulls towards the starting model, not towards zero.
    """

    def __init__(self, nodes: list[Node], trained: Mapping[str, Tensor], fixed: Mapping[str, Tensor]) -> None:
        """Create the network from its `nodes`, and the weights that are and are not to be trained, by name."""
        super().__init__()
        unknown = {node.operator for node in nodes} - OPERATORS.keys()
        require(not unknown, f"This network uses {', '.join(sorted(unknown))}, which needs a newer facenoise.")
        self.nodes = nodes
        self.changes = nn.ParameterDict([(name, torch.zeros_like(start)) for name, start in trained.items()])
        self.starts = _buffers({**trained, **fixed})
        self.step_sizes = _buffers({name: _step_size(start) for name, start in trained.items()})
        self._is_merged = False
        self._last_use = {name: index for index, node in enumerate(nodes) for name in node.inputs}

    def extra_repr(self) -> str:
        return repr(self.nodes)  # The embedding cache tells networks apart by their text and their weights.

    @torch.no_grad()
    def merge(self) -> None:
        """Replace the starting weights with the trained ones, so that an exported file holds each weight once."""
        for name, change in self.changes.items():
            self.starts.get_buffer(name).addcmul_(self.step_sizes.get_buffer(name), change)
            change.zero_()
        self._is_merged = True

    def forward(self, images: Tensor) -> Tensor:
        values: dict[str, Tensor] = {IMAGES: images, **dict(self.starts.named_buffers(remove_duplicate=False))}
        for name, change in () if self._is_merged else self.changes.items():
            values[name] = torch.addcmul(values[name], self.step_sizes.get_buffer(name), change)
        for index, node in enumerate(self.nodes):
            results = OPERATORS[node.operator](*(values[name] for name in node.inputs), **node.settings)
            for name in node.inputs:  # Free each activation after its last use.
                if self._last_use[name] == index:
                    values.pop(name, None)
            values.update(zip(node.outputs, [results] if isinstance(results, Tensor) else results, strict=False))
        return values[self.nodes[-1].outputs[0]].reshape(images.shape[0], -1)


def _buffers(tensors: Mapping[str, Tensor]) -> nn.Module:
    holder = nn.Module()
    for name, tensor in tensors.items():
        holder.register_buffer(name, tensor.clone())
    return holder


def _step_size(start: Tensor) -> Tensor:
    """Return the factor on a weight's change. A kernel has one for each output channel, and a bias or scale has 1."""
    if start.squeeze().dim() < 2:
        return torch.ones(())
    axes = tuple(range(1 if start.dim() == 4 else 0, start.dim()))
    return start.square().mean(axes, keepdim=True).sqrt() / _USUAL_WEIGHT


class Imported(nn.Module):
    """Another trainer's network behind an adapter, so that it takes RGB crops in [-1, 1] like every backbone."""

    def __init__(self, adapter: InputAdapter, network: nn.Module) -> None:
        super().__init__()
        self.adapter = adapter
        self.network = network
        description = {"input": adapter.arguments, "nodes": network.nodes if isinstance(network, Graph) else None}
        self.register_buffer(_DESCRIPTION, torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8))

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.adapter(images))


def is_imported(state: Any) -> bool:
    """Return whether `state` is the `state_dict` of an `Imported` backbone."""
    return isinstance(state, dict) and _DESCRIPTION in state


def rebuild(state: Mapping[str, Tensor], build: Callable[[], nn.Module]) -> Imported:
    """Return the backbone whose `state_dict` is `state`. `build` makes its network, unless that is a graph."""
    description = json.loads(state[_DESCRIPTION].numpy().tobytes())
    if description["nodes"] is None:
        network = build()
    else:
        prefix = "network.starts."
        starts = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
        trained = {name: start for name, start in starts.items() if f"network.changes.{name}" in state}
        fixed = {name: start for name, start in starts.items() if name not in trained}
        network = Graph([Node(*node) for node in description["nodes"]], trained, fixed)
    pixels, size, channels_last = description["input"]
    backbone = Imported(InputAdapter(PixelFormat(*pixels), tuple(size), channels_last), network)
    backbone.load_state_dict(state)
    return backbone
