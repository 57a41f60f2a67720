"""Runs an ONNX embedder from any source with onnxruntime."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from facenoise.embedding.conventions import Convention, ModelOptions, choose_output, read_convention
from facenoise.embedding.embedders import FINGERPRINT_DIGITS, ImageEmbedder
from facenoise.errors import UserError, first_line, is_out_of_memory, require
from facenoise.packages import warn_of_clash
from facenoise.progress import log, rank_log
from facenoise.weights.model_files import require_model_content

CUDA_PROVIDER = "CUDAExecutionProvider"
_SILENT = 4  # At a lower log level, onnxruntime prints each error before it raises it.
# Two embeddings count as equal within this share of their length. In fp16, the batch size changes them by less.
_SAME_RESULT = 0.02
# onnxruntime never gives its GPU memory back to PyTorch, and 512 images would take about 9 GiB in a ResNet-50.
_GPU_BATCH_SIZE = 128
_CPU_BATCH_SIZE = 8  # The activations of a larger batch do not fit in a CPU's cache.
# onnxruntime reports a lack of memory with one of these messages, on either device.
_ARENA_IS_FULL = ("Failed to allocate memory", "is smaller than requested bytes")


def has_onnxruntime() -> bool:
    return find_spec("onnxruntime") is not None


class OnnxEmbedder(ImageEmbedder):
    """An embedder that runs an ONNX file. It takes its images in the host's memory, even when it runs on a GPU.

    Attributes:
        convention: The description of its input and its output.
        uses_gpu: Whether it runs on the GPU.
        gpu_failure: onnxruntime's error, if it failed on the GPU and therefore runs on the CPU.

    Raises:
        UserError: If the file cannot be loaded or run, or is not an embedder.
    """

    convention: Convention
    uses_gpu: bool
    gpu_failure: str | None = None

    def __init__(self, path: Path, options: ModelOptions | None = None, *, gpu: bool = False) -> None:
        require(has_onnxruntime(), "Running an ONNX file needs onnxruntime: pip install onnxruntime")
        warn_of_clash("onnxruntime")
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this when it is imported.
        require_model_content(path)
        options = options or ModelOptions()
        self.path = path
        probes = self._start_on_gpu(options) if gpu else self._start(options, gpu=False)
        if self.convention.batch is None and not self._takes_batches(probes):
            log.info("%s works on only one image at a time, so it will be slow.", path.name)
            self.convention = replace(self.convention, batch=1)

    def _start_on_gpu(self, options: ModelOptions) -> Tensor:
        """Call `_start` for the GPU, or for the CPU if that fails. A build may lack kernels for this GPU."""
        try:
            probes = self._start(options, gpu=True)
        except Exception as error:  # Running out of memory counts too.
            if not self.uses_gpu:
                raise
            reason = first_line(error.__cause__ or error)
        else:
            if not self.uses_gpu:
                log.warning("onnxruntime cannot use the GPU, and runs on the CPU. `facenoise doctor` says why.")
            return probes
        probes = self._start(options, gpu=False)  # If the model itself is at fault, this raises the error.
        self.gpu_failure = reason
        rank_log.warning("onnxruntime failed on the GPU, so %s runs on the CPU: %s", self.path.name, reason)
        return probes

    def _start(self, options: ModelOptions, *, gpu: bool) -> Tensor:
        """Open a session, read the convention and make the first call. Return two (3, H, W) images to test with."""
        import onnx
        import onnxruntime

        self.uses_gpu = gpu and CUDA_PROVIDER in onnxruntime.get_available_providers()
        with self._explained(_why_not_loaded):
            self.session = _open_session(self.path, gpu=self.uses_gpu)
            nodes = onnx.load(self.path, load_external_data=False).graph.node
        self.uses_gpu = CUDA_PROVIDER in self.session.get_providers()  # The provider is dropped if CUDA is missing.
        self.batch_size = _GPU_BATCH_SIZE if self.uses_gpu else _CPU_BATCH_SIZE

        self.convention = read_convention(self.path, self.session, [node.name for node in nodes], options)
        self.size = self.convention.size
        self.formats = self.convention.formats
        probes = torch.rand(2, 3, *self.size[::-1], generator=torch.Generator().manual_seed(0))
        probes[1] -= 1
        output = choose_output(self.path, self._outputs(probes[:1]), options.embedding)
        self.convention = replace(self.convention, output=output)
        return probes

    @cached_property
    def graph_digest(self) -> str:
        import onnx

        model = onnx.load(self.path)  # This also loads any weights that are in other files.
        return hashlib.sha256(model.graph.SerializeToString()).hexdigest()

    def fingerprint(self) -> str:
        text = f"{self.graph_digest} {self.formats[0]} {self.convention.output}"
        return hashlib.sha256(text.encode()).hexdigest()[:FINGERPRINT_DIGITS]

    def describe(self) -> str:
        return f"{super().describe()}, and {self.convention.describe()}"

    def forward(self, images: Tensor) -> Tensor:
        size = self.convention.batch or len(images)
        parts = [self._run(part, [self.convention.output])[0].reshape(size, -1) for part in images.split(size)]
        return torch.from_numpy(np.concatenate(parts)[: len(images)].astype(np.float32))

    def _outputs(self, image: Tensor) -> dict[str, Any]:
        """Return every output for one image, by name."""
        names = [output.name for output in self.session.get_outputs()]
        is_batched = (self.convention.batch or 1) > 1
        values = [value[:1] if is_batched and np.ndim(value) else value for value in self._run(image, names)]
        return dict(zip(names, values, strict=True))

    def _takes_batches(self, probes: Tensor) -> bool:
        """Return whether a batch works. A graph may declare any batch size, and still drop or mix its images."""
        alone = torch.cat([self.forward(probe[None]) for probe in probes])
        try:
            together = self.forward(probes)
        except (UserError, ValueError):
            return False
        return together.shape == alone.shape and not (together - alone).norm() > _SAME_RESULT * alone.norm()

    def _run(self, images: Tensor, outputs: list[str]) -> list[Any]:
        inputs = self.convention.prepare(images, self.formats[0])
        if self.convention.batch:
            inputs = np.resize(inputs, (self.convention.batch, *inputs.shape[1:]))
        cure = "Check that it is a face embedder that takes images of that shape."
        with self._explained(lambda error: f"failed on an input of shape {inputs.shape} ({first_line(error)}). {cure}"):
            return self.session.run(outputs, {self.convention.input: inputs})

    @contextmanager
    def _explained(self, problem: Callable[[Exception], str]) -> Iterator[None]:
        """Turn onnxruntime's errors into a `UserError` that states the `problem`, unless memory ran out."""
        try:
            yield
        except Exception as error:  # onnxruntime's errors share no base class.
            if any(words in str(error) for words in _ARENA_IS_FULL):
                raise (torch.OutOfMemoryError("CUDA out of memory") if self.uses_gpu else MemoryError()) from error
            if is_out_of_memory(error):
                raise
            raise UserError(f"{self.path} {problem(error)}") from error


