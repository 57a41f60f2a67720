"""Compares the tuned step with plain PyTorch. tests/gpu tests its CUDA graphs."""

import logging
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import final
from torch.testing import assert_close
from vector_runs import CASES, trainer

import facenoise
from facenoise import load_recipe
from facenoise.engine import compiling
from facenoise.networks.folding import folded_copy
from facenoise.recipe.shipped import shipped_recipes
from facenoise.speed.steps import PlainTrainer
from facenoise.training.build import build_method

CPU = torch.device("cpu")


@pytest.mark.parametrize("backbone", ["mobilefacenet", "iresnet18"])
def test_folding_batch_norm_changes_no_embedding(backbone):
    torch.manual_seed(0)
    net, images = (
        load_recipe("ms1mv0_arcface", [f"model.backbone={backbone}"]).model.build(),
        torch.randn(2, 3, 112, 112),
    )
    with torch.no_grad():
        net(images)  # This moves the statistics away from their initial values.
        assert_close(F.normalize(folded_copy(net)(images)), F.normalize(net.eval()(images)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("precision", "backbone", "error"), [("fp32", "mobilefacenet", 0.01), ("bf16", "tiny", 0.15)])
def test_the_tuned_step_has_the_baseline_s_loss_and_gradients(precision, backbone, error):
    settings = [f"model.backbone={backbone}", f"runtime.precision={precision}", "head.learn_scale=false"]
    recipe = load_recipe("ms1mv0_arcface", settings)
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


def compiled(case):
    return replace(CASES[case], runtime=replace(CASES[case].runtime, compile="on"))


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_benchmark_checks_every_recipe_and_reports_every_row(monkeypatch):
    monkeypatch.setattr("facenoise.speed.short_runs.load_recipe", small_recipe)
    rows = facenoise.benchmark(backbones=["tiny"], batch_sizes=[8], classes=50, check=True)
    steps = {row["name"].removeprefix("check, "): row["steps"] for row in rows if "steps" in row}
    assert set(steps) == {name for name in shipped_recipes() if name.startswith(("ms1mv0_", "cifar10_"))}
    # Six steps an epoch, for two epochs, and then Extended T's revision.
    assert [steps[f"ms1mv0_{name}"] for name in ("arcface", "triage", "extended_t3")] == [12, 12, 18]

    measured = {row["name"]: row for row in rows if "steps" not in row}
    epochs = [f"epoch, {name}" for name in ("ArcFace", "Extended T-3", "Triage")]
    assert list(measured) == [
        "training step",
        *epochs,
        "loading from records",
        "scan",
        "ONNX inference",
        "epoch, CIFAR",
    ]
    step = measured["training step"]
    assert step["speedup"] == pytest.approx(step["images_per_second"] / step["baseline_images_per_second"])
    for name in epochs:
        rate = measured[name]["images_per_second"]
        assert measured[name]["time_against_arcface"] * rate == pytest.approx(measured[epochs[0]]["images_per_second"])
        assert measured[name]["share_of_step_rate"] * step["images_per_second"] == pytest.approx(rate)
    # This is the size of the last layer in MB. Its gradient and momentum triple it.
    weights = 4 * 512 * 64 * 6 * 5 / 1e6
    assert 3 * weights < step["peak_memory_mb"] < 20 * weights


def small_recipe(name, settings):
    return load_recipe(name, ["model.backbone=small32", *settings])
