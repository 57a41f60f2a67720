"""Collapse: its measure, its warning, and the learned scale that avoids it."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import noisy_vectors
from torch import nn
from vector_runs import CASES, trainer

from facenoise.engine.health import diagnose, directions, label_auc
from facenoise.engine.loop import Trainer
from facenoise.methods import ArcFace
from facenoise.recipe import Head, Recipe, Schedule
from facenoise.report.run_report import write_report

FIXED = Recipe(method=ArcFace(), head=Head(learn_scale=False))
SOUND = {"directions": 20, "label_auc": 0.8}
COLLAPSED = {"directions": 2.4, "label_auc": 0.8}
GUESSING = {"directions": 20, "label_auc": 0.51}


@pytest.fixture(autouse=True)
def captured_log(monkeypatch):
    monkeypatch.setattr(logging.getLogger("facenoise"), "propagate", True)


def test_directions_are_the_participation_ratio():
    rows = torch.randn(50, 6) * torch.arange(6) + 3
    variances = np.linalg.eigvalsh(np.cov(rows.T))
    assert directions(rows) == pytest.approx(variances.sum() ** 2 / np.square(variances).sum(), rel=1e-4)
    assert directions(torch.cat([torch.eye(8)[:3], -torch.eye(8)[:3]])) == pytest.approx(3)
    assert directions(torch.randn(6).repeat(50, 1)) == 0


def test_favouring_the_large_classes_is_chance():
    labels = torch.tensor([0] * 7 + [1, 1, 2])
    assert label_auc(labels.bincount()[labels].float().repeat(10, 1), labels) == 0.5
    assert label_auc((labels[:, None] == labels).float(), labels) == 1


@pytest.mark.parametrize(
    ("epochs", "recipe", "classes", "message"),
    [
        ([SOUND, COLLAPSED, COLLAPSED], FIXED, 200, "2.4 of 512 directions"),
        ([COLLAPSED, {}, COLLAPSED], FIXED, 200, "head.learn_scale=true"),
        ([COLLAPSED, COLLAPSED], replace(FIXED, head=Head(learn_scale=True)), 200, "Halve head.scale"),
        ([GUESSING, GUESSING], FIXED, 200, "learning nothing"),
        ([COLLAPSED, SOUND, COLLAPSED], FIXED, 200, None),
        ([COLLAPSED, COLLAPSED, SOUND], FIXED, 200, None),
        ([COLLAPSED, COLLAPSED], FIXED, 4, None),
        ([{}, {}], FIXED, 200, None),
    ],
)
def test_only_a_fault_that_lasts_is_named(epochs, recipe, classes, message):
    problem = diagnose([{"steps": 100, "figures": figures} for figures in epochs], recipe, classes)
    assert message in problem if message else problem is None


def test_a_fixed_scale_collapses_under_noise_and_says_so_and_a_learned_one_does_not(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Trainer, "save", lambda _: None)
    data = noisy_vectors(classes=100, each=30, closed=0.25, outside=0.25, spread=2.0)
    schedule = Schedule(epochs=7, batch_size=64, lr=0.03, decay="cosine")

    def backbone():
        return nn.Sequential(nn.Linear(64, 12), nn.BatchNorm1d(12))

    def last_figures(learn_scale):
        recipe = replace(FIXED, head=Head(scale=64, learn_scale=learn_scale), schedule=schedule)
        return trainer(recipe, tmp_path / str(learn_scale), data, backbone, 12).run()[-1]["figures"]

    learned = last_figures(learn_scale=True)
    assert learned["directions"] > 8
    assert learned["head_scale"] < 16
    assert "collapsed" not in caplog.text
    assert last_figures(learn_scale=False)["directions"] < 4
    assert caplog.text.count("collapsed") == 2  # The warning is logged when it first applies, and at the end.


def test_a_network_that_is_reset_learns_its_scale_afresh(tmp_path):
    run = trainer(CASES["sub_center-arcface"], tmp_path)
    history = run.run()
    assert all("directions" in record["figures"] for record in history)
    assert history[-1]["figures"]["head_scale"] != pytest.approx(4)
    run.method.reset(run.method.net)
    assert run.method.net.head.scale.item() == pytest.approx(4)


def test_the_report_has_the_warning(train, tmp_path, monkeypatch):
    monkeypatch.setattr("facenoise.training.finishing.write_report", write_report)
    monkeypatch.setattr("facenoise.engine.health._PATIENCE", 1)
    metrics = train("schedule.lr=1e-9", "schedule.epochs=1", recipe="ms1mv0_arcface")
    assert metrics["warning"]
    assert metrics["warning"][:30] in (tmp_path / "run/report.html").read_text()
