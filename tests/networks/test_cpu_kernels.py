import copy
import logging
import shutil
from functools import cache

import pytest
import torch
from torch import nn

from facenoise.networks import cpu_kernels
from facenoise.networks.layers import Layers

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def case(dtype=torch.float):
    """Return PyTorch's layers, an input, and a gradient. Neither the rows nor the channels divide evenly."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.BatchNorm2d(27), nn.PReLU(27))
    for parameter in layers.parameters():
        parameter.data.normal_()
    x = (3 * torch.randn(9, 27, 31, 29) + 2).to(dtype, memory_format=torch.channels_last)
    return layers, x, torch.randn_like(x) + 0.2 * x


def results(layers, x, incoming):
    y = layers(x.requires_grad_())
    return [y, *torch.autograd.grad(y, (x, *layers.parameters()), incoming), *layers.buffers()]


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float, torch.bfloat16])
def test_fused_batch_norm_and_prelu_are_pytorch_s(dtype):
    theirs, x, incoming = case(dtype)
    ours = results(Layers(*copy.deepcopy(theirs)), x, incoming)
    assert "NormPReLU" in ours[0].grad_fn.name()
    for a, b in zip(ours, results(theirs, x.float(), incoming), strict=True):
        assert (a.float() - b).norm() < (1e-5 if dtype == torch.float else 1e-2) * b.float().norm()


def test_without_a_compiler_it_says_so_once_and_uses_pytorch_s(monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(cpu_kernels, "_library", cache(cpu_kernels._library.__wrapped__))
    monkeypatch.setattr(logging.getLogger("facenoise"), "propagate", True)
    theirs, x, _ = case()
    ours = Layers(*copy.deepcopy(theirs))
    assert all(torch.equal(ours(x), theirs(x)) for _ in range(2))
    assert caplog.text.count("g++") == 1


def test_a_strided_depthwise_convolution_under_bf16_is_pytorch_s():
    _, x, _ = case(torch.bfloat16)
    theirs, incoming = nn.Sequential(nn.Conv2d(27, 27, 3, 2, 1, groups=27)), x[:, :, ::2, ::2].clone()
    with torch.autocast("cpu", torch.bfloat16):
        ours = results(Layers(*copy.deepcopy(theirs)), x, incoming)
    assert ours[0].dtype == torch.bfloat16
    for a, b in zip(ours, results(theirs, x.float(), incoming), strict=True):
        assert (a.float() - b).norm() < 1e-2 * b.norm()
