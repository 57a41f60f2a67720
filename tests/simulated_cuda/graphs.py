"""A simulated CUDA graph. Like a real graph, it keeps operations and addresses, but none of the Python around them."""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from simulated_cuda.gpu import is_marked, tensors_in


def written_by(operation, args, kwargs):
    arguments = operation._schema.arguments
    values = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    # Batch norm's schema does not declare that it writes its running statistics.
    names = [a.name for a in arguments if (a.alias_info and a.alias_info.is_write) or a.name.startswith("running_")]
    return tensors_in([values.get(name) for name in names])


@contextmanager
def unobserved():
    """Hide the work in this context from the simulator and from autograd, like the work of a real device."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`, under PyTorch's own `torch.cuda.graph`."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.is_invalid = False
        self.operations = []
        self.results = set()  # The tensors are stored by address.
        self.overwritten = []  # (tensor, its earlier values)
        gpu.graphs.append(weakref.ref(self))

    def capture_begin(self, *_, **__):
        if self.gpu.stream is self.gpu.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self.random_state = torch.get_rng_state()
        self.stream = self.gpu.stream
        self.stream.capturing = True
        self.gpu.capture = self
        self.gpu.generator_is_capturing = True

    def record(self, operation, args, kwargs):
        """Run the operation to learn the shapes of its results. `capture_end` undoes its effects."""
        changes_no_data = operation.is_view or torch.Tag.inplace_view in operation.tags
        if changes_no_data or operation.namespace != "aten":
            return operation(*args, **kwargs)
        self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in written_by(operation, args, kwargs)]
        held_args, held_kwargs = tree_map_only(torch.Tensor, self.hold, (args, kwargs))
        result = operation(*args, **kwargs)
        self.operations.append((operation, held_args, held_kwargs, [each.detach() for each in tensors_in(result)]))
        self.results.update(each.data_ptr() for each in tensors_in(result))
        return result

    def hold(self, tensor):
        """A number on the host becomes a constant of the graph. Anything else is read again from its address."""
        return (
            tensor.detach()
            if is_marked(tensor) or tensor.dim() or tensor.data_ptr() in self.results
            else tensor.clone()
        )

    def capture_end(self):
        self.stream.capturing = False
        self.gpu.capture = None
        with unobserved():
            for tensor, values in reversed(self.overwritten):
                tensor.copy_(values)
        self.overwritten = []
        torch.set_rng_state(self.random_state)
        if self.is_invalid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.gpu.generator_is_capturing = False

    def replay(self):
        self.gpu.events.append(("replay", len(self.operations)))
        with unobserved(), torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, results in self.operations:
                for held, new in zip(results, tensors_in(operation(*args, **kwargs)), strict=True):
                    if held.data_ptr() != new.data_ptr():
                        held.copy_(new)
