"""The contract of every method: a run that is stopped and resumed ends with the same bits."""

import errno
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compatibility.scenarios import STORE
from helpers import final, latest, write

from facenoise import UserError, files
from facenoise.engine.checkpoint import CheckpointWriter
from facenoise.engine.stepper import Stepper
from facenoise.errors import Stopped
from facenoise.recipe.shipped import recipe_files


class Stop(BaseException):
    pass


@pytest.mark.parametrize("recipe", ["ms1mv0_arcface", "ms1mv0_extended_t3"])
def test_stopping_after_every_step_and_preparation_changes_nothing(train, tmp_path, monkeypatch, recipe):
    train(recipe=recipe, out="unbroken")
    save, stops = CheckpointWriter.save, []

    def save_and_stop(writer, content, unchanging):
        save(writer, content, unchanging)
        stops.append(tuple(content["state"][name] for name in ("round", "step", "prepared")))
        raise Stop

    monkeypatch.setattr(CheckpointWriter, "save", save_and_stop)
    for _ in range(40):
        try:
            metrics = train("runtime.checkpoint_minutes=0", recipe=recipe, out="broken")
            break
        except Stop:
            torch.manual_seed(len(stops))
    assert len(stops) == len(set(stops)) >= 4 * len(metrics["history"])
    expected, found = final(tmp_path / "unbroken"), final(tmp_path / "broken")
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    assert found[1] == expected[1]


def test_a_crash_while_saving_keeps_the_last_checkpoint(train, tmp_path, monkeypatch):
    train(out="unbroken")
    save = torch.save

    def fail_in_the_second_round(content, file):
        if isinstance(content, dict) and content["state"]["round"] == 2:
            file.write(b"half a checkpoint")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(content, file)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch, "save", fail_in_the_second_round)
        train()
    assert [path.name.isdecimal() for path in (tmp_path / "run/checkpoints").iterdir()] == [True, True]
    train("runtime.workers=1")
    torch.testing.assert_close(final(tmp_path / "run")[0], final(tmp_path / "unbroken")[0], rtol=0, atol=0)


def after_step(monkeypatch, count, action):
    step, calls = Stepper.step, []

    def wrapped(self, *arguments):
        terms = step(self, *arguments)
        calls.append(1)
        if len(calls) == count:
            action(self.method, terms)
        return terms

    monkeypatch.setattr(Stepper, "step", wrapped)


@pytest.mark.parametrize("poisoned", [lambda _, terms: terms["loss"], lambda method, _: method.net.head.centres])
def test_nan_stops_the_run_and_spares_the_checkpoint(train, tmp_path, monkeypatch, poisoned):
    after_step(monkeypatch, 6, lambda *state: poisoned(*state).data.fill_(float("nan")))
    with pytest.raises(UserError, match="no longer finite in round 2, by step 3"):
        train()
    weights, history = final(tmp_path / "run")
    assert len(history) == 1
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_sigterm_saves_the_very_step(train, tmp_path, monkeypatch):
    after_step(monkeypatch, 5, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Stopped, match="after step 2 of round 2"):
        train()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert [latest(tmp_path / "run")["state"][name] for name in ("round", "step")] == [1, 2]


@pytest.mark.parametrize("name", ["state.pt", "shard-0.pt"])
@pytest.mark.parametrize("damage", ["cut", "bit", "gone"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, finished_run, tmp_path, caplog, name, damage):
    earlier, newest = sorted((shutil.copytree(finished_run, tmp_path / "run") / "checkpoints").iterdir())
    data = bytearray((newest / name).read_bytes())
    data[
        data.index(latest(finished_run)["method"]["net.head.centres" if "shard" in name else "trust"].numpy().tobytes())
    ] ^= 1
    write(newest / name, data if damage == "bit" else data[:-100])
    if damage == "gone":
        (newest / name).unlink()
    train()
    assert f"{newest} is damaged. Falling back to {earlier}." in caplog.messages
    assert len(list(newest.parent.glob("damaged-*"))) == 1
    torch.testing.assert_close(final(tmp_path / "run")[0], final(finished_run)[0], rtol=0, atol=0)


def test_with_every_checkpoint_damaged_the_run_does_not_start_afresh(train, finished_run, tmp_path):
    for state in shutil.copytree(finished_run, tmp_path / "run").glob("checkpoints/*/state.pt"):
        write(state, "junk")
    with pytest.raises(UserError, match="Every checkpoint"):
        train()


def test_a_new_run_resumes_without_a_word_about_defaults(train, caplog):
    for _ in range(2):
        train("schedule.epochs=1", recipe="ms1mv0_arcface")
    assert "Defaults have changed" not in caplog.text


def test_a_run_keeps_its_settings_when_a_release_changes_a_shipped_recipe(train, tmp_path, monkeypatch, caplog):
    shipped = shutil.copytree(recipe_files()["ms1mv0_arcface"].parent, tmp_path / "recipes")
    monkeypatch.setattr("facenoise.recipe.shipped._FOLDER", shipped)
    begun = train("method=gce", recipe="ms1mv0_arcface")["recipe"]
    for name, old, new in (("arcface", "margin=0.5", "margin=0.4"), ("gce", "q=0.2", "q=0.3")):
        path = shipped / f"ms1mv0_{name}.py"
        write(path, path.read_text().replace(old, new))

    for _ in range(2):
        assert train("method=gce", recipe="ms1mv0_arcface")["recipe"] == begun
    assert "The run keeps method.q=0.2 and head.margin=0.5." in caplog.text
    with pytest.raises(UserError, match=r"margin is 0\.5 there and 0\.4 here"):
        train("method=gce", "head.margin=0.4", recipe="ms1mv0_arcface")


def test_another_shipped_recipe_or_a_dropped_setting_is_no_changed_default(train, finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path / "run")
    with pytest.raises(UserError, match="clusters is 3 there and 2 here"):
        train(recipe="ms1mv0_extended_t2")
    train("head.learn_scale=false", "schedule.epochs=1", recipe="ms1mv0_arcface", out="fixed")
    with pytest.raises(UserError, match="learn_scale is False there and True here"):
        train("schedule.epochs=1", recipe="ms1mv0_arcface", out="fixed")


def test_an_edited_default_of_a_plug_in_is_refused(train, tmp_path):
    source = (STORE / "recipes/focal.py").read_text()
    train("schedule.epochs=1", recipe=write(tmp_path / "focal.py", source))
    with pytest.raises(UserError, match=r"gamma is 2\.0 there and 3\.0 here"):
        train("schedule.epochs=1", recipe=write(tmp_path / "focal.py", source.replace("2.0", "3.0")))


def test_two_jobs_cannot_share_a_folder(train, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0.1)
    with ThreadPoolExecutor() as other, files.locked(tmp_path / "run"):
        with pytest.raises(UserError, match="Another job is writing"):
            other.submit(train).result()
        assert [path.name for path in (tmp_path / "run").iterdir()] == [".lock"]
    assert train()["finished"]
