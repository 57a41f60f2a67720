"""Puts the simulated device in the place of `torch.cuda` and `torch.accelerator`."""

import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from facenoise.engine.graphs import rehearsal_stream
from simulated_cuda.gpu import CUDA, Gpu, Stream, is_marked, tensors_in
from simulated_cuda.graphs import Graph
from simulated_cuda.tensors import Kernels, Placement, reported

MEMORY = 80 * 10**9


@contextmanager
def simulated_cuda(*, bf16=False):
    """Make PyTorch seem to have one GPU in this context, and yield its `Gpu`."""
    gpu = Gpu(bf16=bf16)
    with ExitStack() as stack:
        for owner, replacements in patches(gpu).items():
            for name, replacement in replacements.items():
                stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        rehearsal_stream.cache_clear()  # A stream of one device must not serve the next.
        stack.callback(rehearsal_stream.cache_clear)
        stack.enter_context(Placement(gpu))
        stack.enter_context(Kernels(gpu))
        yield gpu


def patches(gpu):
    return {
        torch.cuda: cuda_module(gpu),
        torch.accelerator: accelerator_module(gpu),
        torch.cuda.graph: {"default_capture_stream": None},
        torch.Tensor: {
            "device": property(reported),
            "record_stream": lambda *_: None,
            "is_cuda": property(is_marked),
            "is_cpu": property(lambda tensor: reported(tensor).type == "cpu"),
        },
        torch: {"autocast": autocast, "compile": partial(compile_nothing, gpu)},
        torch.onnx: {"export": export_on_the_host},
        torch._C: {"_host_emptyCache": lambda: None, "_group_tensors_by_device_and_dtype": group_tensors},
        torch.utils.data.DataLoader: {"pin_memory": property(lambda _: False, lambda *_: None)},
        threading.Thread: {"run": in_every_thread(gpu)},
        dist: collectives(gpu),
    }


def cuda_module(gpu):
    def nothing(*_):
        pass

    return {
        "is_available": lambda: True,
        "device_count": lambda: 8,  # Every rank needs a device. They are all the same device.
        "current_device": lambda: 0,
        "set_device": nothing,
        "get_device_name": lambda *_: "Simulated GPU",
        "get_device_properties": lambda *_: SimpleNamespace(name="Simulated GPU", major=8 if gpu.bf16 else 7, minor=5),
        "is_bf16_supported": lambda **_: gpu.bf16,
        "mem_get_info": lambda *_: (MEMORY, MEMORY),
        "memory_allocated": lambda *_: 0,
        "max_memory_allocated": lambda *_: 10**9,
        "reset_peak_memory_stats": nothing,
        "empty_cache": nothing,
        "synchronize": lambda *_: gpu.host_read("synchronize"),
        "Stream": Stream,
        "stream": partial(OnStream, gpu),
        "current_stream": lambda *_: gpu.stream,
        "set_stream": lambda chosen: setattr(gpu, "stream", chosen),
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_debug_mode", mode),
        "CUDAGraph": partial(Graph, gpu),
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: gpu.capture is not None,
    }


def accelerator_module(gpu):
    """PyTorch's optimisers ask `torch.accelerator` whether a graph is being captured.

    It would report no accelerator in a CPU build, and would call the real driver in a CUDA build.
    """
    return {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": lambda: 0,
        "current_stream": lambda *_: gpu.stream,
        "synchronize": lambda *_: gpu.host_read("synchronize"),
    }


class OnStream:
    """A stream context that, like PyTorch's, restores the previous stream only when it is told to exit."""

    def __init__(self, gpu, stream):
        self.gpu = gpu
        self.stream = stream

    def __enter__(self):
        self.before = self.gpu.stream
        self.gpu.stream = self.stream

    def __exit__(self, *_):
        self.gpu.stream = self.before


def autocast(device_type, *args, real=torch.autocast, **kwargs):
    return real("cpu" if device_type == "cuda" else device_type, *args, **kwargs)


@contextmanager
def on_the_host():
    """Suspend the simulation, for work that has no tensors on the device."""
    with (
        _pop_mode_temporarily(),
        _disable_current_modes(),
        mock.patch("torch.cuda.is_available", lambda: False),
        mock.patch("torch.accelerator.current_accelerator", lambda check_available=False: None),
    ):
        yield


def export_on_the_host(module, inputs, real=torch.onnx.export, **options):
    """The exporter traces with modes and tensors of its own."""
    assert not any(map(is_marked, [*module.state_dict().values(), *inputs]))
    with on_the_host():
        return real(module, inputs, **options)


def compile_nothing(gpu, function, **_):
    gpu.compiled.append(function)
    return function


def group_tensors(lists, with_indices=False, real=torch._C._group_tensors_by_device_and_dtype):
    """Optimisers ask C++ where their tensors are."""
    return {
        (CUDA if is_marked(group[0][0][0]) else device, dtype): group
        for (device, dtype), group in real(lists, with_indices).items()
    }


def in_every_thread(gpu, real=threading.Thread.run):
    def run(thread):
        if thread.name.startswith("checkpoint"):  # It must not need the device, and may run during a capture.
            return real(thread)
        with Placement(gpu), Kernels(gpu):
            return real(thread)

    return run


def collectives(gpu):
    """gloo carries them all. The record says which would have gone through NCCL."""

    def recorded(name, real):
        def call(*args, **kwargs):
            if threading.current_thread() is threading.main_thread():
                on_gpu = {is_marked(tensor) for tensor in tensors_in(args)}
                assert len(on_gpu) == 1, f"{name} was given tensors of two devices"
                gpu.forbid_capture(name)
                gpu.events.append(("nccl" if on_gpu.pop() else "gloo", "bucket" if kwargs.get("async_op") else name))
            return real(*args, **kwargs)

        return call

    def init_process_group(backend, real=dist.init_process_group, **options):
        assert backend == "cpu:gloo,cuda:nccl"
        real("gloo", **options)

    names = ("all_reduce", "all_gather", "broadcast")
    return {"init_process_group": init_process_group, **{name: recorded(name, getattr(dist, name)) for name in names}}
