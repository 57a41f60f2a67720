"""Embedding on a GPU that is short of memory, or that onnxruntime has no code for."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from coded_faces import photo
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

import facenoise
from facenoise import UserError
from facenoise.data.images import MemoryImages
from facenoise.embedding.embedded_set import embed_batches
from facenoise.embedding.embedders import TorchEmbedder
from facenoise.embedding.onnx_embedder import CUDA_PROVIDER, OnnxEmbedder
from facenoise.machine_check import machine

CUDA = torch.device("cuda")
FACES = MemoryImages([photo(person, 0) for person in range(140)])
NO_KERNEL = "CUDA error cudaErrorNoKernelImageForDevice:no kernel image is available for execution on the device"


@pytest.fixture
def provider(gpu, monkeypatch):
    """Give onnxruntime a CUDA provider, which computes on the CPU. The fixture's attributes set its faults."""
    state = SimpleNamespace(fits=10**6, lacks=None, starts=True, batches=[])

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, settings, providers, **options):
            self.on_gpu = providers[0][0] == CUDA_PROVIDER
            if self.on_gpu and not state.starts:
                raise RuntimeError("CUDNN failure 1001: CUDNN_STATUS_NOT_INITIALIZED")
            self.operators = {node.op_type for node in onnx.load(path).graph.node}
            super().__init__(path, settings, providers=providers[-1:], **options)

        def get_providers(self):
            return [CUDA_PROVIDER] * self.on_gpu + super().get_providers()

        def run(self, outputs, inputs):
            (images,) = inputs.values()
            if self.on_gpu and state.lacks in self.operators:
                raise Fail(NO_KERNEL)
            if len(images) > state.fits:
                raise RuntimeException("Failed to allocate memory for requested buffer of size 1644167168")
            state.batches.append(len(images))
            return super().run(outputs, inputs)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER, "CPUExecutionProvider"])
    monkeypatch.setattr("facenoise.embedding.embedded_set.default_workers", lambda _: 0)
    return state


def embedded(embedder):
    return torch.cat(list(embed_batches(embedder, FACES, CUDA))).cpu()


def test_the_batch_suits_the_provider_and_not_pytorchs_device(provider, reader, monkeypatch):
    embedded(OnnxEmbedder(reader, gpu=True))
    assert max(provider.batches) == 128
    provider.batches.clear()
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    embedded(OnnxEmbedder(reader, gpu=True))
    assert max(provider.batches) == 8


def test_onnxruntimes_batch_is_halved_until_it_fits(provider, reader):
    expected = embedded(OnnxEmbedder(reader, gpu=True))
    provider.fits = 20
    embedder = OnnxEmbedder(reader, gpu=True)
    torch.testing.assert_close(embedded(embedder), expected)
    assert (embedder.batch_size, embedder.uses_gpu) == (16, True)


def test_pytorchs_batch_is_halved_until_it_fits(provider):
    def fail_if_large(_, inputs):
        if len(inputs[0]) > 50:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 56, 56), torch.nn.Flatten()).to(CUDA)
    expected = embedded(TorchEmbedder(backbone))
    backbone.register_forward_pre_hook(fail_if_large)
    embedder = TorchEmbedder(backbone)
    torch.testing.assert_close(embedded(embedder), expected)
    assert embedder.batch_size == 35


def test_when_not_one_image_fits_the_message_is_about_memory(provider, reader, pair_list):
    provider.fits = 0
    with pytest.raises(UserError, match="ran out of memory"):
        facenoise.verify(reader, pair_list)


@pytest.mark.parametrize(("fault", "reason"), [({"lacks": "AveragePool"}, "no kernel"), ({"starts": False}, "CUDNN")])
def test_a_model_that_fails_on_the_gpu_runs_on_the_cpu_and_says_so(provider, reader, caplog, fault, reason):
    vars(provider).update(fault)
    embedder = OnnxEmbedder(reader, gpu=True)
    np.testing.assert_array_equal(embedded(embedder), embedded(OnnxEmbedder(reader)))
    (warning,) = caplog.messages
    assert "runs on the CPU" in warning
    assert reason in warning
    assert embedder.batch_size == 8


def test_the_doctor_notices_a_build_without_kernels_for_this_gpu(provider, tmp_path):
    assert machine._onnxruntime(CUDA, tmp_path).status == "ok"
    provider.lacks = "PRelu"  # Convolutions would still run, since cuDNN computes them.
    finding = machine._onnxruntime(CUDA, tmp_path)
    assert finding.status == "warning"
    assert "no kernel image" in finding.detail
