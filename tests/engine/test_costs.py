"""What a run's log says about its progress and its cost."""

from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from vector_runs import CASES, trainer

import facenoise
from facenoise import UserError
from facenoise.devices import CPU
from facenoise.engine import monitor
from facenoise.engine.loop import Trainer
from facenoise.engine.stepper import Stepper


def lines(monkeypatch, caplog, seconds, *, terminal=False):
    """Return the log of steps that take these `seconds`, with a batch of 512 and 1,000 steps in the run."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(monitor, "shows_bars", lambda: terminal)
    monkeypatch.setattr(monitor, "peak_memory", lambda _: 15.6e9)
    meter = monitor.CostMeter(CPU)
    with caplog.at_level("INFO", "facenoise"):
        for step, taken in enumerate(seconds, 1):
            clock.now += taken
            meter.count_step()
            meter.report(f"step {step}", 512, 1000 - step)
    return caplog.messages


def test_slow_steps_are_each_reported(monkeypatch, caplog):
    assert lines(monkeypatch, caplog, [90, 75, 75]) == [
        "The first step took 0:01:30, including start-up. Peak memory 15.6 GB.",
        "step 2: 6.8 images/s. Peak memory 15.6 GB. About 20:47:30 left, plus scans and evaluations.",
        "step 3: 6.8 images/s. Peak memory 15.6 GB. About 20:46:15 left, plus scans and evaluations.",
    ]


@pytest.mark.parametrize(("terminal", "steps"), [(False, [8, 68, 128]), (True, [8])])
def test_quick_steps_are_reported_without_their_start_up(monkeypatch, caplog, terminal, steps):
    found = lines(monkeypatch, caplog, [20, 1, 1, 3] + [0.5] * 130, terminal=terminal)
    assert [line.partition(" images/s")[0] for line in found] == [f"step {step}: 1,024.0" for step in steps]


def logged_epochs(case, folder, monkeypatch, caplog):
    """Train a case of `vector_runs`, and return its history and the log's summary of each epoch."""
    monkeypatch.setattr(Trainer, "save", lambda _: None)
    run = trainer(CASES[case], folder)
    run.evaluate = lambda: {"accuracy/toy": 91.234}
    with caplog.at_level("INFO", "facenoise"):
        history = run.run()
    return history, [line for line in caplog.messages if line.startswith(("Epoch", "Stage")) and ", step" not in line]


def test_the_log_has_a_few_explained_figures_and_the_files_have_all(tmp_path, monkeypatch, caplog):
    history, epochs = logged_epochs("extended_t3-arcface", tmp_path, monkeypatch, caplog)
    last = history[-1]["figures"]
    assert epochs[-1].startswith(
        f"Epoch 4/4 (revise): Fit {last['label_auc']:.1%}. Accuracy 91.23% on toy. "
        f"{last['noise_rate']:.0%} of the labels seem wrong"
    )
    assert [line.endswith(" left.") for line in epochs] == [True, True, True, False]
    assert caplog.text.count('"Fit" is how often') == 1

    hidden = {"loss", "weight", "overlap", "directions", "label_auc", "head_scale"}
    assert not hidden & set(" ".join(epochs).split())
    assert hidden <= set(EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["scalars"])
    assert all(f'"{name}"' in (tmp_path / "metrics.json").read_text() for name in hidden)


@pytest.mark.parametrize(
    ("case", "titles"),
    [
        ("dividemix-linear", ["Epoch 1/3 (warm-up)", "Epoch 2/3 (mix)", "Epoch 3/3 (mix)"]),
        ("rog-linear", ["Epoch 1/3 (train)", "Epoch 2/3 (train)", "Epoch 3/3 (train)", "Stage fit"]),
    ],
)
def test_the_log_has_one_line_for_each_epoch(case, titles, tmp_path, monkeypatch, caplog):
    _, epochs = logged_epochs(case, tmp_path, monkeypatch, caplog)
    assert [line.partition(":")[0] for line in epochs] == titles
    assert all("Fit" in line for line in epochs[:3])


@pytest.mark.parametrize(
    ("estimate", "caveat"),
    [
        (SimpleNamespace(settled=True), ""),
        (SimpleNamespace(settled=False), " (not reliable yet)"),
        (None, " (a rough estimate)"),
    ],
)
def test_the_log_says_whether_the_noise_rate_is_reliable(estimate, caveat):
    assert monitor.describe_figures({"noise_rate": 0.384}, estimate) == [f"38% of the labels seem wrong{caveat}."]


def test_a_real_run_logs_its_rate(train, caplog):
    with caplog.at_level("INFO", "facenoise"):
        train()
    assert "images/s. Peak memory" in caplog.text
    assert "meant for GPUs" not in caplog.text


def test_a_gpu_recipe_on_a_cpu_names_one_that_suits(faces, cifar, caplog):
    for name, data in (("cpu_triage", faces), ("ms1mv0_triage", faces), ("cifar10_ce", cifar)):
        facenoise.train(name, data=data, settings=["runtime.device=cpu"], dry_run=True)
    on_faces, on_cifar = [line for line in caplog.messages if "meant for GPUs" in line]
    assert "the recipe cpu_triage" in on_faces
    assert "frozen_cifar10" in on_cifar


def out_of_gpu_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.91 GiB. GPU 0 has a total capacity of…")


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (out_of_gpu_memory, "The GPU ran out of memory when asked for 1.91 GiB"),
        (lambda *_: torch.empty(1 << 60), f"The machine ran out of memory when asked for {1 << 62} bytes"),
        (lambda *_: bytearray(1 << 60), "The machine ran out of memory"),
    ],
)
def test_running_out_of_memory_names_the_fields_that_cure_it(train, monkeypatch, step, cause):
    monkeypatch.setattr(Stepper, "step", step)
    with pytest.raises(UserError, match=rf"{cause}\. .*head\.sample_rate.*schedule\.batch_size"):
        train()