def _why_not_loaded(error: Exception) -> str:
    """Return why onnxruntime refused a file, and the cure, worded to follow the file's path."""
    reason = first_line(error)
    if "INVALID_PROTOBUF" in reason or "No graph was found" in reason:
        cure = "It is cut or damaged, or has another format. Copy or download it again."
    elif re.search("external (data|initializer)", reason, re.IGNORECASE):
        cure = "Its weights are in a second file. Put a complete copy of that file beside it."
    else:
        cure = "This onnxruntime cannot run its graph. Upgrade onnxruntime, or export it with standard operators."
    return f"is not a usable ONNX file ({reason}). {cure}"


def session_options() -> Any:
    """Return onnxruntime's options for a new session."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _SILENT
    options.intra_op_num_threads = torch.get_num_threads()  # This obeys OMP_NUM_THREADS, which onnxruntime ignores.
    return options


def _open_session(path: Path, *, gpu: bool) -> Any:
    import onnxruntime

    providers: list[object] = ["CPUExecutionProvider"]
    if gpu:
        providers.insert(0, (CUDA_PROVIDER, {"device_id": torch.cuda.current_device(), "use_tf32": 0}))
    # onnxruntime's own fallback to the CPU prints to standard output, and does not cover a kernel that fails.
    return onnxruntime.InferenceSession(path, session_options(), providers=providers, enable_fallback=0)
