"""The guarantees that every method must keep, on one process."""

import shutil
from dataclasses import replace

import pytest
import torch
from helpers import final, noisy_vectors
from vector_runs import CASES, CLASSES, trainer

from facenoise import methods
from facenoise.engine.loop import Trainer
from facenoise.weights.checkpoint_files import list_checkpoints, read_state

# `make test` resumes these, and gives them every extreme. It runs the other cases on one extreme only.
LEADING = ("ce-arcface", "triage-arcface", "extended_t3-arcface", "evidentialmix-arcface")


def slow_unless(is_quick, *values):
    return pytest.param(*values, marks=[] if is_quick else [pytest.mark.slow])


def test_every_method_has_a_case():
    assert {type(recipe.method).__name__ for recipe in CASES.values()} | {"ArcFace"} == set(methods.__all__)


@pytest.mark.parametrize("case", [slow_unless(case in LEADING, case) for case in CASES])
def test_resuming_in_the_middle_of_each_stage_and_at_its_start_gives_the_same_bits(case, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # A checkpoint at every step would wait for the disk.
    unbroken = trainer(CASES[case], tmp_path / "unbroken")
    unbroken.run()
    expected = final(tmp_path / "unbroken")
    stops = {}
    for checkpoint in list_checkpoints(tmp_path / "unbroken/checkpoints")[:-1]:
        state = read_state(checkpoint)["state"]
        round_ = unbroken.rounds[state["round"]]
        stops.setdefault((round_.stage, round_.optim and round_.optim.name, state["step"] > 0), checkpoint)
    for checkpoint in stops.values():
        folder = tmp_path / checkpoint.name
        shutil.copytree(checkpoint, folder / "checkpoints" / checkpoint.name)
        trainer(replace(CASES[case], runtime=replace(CASES[case].runtime, checkpoint_minutes=9)), folder).run()
        torch.testing.assert_close(final(folder), expected, rtol=0, atol=0)


def identical_images():
    return torch.zeros(CLASSES * 8, 64), torch.arange(CLASSES * 8) % CLASSES


EXTREMES = {
    "no noise": lambda: noisy_vectors(CLASSES, 8, closed=0, outside=0, spread=0.1),
    "95% noise": lambda: noisy_vectors(CLASSES, 8, closed=0.5, outside=0.45),
    "constant losses": identical_images,
    "one image a class": lambda: noisy_vectors(CLASSES, 1),
}


@pytest.mark.parametrize(
    ("case", "extreme"),
    [slow_unless(case in LEADING or extreme == "95% noise", case, extreme) for case in CASES for extreme in EXTREMES],
)
def test_extreme_data_gives_neither_a_crash_nor_nan(case, extreme, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "save", lambda _: None)
    run = trainer(CASES[case], tmp_path, EXTREMES[extreme]())
    figures = [value for record in run.run() for value in record["figures"].values()]
    assert torch.tensor(figures).isfinite().all()
    assert all(tensor.isfinite().all() for tensor in run.method.state_dict().values())
