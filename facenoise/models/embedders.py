"""Runs a trained model on images, with PyTorch or onnxruntime."""

import hashlib
import os
from abc import ABC, abstractmethod
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.data.images import CROP
from facenoise.devices import CPU, tensor_float_32
from facenoise.errors import UserError, require
from facenoise.packages import warn_of_clash
from facenoise.progress import log

CUDA_PROVIDER = "CUDAExecutionProvider"
_FIRST_NODES = 8  # As many as InsightFace looks at, to tell how a model wants its pixels.
_FINGERPRINT_DIGITS = 24


class ImageEmbedder(ABC):
    size = (CROP, CROP)  # The width and height of its images.
    device = CPU  # Where it takes its images, and leaves their embeddings.

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) RGB in [-1, 1] to (B, d) embeddings, not normalised."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Names what the model computes, wherever its file is and whatever that is called."""

    def width(self) -> int:
        """d, the numbers in an embedding."""
        return self.forward(torch.zeros(1, 3, *self.size[::-1], device=self.device)).shape[1]

    def mirrored(self, images: Tensor) -> Tensor:
        """(B, d) each image's embedding plus its mirror image's."""
        return self.forward(images) + self.forward(images.flip(3))


class TorchEmbedder(ImageEmbedder):
    """Runs in fp32, like the exported file. It puts `backbone` in eval mode."""

    def __init__(self, backbone: nn.Module) -> None:
        self.backbone = backbone
        self.device = next(backbone.parameters()).device

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        self.backbone.eval()
        with tensor_float_32(False):
            return self.backbone(images)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.backbone).encode())
        for tensor in self.backbone.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()[:_FINGERPRINT_DIGITS]


def has_onnxruntime() -> bool:
    return find_spec("onnxruntime") is not None


class OnnxEmbedder(ImageEmbedder):
    """onnxruntime takes its input from the host's memory, even when it runs on a GPU."""

    def __init__(self, path: Path, *, gpu: bool = False) -> None:
        require(has_onnxruntime(), "Running an ONNX file needs onnxruntime: pip install onnxruntime")
        warn_of_clash("onnxruntime")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read at import.
        import onnx
        import onnxruntime

        self.path = path
        providers: list[object] = ["CPUExecutionProvider"]
        if gpu and CUDA_PROVIDER in onnxruntime.get_available_providers():
            providers.insert(0, (CUDA_PROVIDER, {"device_id": torch.cuda.current_device(), "use_tf32": 0}))
        try:
            self.session = onnxruntime.InferenceSession(path, providers=providers)
            nodes = onnx.load(path, load_external_data=False).graph.node
        except Exception as error:  # onnxruntime's errors share no base class.
            raise UserError(f"{path} is not a usable ONNX file ({error}). Export it again.") from None
        self.uses_gpu = CUDA_PROVIDER in self.session.get_providers()
        if gpu and not self.uses_gpu:
            log.warning("onnxruntime cannot use the GPU, and runs on the CPU. `facenoise doctor` says why.")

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
        self.fixed_batch = batch
        self.size = (width or CROP, height or CROP)

        # InsightFace's convention: models from MXNet scale the pixels themselves, in nodes with these names.
        names = [node.name for node in nodes[:_FIRST_NODES]]
        subtracts = any(name.startswith(("Sub", "_minus")) for name in names)
        multiplies = any(name.startswith(("Mul", "_mul")) for name in names)
        self.scales_itself = subtracts and multiplies

    def fingerprint(self) -> str:
        import onnx

        model = onnx.load(self.path)  # With any weights that are in other files.
        return hashlib.sha256(model.graph.SerializeToString()).hexdigest()[:_FINGERPRINT_DIGITS]

    def forward(self, images: Tensor) -> Tensor:
        if self.scales_itself:
            images = images * 127.5 + 127.5
        inputs = images.contiguous().numpy()
        size = self.fixed_batch or len(inputs)
        parts = []
        for start in range(0, len(inputs), size):
            padded = np.resize(inputs[start : start + size], (size, *inputs.shape[1:]))
            (embeddings,) = self.session.run(None, {self.input.name: padded})
            parts.append(embeddings.reshape(size, -1))
        return torch.from_numpy(np.concatenate(parts)[: len(inputs)])
