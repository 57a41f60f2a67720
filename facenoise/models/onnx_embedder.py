"""Runs anyone's ONNX embedder on images."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from facenoise.errors import UserError, first_line, require
from facenoise.models.conventions import ModelOptions, choose_output, read_convention
from facenoise.models.embedders import FINGERPRINT_DIGITS, ImageEmbedder
from facenoise.packages import warn_of_clash
from facenoise.progress import log

CUDA_PROVIDER = "CUDAExecutionProvider"
_SILENT = 4  # onnxruntime would print each error before it raises it.
_SAME_RESULT = 0.02  # Of an embedding's length: more than fp16 changes it by between sizes of batch.


def has_onnxruntime() -> bool:
    return find_spec("onnxruntime") is not None


class OnnxEmbedder(ImageEmbedder):
    """onnxruntime takes its input from the host's memory, even when it runs on a GPU.

    Attributes:
        convention: How it is fed. Until `settle_scaling` has seen some faces, the scaling may be a guess.

    Raises:
        UserError: If the file cannot be loaded or run, or is no embedder.
    """

    def __init__(self, path: Path, options: ModelOptions | None = None, *, gpu: bool = False) -> None:
        require(has_onnxruntime(), "Running an ONNX file needs onnxruntime: pip install onnxruntime")
        warn_of_clash("onnxruntime")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read at import.
        import onnx

        options = options or ModelOptions()
        self.path = path
        with self._explained("is not a usable ONNX file"):
            self.session = _open_session(path, gpu=gpu)
            nodes = onnx.load(path, load_external_data=False).graph.node
        self.uses_gpu = CUDA_PROVIDER in self.session.get_providers()
        if gpu and not self.uses_gpu:
            log.warning("onnxruntime cannot use the GPU, and runs on the CPU. `facenoise doctor` says why.")

        self.convention = read_convention(path, self.session, [node.name for node in nodes], options)
        self.size = self.convention.size
        probes = torch.rand(2, 3, *self.size[::-1], generator=torch.Generator().manual_seed(0))
        probes[1] -= 1
        self.convention = replace(
            self.convention, output=choose_output(path, self._outputs(probes[:1]), options.embedding)
        )
        if self.convention.batch is None and not self._takes_batches(probes):
            log.info("%s gives an image's embedding only when that comes alone, so it will be slow.", path.name)
            self.convention = replace(self.convention, batch=1)

    @cached_property
    def graph_digest(self) -> str:
        import onnx

        model = onnx.load(self.path)  # With any weights that are in other files.
        return hashlib.sha256(model.graph.SerializeToString()).hexdigest()

    def fingerprint(self) -> str:
        fed = self.convention
        text = f"{self.graph_digest} {fed.channels} {fed.scaling} {fed.output}"
        return hashlib.sha256(text.encode()).hexdigest()[:FINGERPRINT_DIGITS]

    def forward(self, images: Tensor) -> Tensor:
        size = self.convention.batch or len(images)
        parts = [self._run(part, [self.convention.output])[0].reshape(size, -1) for part in images.split(size)]
        return torch.from_numpy(np.concatenate(parts)[: len(images)].astype(np.float32))

    def _outputs(self, image: Tensor) -> dict[str, Any]:
        """Every output for one image, by name."""
        names = [output.name for output in self.session.get_outputs()]
        is_batched = (self.convention.batch or 1) > 1
        values = [value[:1] if is_batched and np.ndim(value) else value for value in self._run(image, names)]
        return dict(zip(names, values, strict=True))

    def _takes_batches(self, probes: Tensor) -> bool:
        """A graph may declare any batch, and then reshape it to one image, or mix its images."""
        alone = torch.cat([self.forward(probe[None]) for probe in probes])
        try:
            together = self.forward(probes)
        except (UserError, ValueError):
            return False
        return together.shape == alone.shape and not (together - alone).norm() > _SAME_RESULT * alone.norm()

    def _run(self, images: Tensor, outputs: list[str]) -> list[Any]:
        inputs = self.convention.prepare(images)
        if self.convention.batch:
            inputs = np.resize(inputs, (self.convention.batch, *inputs.shape[1:]))
        with self._explained(f"failed on an input of shape {inputs.shape}"):
            return self.session.run(outputs, {self.convention.input: inputs})

    @contextmanager
    def _explained(self, problem: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class.
            raise UserError(
                f"{self.path} {problem} ({first_line(error)}). Export it again, or upgrade onnxruntime."
            ) from None


def _open_session(path: Path, *, gpu: bool) -> Any:
    import onnxruntime

    providers: list[object] = ["CPUExecutionProvider"]
    if gpu and CUDA_PROVIDER in onnxruntime.get_available_providers():
        providers.insert(0, (CUDA_PROVIDER, {"device_id": torch.cuda.current_device(), "use_tf32": 0}))
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _SILENT
    return onnxruntime.InferenceSession(path, settings, providers=providers)
