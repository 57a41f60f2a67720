"""Embedding a benchmark's images with PyTorch or onnxruntime."""

import os
from abc import ABC, abstractmethod
from importlib import metadata
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.data.augment import to_inputs
from facenoise.data.images import CROP
from facenoise.distributed import gather_rows, own_span
from facenoise.errors import UserError, require
from facenoise.evaluation.benchmark import Benchmark
from facenoise.progress import log, track

_BATCH = 64


class ImageEmbedder(ABC):
    size = (CROP, CROP)

    @abstractmethod
    def forward(self, images: Tensor) -> np.ndarray:
        """(B, 3, H, W) RGB in [-1, 1] to raw embeddings."""

    def mirrored(self, images: Tensor) -> np.ndarray:
        return self.forward(images) + self.forward(images.flip(3))

    def embed(self, benchmark: Benchmark) -> np.ndarray:
        """One row for each of the benchmark's images."""
        own = own_span(len(benchmark.images))
        span = slice(own.start, max(own.stop, own.start + 1))  # Even an idle rank must learn the width.
        pixels, parts = benchmark.decode(self.size, span), []
        starts = range(span.start, span.stop, _BATCH)
        for _ in track(starts, len(starts), f"Embedding {benchmark.name}"):
            images = to_inputs(torch.from_numpy(np.stack(list(islice(pixels, _BATCH)))))
            parts.append(self.mirrored(images))
        return gather_rows(torch.from_numpy(np.concatenate(parts)[: own.stop - own.start])).numpy()


class TorchEmbedder(ImageEmbedder):
    """Runs in fp32, like the exported file."""

    def __init__(self, backbone: nn.Module) -> None:
        self.backbone = backbone

    @torch.no_grad()
    def forward(self, images: Tensor) -> np.ndarray:
        self.backbone.eval()
        return self.backbone(images.to(next(self.backbone.parameters()).device)).cpu().numpy()


def has_onnxruntime() -> bool:
    return find_spec("onnxruntime") is not None


class OnnxEmbedder(ImageEmbedder):
    def __init__(self, path: Path, *, gpu: bool = False) -> None:
        require(has_onnxruntime(), "Running an ONNX file needs onnxruntime: pip install onnxruntime")
        builds = [name for name in ("onnxruntime", "onnxruntime-gpu") if any(metadata.distributions(name=name))]
        if len(builds) > 1:
            log.warning("%s overwrite each other. Uninstall them all, then install one.", " and ".join(builds))
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read at import.
        import onnx
        import onnxruntime

        cuda = gpu and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        try:
            on_gpu = [("CUDAExecutionProvider", {"device_id": torch.cuda.current_device()})] if cuda else []
            providers = [*on_gpu, "CPUExecutionProvider"]
            self.session = onnxruntime.InferenceSession(path, providers=providers)
            first_nodes = [node.name for node in onnx.load(path, load_external_data=False).graph.node[:8]]
        except Exception as error:  # onnxruntime's errors share no base class.
            raise UserError(f"{path} is not a usable ONNX file ({error}). Export it again.") from None
        if cuda and "CUDAExecutionProvider" not in self.session.get_providers():
            log.warning("onnxruntime could not use the GPU, and runs on the CPU.")
        inputs = self.session.get_inputs()
        self.input = inputs[0]
        require(
            len(inputs) == len(self.session.get_outputs()) == 1
            and len(self.input.shape) == 4
            and self.input.shape[1] == 3
            and self.input.type == "tensor(float)",
            f"{path} is no face embedder: it must take one float32 (batch, 3, height, width) and give one output.",
        )
        batch, _, height, width = (side if isinstance(side, int) and side > 0 else None for side in self.input.shape)
        self.fixed_batch, self.size = batch, (width or CROP, height or CROP)
        # InsightFace's convention: models from MXNet scale the pixels themselves, in nodes with these names.
        self.scales_itself = all(
            any(name.startswith(prefixes) for name in first_nodes) for prefixes in (("Sub", "_minus"), ("Mul", "_mul"))
        )

    def forward(self, images: Tensor) -> np.ndarray:
        inputs = (images * 127.5 + 127.5 if self.scales_itself else images).contiguous().numpy()
        step, parts = self.fixed_batch or len(inputs), []
        for start in range(0, len(inputs), step):
            full = np.resize(inputs[start : start + step], (step, *inputs.shape[1:]))
            parts.append(self.session.run(None, {self.input.name: full})[0].reshape(step, -1))
        return np.concatenate(parts)[: len(inputs)]
