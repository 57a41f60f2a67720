"""Checks of one machine's hardware and packages. They need no other process."""

import os
import platform
import shutil
import socket
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from facenoise.data.images import CROP, decode
from facenoise.data.loading.dali import DaliDecoder, dali_problem, has_dali
from facenoise.data.synthetic import synthetic_faces
from facenoise.devices import driver_version, gpu_problem
from facenoise.distributed.job import under_torchrun
from facenoise.embedding.onnx_embedder import CUDA_PROVIDER, OnnxEmbedder, has_onnxruntime
from facenoise.engine.compiling import compiler_problem
from facenoise.machine_check.findings import Check, Finding
from facenoise.networks.cpu_kernels import can_build
from facenoise.noise.search import has_faiss, index, nearest
from facenoise.packages import BUILDS, clash, installed_builds
from facenoise.version import __version__

_BF16_FROM = (8, 0)  # GPUs have bf16 from this compute capability (Ampere) on.
_GPU_GB_WANTED = 12  # The MS1MV0 recipes need this much memory on one GPU (docs/gpus.md).
_SHARED_GB_WANTED = 1  # Eight workers hold 16 batches of 512 crops, which is 0.3 GB. Docker's default is 0.06 GB.
_PRELU_SLOPE = 0.25
# Two JPEG decoders may round differently, but their mean difference stays under this many grey levels.
_MOST_PIXEL_DIFFERENCE = 3


def machine_checks(device: torch.device, scratch: Path) -> list[Check]:
    """Return the checks of this machine. Under torchrun, each process checks only the GPU that it will use."""
    gpus: list[int] = []
    if device.type == "cuda":
        gpus = [torch.cuda.current_device()] if under_torchrun() else list(range(torch.cuda.device_count()))
    host = f" of {socket.gethostname()}" if on_several_machines() else ""
    reinstall = "Install the package again, in a new virtual environment."
    other_build = "Install a PyTorch built for this GPU, or hide the GPU with CUDA_VISIBLE_DEVICES (docs/gpus.md)."
    return [
        Check("versions", _versions, reinstall),
        Check("driver", partial(_driver, device), "Check that nvidia-smi runs."),
        *(Check(f"GPU {number}{host}", partial(_gpu, number), other_build) for number in gpus),
        Check("shared memory", partial(_shared_memory, device), "Mount /dev/shm, or set runtime.workers=0."),
        Check("builds", _builds, reinstall),
        Check("compiler", partial(_compiler, device), "Set runtime.compile=off."),
        Check("DALI", partial(_dali, device), "Set runtime.loader=opencv."),
        Check("onnxruntime", partial(_onnxruntime, device, scratch), reinstall),
        Check("faiss", partial(_faiss, device), "Uninstall faiss. Audits will then search with PyTorch."),
    ]


def on_several_machines() -> bool:
    return under_torchrun() and os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]) != os.environ["WORLD_SIZE"]


def _versions() -> Finding:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "for CPUs only"
    python = platform.python_version()
    return Finding("ok", f"facenoise {__version__}, Python {python}, PyTorch {torch.__version__} {build}.")


def _driver(device: torch.device) -> Finding:
    if problem := gpu_problem():
        return Finding("failed", problem)
    if device.type == "cuda":
        return Finding("ok", f"NVIDIA driver {driver_version() or 'of unknown version'}.")
    return Finding(
        "skipped",
        "No NVIDIA GPU is visible, so everything runs on the CPU. If there is one, check that nvidia-smi lists it, "
        "that a container was started with --gpus all, and that CUDA_VISIBLE_DEVICES does not hide it.",
    )


def _gpu(number: int) -> Finding:
    properties = torch.cuda.get_device_properties(number)
    ones = torch.ones(1, 3, 8, 8, device=torch.device("cuda", number))
    if float(F.conv2d(ones, ones)) != ones.numel():
        return Finding(
            "failed", f"{properties.name} gives a wrong result in a test. Hide it with CUDA_VISIBLE_DEVICES."
        )
    free, total = (size / 1e9 for size in torch.cuda.mem_get_info(number))
    detail = (
        f"{properties.name}, compute capability {properties.major}.{properties.minor}, "
        f"{free:.0f} of {total:.0f} GB free."
    )
    if (properties.major, properties.minor) < _BF16_FROM:
        return Finding(
            "warning", f"{detail} It has no bf16, so training uses fp32. You can set runtime.precision=fp16."
        )
    if free < _GPU_GB_WANTED:
        return Finding(
            "warning", f"{detail} The MS1MV0 recipes need {_GPU_GB_WANTED} GB, or a lower schedule.batch_size."
        )
    return Finding("ok", detail)


