"""The tuned path against plain PyTorch. No GPU is needed: a stand-in plays the CUDA graph."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import final
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from vector_runs import CASES, trainer

import facenoise
from facenoise import load_recipe
from facenoise.engine import compiling, graphs
from facenoise.engine.loop import Trainer
from facenoise.engine.stepper import Stepper
from facenoise.experiments.build import build_method
from facenoise.experiments.speed.baseline import PlainTrainer
from facenoise.models.folding import folded_copy

CPU = torch.device("cpu")


@pytest.mark.parametrize("backbone", ["mobilefacenet", "iresnet18"])
def test_folding_batch_norm_changes_no_embedding(backbone):
    torch.manual_seed(0)
    net, images = (
        load_recipe("ms1mv0_arcface", [f"model.backbone={backbone}"]).model.build(),
        torch.randn(2, 3, 112, 112),
    )
    with torch.no_grad():
        net(images)  # So that the statistics are not the initial ones.
        assert_close(F.normalize(folded_copy(net)(images)), F.normalize(net.eval()(images)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("precision", "backbone", "error"), [("fp32", "mobilefacenet", 0.01), ("bf16", "tiny", 0.15)])
def test_the_tuned_step_has_the_baseline_s_loss_and_gradients(precision, backbone, error):
    recipe = load_recipe("ms1mv0_arcface", [f"model.backbone={backbone}", f"runtime.precision={precision}"])
    labels, plain = torch.arange(8), PlainTrainer(recipe, 50, CPU, bf16=False)
    net, images = build_method(recipe, labels.numpy(), 50, CPU).net, torch.rand(8, 3, 112, 112) - 0.5
    plain.backbone.load_state_dict(net.backbone.state_dict())
    plain.centres.data.copy_(net.head.centres)
    ours, theirs = net(images).margin_loss(labels).mean(), plain.loss(images, labels)
    assert_close(ours, theirs, rtol=error / 20, atol=0)
    (ours + theirs).backward()
    for pair in (([net.head.centres], [plain.centres]), (net.backbone.parameters(), plain.backbone.parameters())):
        a, b = (torch.cat([p.grad.flatten() for p in parameters]) for parameters in pair)
        assert (a - b).norm() < error * b.norm()


class HostReads(TorchDispatchMode):
    """Notes each operation that would make the host wait for a GPU, or whose shape depends on values."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        masks = name.startswith("index") and isinstance(args[1], list | tuple)
        if name in ("_local_scalar_dense", "nonzero", "bincount", "_unique2", "masked_select", "equal") or (
            masks and any(index is not None and index.dtype == torch.bool for index in args[1])
        ):
            self.found.add(name)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("case", CASES)
def test_no_step_reads_a_value_on_the_host(case, tmp_path, monkeypatch):
    reads, step, calls = HostReads(), Stepper._step, []

    def watched(*arguments):
        calls.append(1)
        with reads:
            return step(*arguments)

    monkeypatch.setattr(Stepper, "_step", watched)
    monkeypatch.setattr(Trainer, "save", lambda _: None)
    monkeypatch.setattr("facenoise.engine.feed.Feed.steps", lambda *_: 1)
    trainer(CASES[case], tmp_path).run()
    assert (bool(calls), reads.found) == (True, set())


def replayed(step):
    """Like a real capture, it runs nothing, and each replay overwrites the same results."""
    terms = {}
    return terms, lambda: terms.update(step())


@pytest.mark.parametrize("case", ["extended_t3-sampled", "co_teaching-arcface", "dividemix-linear", "triage-arcface"])
def test_replaying_with_held_inputs_trains_as_eager_steps_do(case, tmp_path, monkeypatch):
    captures = []
    monkeypatch.setattr(graphs, "rehearse", lambda step: (step(), False))
    monkeypatch.setattr(graphs, "capture", lambda step: captures.append(1) or replayed(step))
    monkeypatch.setattr(graphs, "EAGER_STEPS", 1)
    for name, graph in (("eager", None), ("graph", graphs.StepGraph())):
        run = trainer(CASES[case], tmp_path / name)
        run.stepper.graph = graph
        run.run()
    assert captures
    assert_close(final(tmp_path / "graph"), final(tmp_path / "eager"), rtol=1e-4, atol=1e-4)


def test_a_step_that_cannot_be_captured_runs_eagerly_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(graphs, "rehearse", lambda step: (step(), True))
    monkeypatch.setattr(logging.getLogger("facenoise"), "propagate", True)
    graph = graphs.StepGraph()
    assert [graph.run("kind", lambda x: {"loss": 2 * x}, torch.tensor(i))["loss"] for i in range(7)] == [
        *range(0, 14, 2)
    ]
    assert caplog.text.count("runs eagerly") == 1


def compiled(case):
    return replace(CASES[case], runtime=replace(CASES[case].runtime, compile="on"))


def test_compiled_training_is_eager_training(tmp_path):
    runs = [trainer(compiled("triage-arcface"), tmp_path / "on"), trainer(CASES["triage-arcface"], tmp_path / "auto")]
    for run in runs:
        run.run()
    assert [run.method.net.tuned is not None for run in runs] == [True, False]
    assert_close(final(tmp_path / "on"), final(tmp_path / "auto"), rtol=1e-3, atol=1e-3)


def test_without_a_compiler_it_says_so_once_and_trains(tmp_path, monkeypatch, caplog):
    def refuse(*_, **__):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", refuse)
    monkeypatch.setattr(compiling, "compiler_problem", compiling.compiler_problem.__wrapped__)
    monkeypatch.setattr(logging.getLogger("facenoise"), "propagate", True)
    assert len(trainer(compiled("ce-arcface"), tmp_path).run()) == 3
    assert caplog.text.count("No working C++ compiler") == 1


def test_the_benchmark_checks_every_recipe_and_reports_every_row(monkeypatch):
    monkeypatch.setattr("facenoise.experiments.speed.families.load_recipe", small_recipe)
    rows = facenoise.benchmark(backbones=["tiny"], batch_sizes=[8], classes=50, check=True)
    checks, measured = [r for r in rows if "steps" in r], {r["name"]: r for r in rows if "steps" not in r}
    assert len(checks) > 35
    assert min(row["steps"] for row in checks) > 0
    assert {"training step", "loading from records", "epoch, Triage", "scan", "ONNX inference"} < measured.keys()
    assert np.min([(row["images_per_second"], row["peak_memory_mb"]) for row in measured.values()]) > 0
    step = measured["training step"]
    assert step["speedup"] == pytest.approx(step["images_per_second"] / step["baseline_images_per_second"])


def small_recipe(name, settings):
    return load_recipe(name, ["model.backbone=small32", *settings])
