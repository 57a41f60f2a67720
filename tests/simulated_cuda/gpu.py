"""The simulated device's state, and its record of what was asked of it."""

import warnings
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)


def has_storage(tensor):
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)


def is_marked(tensor):
    with torch._C.DisableTorchFunction():
        return has_storage(tensor) and getattr(tensor.untyped_storage(), "on_gpu", False)


def mark(tensor, on_gpu=True):
    """Mark a tensor's storage as being on the device. Views share the storage, and so the mark."""
    with torch._C.DisableTorchFunction():
        if has_storage(tensor):
            tensor.untyped_storage().on_gpu = on_gpu
    return tensor


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Stream:
    def __init__(self, device=None):
        self.capturing = False

    def is_capturing(self):
        return self.capturing

    def wait_stream(self, other):
        pass


@dataclass
class Gpu:
    bf16: bool = False
    default_stream: Stream = field(default_factory=Stream)
    stream: Stream = None
    sync_debug_mode: object = 0
    capture: object = None  # The graph that is being captured.
    generator_is_capturing = False
    events: list = field(default_factory=list)  # (kind, name), with kinds "host read", "nccl", "gloo" and "replay"
    graphs: list = field(default_factory=list)  # Weak references to every graph.
    streams_used: set = field(default_factory=set)  # These streams ran a matrix product. cuBLAS keeps memory for each.
    compiled: list = field(default_factory=list)  # These functions were passed to torch.compile.

    def __post_init__(self):
        self.stream = self.default_stream

    def host_read(self, name):
        self.events.append(("host read", name))
        self.forbid_capture(name)
        if self.sync_debug_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def forbid_capture(self, name):
        if self.capture:
            self.capture.is_invalid = True
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({name})")

    def names(self, kind, since=0):
        return [name for found, name in self.events[since:] if found == kind]

    def live_graphs(self):
        return sum(graph() is not None for graph in self.graphs)
