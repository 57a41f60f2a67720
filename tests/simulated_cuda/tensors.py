"""Where tensors seem to be. `Placement` sees the calls that Python makes, and `Kernels` the operations below them."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_cuda.gpu import CUDA, is_marked, mark, tensors_in

CPU = torch.device("cpu")
# The result of these operations, or its shape, must reach the host.
WAITING_OPERATIONS = {
    *("_local_scalar_dense", "equal", "is_nonzero", "allclose", "_linalg_check_errors"),
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive", "unique_dim"),
}
# These operations accept tensors of both devices, or read no data.
MAY_MIX = {"__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}


def as_device(device):
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def is_gpu(device):
    return device is not None and as_device(device).type == "cuda"


def is_host_array(tensor):
    """CUDA takes a CPU tensor of no dimensions as a number."""
    return not is_marked(tensor) and tensor.dim() > 0 and not tensor.is_meta


def reported(tensor):
    return CUDA if is_marked(tensor) else torch._C.TensorBase.device.__get__(tensor)


class Placement(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if handler := getattr(self, f"_on_{name.strip('_')}", None):
            return handler(function, *args, **kwargs)
        if name in ("backward", "grad"):  # Turn this mode on again, for autograd functions and hooks.
            with self:
                return self._autograd(name, args, kwargs)
        if kwargs.get("device") is not None or name in ("tensor", "as_tensor", "new_tensor"):
            return self._create(function, name, args, kwargs)
        if name != "__get__" and name not in MAY_MIX:
            self._require_one_device(name, tensors_in(args, kwargs))
        return function(*args, **kwargs)

    def _require_one_device(self, name, tensors):
        if any(map(is_marked, tensors)) and any(map(is_host_array, tensors)):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu (in {name})")

    def _autograd(self, name, args, kwargs):
        run = torch.autograd.graph._engine_run_backward
        if name == "backward":
            (loss,) = tensors_in(args[0])
            keep = bool(kwargs.get("retain_graph"))
            return run((loss,), (torch.ones_like(loss),), keep, False, (), allow_unreachable=True, accumulate_grad=True)
        outputs, inputs = args
        given = tensors_in(kwargs.get("grad_outputs")) or [torch.ones_like(output) for output in outputs]
        return run(outputs, tuple(given), False, False, inputs, bool(kwargs.get("allow_unused")), accumulate_grad=False)

    def _create(self, function, name, args, kwargs):
        source = args[0] if args and isinstance(args[0], Tensor) else None
        device = kwargs.get("device")
        if name == "as_tensor" and source is not None:
            return self._on_to(Tensor.to, source, device=device, dtype=kwargs.get("dtype"))
        on_gpu = is_gpu(device) if device is not None else source is not None and is_marked(source)
        if is_gpu(device):
            kwargs["device"] = CPU
        result = function(*args, **kwargs)
        if on_gpu and name in ("tensor", "as_tensor", "new_tensor"):
            self.gpu.host_read(f"{name} copies from the host")
            result = result.clone()
        return mark(result, on_gpu) if isinstance(result, Tensor) else result

    def _on_parse_to(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def _on_device(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def _on_to(self, function, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (reported(args[0]), args[0].dtype, *args[1:])
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        on_gpu = is_marked(tensor) if device is None else is_gpu(device)
        moves = on_gpu != is_marked(tensor)
        if moves and not non_blocking:
            self.gpu.host_read("a blocking copy")
        elif moves:
            self.gpu.forbid_capture("a copy between the host and the device")
        options = {"memory_format": memory_format} if memory_format else {}
        real_device = CPU if on_gpu else device
        return mark(Tensor.to(tensor, device=real_device, dtype=dtype, copy=copy or moves, **options), on_gpu)

    def _on_cpu(self, _, tensor):
        return self._on_to(None, tensor, CPU)

    def _on_cuda(self, _, tensor):
        return self._on_to(None, tensor, CUDA)

    def _on_copy(self, function, target, source, non_blocking=False):
        if isinstance(source, Tensor) and is_marked(target) != is_marked(source) and not non_blocking:
            self.gpu.host_read("a blocking copy")
        on_gpu = is_marked(target)
        return mark(function(target, source), on_gpu)

    def _on_numpy(self, function, tensor, *args, **kwargs):
        if is_marked(tensor):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return function(tensor, *args, **kwargs)

    _on_array = _on_numpy

    def _on_tolist(self, function, tensor):
        if is_marked(tensor):
            self.gpu.host_read("tolist")
        return function(tensor)

    def _on_pin_memory(self, _, tensor, *args):
        if is_marked(tensor):
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        return tensor.clone()

    def _on_getitem(self, function, tensor, index, *value):
        """Indices may be on the host, from where they are copied. The tensor may not, if they are on the device."""
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in parts if getattr(part, "ndim", 0) or isinstance(part, list)]
        on_device = [isinstance(array, Tensor) and is_marked(array) for array in arrays]
        if not is_marked(tensor) and any(on_device):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if is_marked(tensor) and not all(on_device):
            self.gpu.host_read("an index from the host")
        if value and isinstance(value[0], Tensor) and is_marked(tensor) != is_marked(value[0]):
            if arrays:  # Without them it is a plain copy.
                self._require_one_device("index_put_", [tensor, value[0]])
            self.gpu.host_read("a blocking copy")
        on_gpu = is_marked(tensor)
        result = function(tensor, index, *value)
        mark(tensor, on_gpu)
        return result

    _on_setitem = _on_getitem


class Kernels(TorchDispatchMode):
    """Whatever is computed from a tensor on the device is on the device too, in the backward pass as well."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__
        on_gpu = any(map(is_marked, tensors_in(args, kwargs)))
        if on_gpu and (name in WAITING_OPERATIONS or selects_by_mask(name, args)):
            self.gpu.host_read(name)
        if on_gpu and name in ("mm", "addmm", "bmm"):
            self.gpu.streams_used.add(self.gpu.stream)
        if on_gpu and name == "bernoulli_" and self.gpu.generator_is_capturing and not self.gpu.capture:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        with torch._C.DisableTorchFunction():  # Tensors that C++ creates internally are not placed by the simulator.
            capture = self.gpu.capture
            result = capture.record(operation, args, kwargs) if capture else operation(*args, **kwargs)
        if on_gpu:
            for tensor in tensors_in(result):
                mark(tensor)
        return result


def selects_by_mask(name, args):
    if name not in ("index", "index_put", "index_put_"):
        return False
    fills = name != "index" and args[2].dim() == 0  # This form does not need to count the mask.
    return not fills and any(index is not None and index.dtype == torch.bool for index in args[1])
