"""Checkpoints are written while training continues, and take only a small share of the run's time."""

import os
import signal
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import latest
from vector_runs import CASES, trainer

from facenoise.engine import checkpoint, pacing
from facenoise.engine.checkpoint import CheckpointWriter, Shard, load_checkpoint
from facenoise.engine.loop import Trainer
from facenoise.errors import Stopped
from facenoise.recipe import Runtime
from facenoise.weights.checkpoint_files import list_checkpoints


@pytest.fixture
def disk(monkeypatch):
    """Block all writing of files until the event is set."""
    ready = threading.Event()
    write = checkpoint._write

    def held_write(*arguments):
        assert ready.wait(60), "Training waited for the disk."
        write(*arguments)

    monkeypatch.setattr(checkpoint, "_write", held_write)
    return ready


def test_what_changes_during_the_write_is_not_in_the_checkpoint(tmp_path, disk):
    weights = torch.zeros(3)
    centres = torch.zeros(2, 2)
    history = [{"loss": 1.0}]
    with CheckpointWriter(tmp_path, keep=2) as writer:
        writer.save({"weights": weights, "alias": weights.detach(), "head": Shard(centres, 2), "history": history})
        weights += 1
        centres += 1
        history.append({})
        assert writer.is_busy()
        assert list_checkpoints(tmp_path) == []
        disk.set()
    saved = load_checkpoint(tmp_path / "000001")
    assert (saved["weights"].sum(), saved["head"].sum(), saved["history"]) == (0, 0, [{"loss": 1.0}])
    assert saved["alias"].data_ptr() == saved["weights"].data_ptr()


def test_steps_go_on_while_a_checkpoint_is_written_and_no_second_one_starts(tmp_path, disk, monkeypatch):
    run = trainer(replace(CASES["ce-arcface"], runtime=Runtime(keep_checkpoints=99)), tmp_path)
    monkeypatch.setattr(pacing.SaveTimer, "is_due", lambda _: True)
    step = run._step

    def step_then_free_the_disk(*arguments):
        terms = step(*arguments)
        if run.state.step == 5:
            disk.set()
        return terms

    run._step = step_then_free_the_disk
    run.run()
    first, second, *_ = (load_checkpoint(path)["state"] for path in list_checkpoints(tmp_path / "checkpoints"))
    assert (first["step"], second["step"]) == (1, 5)


def test_sigterm_during_an_evaluation_lets_the_last_step_s_checkpoint_land(tmp_path, disk, monkeypatch):
    def validate(_):
        threading.Timer(0.2, disk.set).start()
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Trainer, "validate", validate)
    with pytest.raises(Stopped, match="Every finished step is saved"):
        trainer(replace(CASES["ce-arcface"], runtime=Runtime()), tmp_path).run()
    assert [latest(tmp_path)["state"][name] for name in ("round", "step")] == [0, 5]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def saves_in_ten_epochs(clock, cost):
    """Return the number of checkpoints within ten half-hour epochs, and the share of the time that saving takes."""
    timer = pacing.SaveTimer(minutes=2)
    between = 0
    for second in range(1, 18_001):
        clock.now += 1
        is_due = timer.is_due()
        between += is_due
        for _ in range(3 if second % 1800 == 0 else is_due):
            clock.now += cost
            timer.saved(cost)
    return between, 1 - 18_000 / clock.now


def test_cheap_saves_come_every_two_minutes(clock):
    assert saves_in_ten_epochs(clock, cost=0.125)[0] == 18_000 / 120


@pytest.mark.parametrize("cost", [2, 4, 8])
def test_dear_saves_take_under_two_percent_of_the_run(clock, cost, caplog):
    with caplog.at_level("INFO", "facenoise"):
        _, share = saves_in_ten_epochs(clock, cost)
    assert 0.014 < share < 0.02
    assert caplog.text.count("come less often") == 1


@pytest.mark.parametrize(
    ("seconds_a_step", "expected"),
    [(0.01, [1, 2, 4, 8, 16, 32, 50, 100, 120]), (0.5, [1, 2, 4, 8, 12, 16]), (75, [1, 2, 3, 4])],
)
def test_pauses_are_seconds_apart_whatever_a_step_takes(clock, seconds_a_step, expected):
    pauses = pacing.Pauses(0, last_step=120)
    for step in expected:
        assert pauses.next_step == step
        clock.now = step * seconds_a_step
        assert pauses.agree(step, True, False) == [True, False]
