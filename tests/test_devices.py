from types import SimpleNamespace

import pytest
import torch
from helpers import write
from simulated_cuda import simulated_cuda

import facenoise
from facenoise import UserError
from facenoise.devices import CPU, pick_device
from facenoise.progress import warn_once


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    """A machine with a GPU whose driver is too old for its PyTorch."""

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    write(tmp_path / "nvidia-smi", "#!/bin/sh\necho 535.104.05\necho 535.104.05\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    warn_once.cache_clear()


def test_auto_says_once_why_it_passes_over_the_gpu(old_driver, caplog):
    assert pick_device() == pick_device() == CPU
    (warning,) = caplog.messages
    assert "built for CUDA 13.0, and cannot use the GPU with driver 535.104.05" in warning
    assert "too old (found version 12020). Update the driver" in warning


def test_asking_for_the_gpu_gives_the_same_cause(old_driver):
    with pytest.raises(UserError, match=r"driver 535\.104\.05.*runtime\.device=cpu"):
        pick_device("cuda")


def test_a_cpu_build_on_a_gpu_machine(old_driver, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert pick_device() == CPU
    assert "is a CPU build" in caplog.text


@pytest.mark.parametrize(("variable", "value"), [("CUDA_VISIBLE_DEVICES", ""), ("PATH", "nowhere")])
def test_nothing_is_said_of_a_gpu_that_is_hidden_or_absent(old_driver, monkeypatch, caplog, variable, value):
    monkeypatch.setenv(variable, value)
    assert pick_device() == CPU
    assert caplog.messages == []


def test_the_doctor_fails_the_driver(old_driver, monkeypatch):
    monkeypatch.setattr("facenoise.commands.doctor.quick_checks", lambda _: [])
    failed = [row for row in facenoise.doctor() if row["status"] == "failed"]
    assert [(row["name"], "Update the driver" in row["detail"]) for row in failed] == [("driver", True)]


@pytest.fixture
def kernels(monkeypatch):
    """A GPU that PyTorch sees. Set `error` to make its kernels fail. `devices` records where they were started."""
    state = SimpleNamespace(error=None, devices=[])
    ones = torch.ones

    def first_kernel(*shape, device=None, **options):
        if device is not None and torch.device(device).type == "cuda":
            state.devices.append(device)
            if state.error:
                raise RuntimeError(f"CUDA error: {state.error}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")
        return ones(*shape, device=device, **options)

    warn_once.cache_clear()
    monkeypatch.setattr(torch, "ones", first_kernel)
    with simulated_cuda():
        yield state


@pytest.mark.parametrize(
    ("error", "cure"),
    [("no kernel image is available for execution on the device", "built for this GPU"), ("out of memory", "is full")],
)
def test_a_gpu_that_cannot_run_a_kernel_is_not_trusted(kernels, caplog, monkeypatch, error, cure):
    kernels.error = error
    assert pick_device() == CPU
    assert cure in caplog.text
    with pytest.raises(UserError, match=cure):
        pick_device("cuda")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match=f"{cure}.*whole job"):
        pick_device()


def test_each_process_of_a_job_tries_only_its_own_gpu(kernels, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert pick_device().type == "cuda"
    assert kernels.devices == [torch.device("cuda", 3)]