def _shared_memory(device: torch.device) -> Finding:
    if device.type != "cuda" or platform.system() != "Linux":
        return Finding("skipped", "Shared memory matters only with a GPU on Linux. There is nothing to do.")
    free = shutil.disk_usage("/dev/shm").free / 1e9
    if free < _SHARED_GB_WANTED:
        return Finding(
            "warning",
            f"/dev/shm has {free:.2f} GB free, so the processes that load images may crash. "
            "Start Docker with --shm-size 8g.",
        )
    return Finding("ok", f"/dev/shm has {free:.0f} GB free.")


def _builds() -> Finding:
    if clashes := [message for package in BUILDS if (message := clash(package))]:
        return Finding("warning", " ".join(clashes))
    builds = [f"{name} {version}" for package in BUILDS for name, version in installed_builds(package).items()]
    return Finding("ok", f"No package is installed twice: {', '.join(builds)}.")


def _compiler(device: torch.device) -> Finding:
    if device.type == "cpu":
        if can_build():
            return Finding("ok", "g++ builds the CPU kernels.")
        return Finding("warning", "The CPU kernels cannot be built, so training is slower. Install g++ 11 or later.")
    if problem := compiler_problem(device):
        return Finding("warning", f"torch.compile fails, so training is slower: {problem} Install gcc and Triton.")
    return Finding("ok", "torch.compile works.")


def _dali(device: torch.device) -> Finding:
    if not has_dali():
        return Finding("skipped", "DALI is not installed, so OpenCV decodes the images. The [gpu] extra installs it.")
    if problem := dali_problem(device):
        cure = "Install the DALI build for your driver's CUDA version, such as nvidia-dali-cuda120."
        return Finding("warning", f"DALI cannot start, so OpenCV decodes the images: {problem} {cure}")
    faces = synthetic_faces(8, 2, seed=0)
    encoded = faces.images.read(np.arange(len(faces)))
    expected = torch.from_numpy(np.stack([decode(data) for data in encoded]))
    decoder = DaliDecoder(device, len(encoded))
    difference = float((decoder(encoded).cpu().float() - expected).abs().mean())
    detail = f"DALI's pixels differ from OpenCV's by {difference:.2f} grey levels on average."
    if difference > _MOST_PIXEL_DIFFERENCE:
        return Finding("failed", f"{detail} Set runtime.loader=opencv.")
    return Finding("ok", detail)


def _onnxruntime(device: torch.device, scratch: Path) -> Finding:
    if not has_onnxruntime():
        return Finding(
            "skipped", "onnxruntime is not installed, so .onnx models cannot run. Install the [cpu] or [gpu] extra."
        )
    _write_summing_model(scratch / "sum.onnx")
    embedder = OnnxEmbedder(scratch / "sum.onnx", gpu=device.type == "cuda")
    images = -torch.ones(1, 3, CROP, CROP)
    if float(embedder.forward(images)) != -_PRELU_SLOPE * images.numel():
        return Finding("failed", "onnxruntime gives a wrong result on a test model. Install it again.")
    if embedder.gpu_failure:
        cure = "Install an onnxruntime-gpu that is built for this GPU and PyTorch's CUDA version."
        return Finding(
            "warning", f"onnxruntime fails on the GPU ({embedder.gpu_failure}), so .onnx models run on the CPU. {cure}"
        )
    if device.type == "cuda" and not embedder.uses_gpu:
        cure = "Replace it with onnxruntime-gpu for PyTorch's CUDA version."
        return Finding("warning", f"onnxruntime has no working {CUDA_PROVIDER}, so .onnx models run on the CPU. {cure}")
    return Finding("ok", f"onnxruntime runs models with {embedder.session.get_providers()[0]}.")


def _write_summing_model(path: Path) -> None:
    """Write a model with a convolution, which needs cuDNN, and a PReLU, which needs onnxruntime's GPU kernels."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    shape = (1, 3, CROP, CROP)
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["images", "ones"], ["sum"]),
            helper.make_node("PRelu", ["sum", "slope"], ["scaled"]),
        ],
        "sum",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("scaled", TensorProto.FLOAT, (1, 1, 1, 1))],
        [
            numpy_helper.from_array(np.ones(shape, np.float32), "ones"),
            numpy_helper.from_array(np.full(1, _PRELU_SLOPE, np.float32), "slope"),
        ],
    )
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)]), path)


def _faiss(device: torch.device) -> Finding:
    if device.type == "cuda":
        return Finding("skipped", "With a GPU, audits search with PyTorch. There is nothing to do.")
    if not has_faiss():
        return Finding("skipped", "faiss is not installed, so audits search with PyTorch. The [cpu] extra installs it.")
    vectors = torch.randn(200, 32, generator=torch.Generator().manual_seed(0))
    scores, _ = index(vectors, 4)(vectors)
    if not torch.allclose(scores, nearest(vectors, vectors, 4)[0], atol=1e-3):
        return Finding("failed", "faiss finds wrong neighbours. Uninstall it, and audits will search with PyTorch.")
    return Finding("ok", "faiss finds the same neighbours as PyTorch.")
