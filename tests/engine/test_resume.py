"""The contract of every method: a run that is stopped and resumed ends with the same bits."""

import pytest
import torch

from facenoise import UserError
from facenoise.engine import loop
from facenoise.engine.checkpoint import load_checkpoint


class Stop(BaseException):
    pass


def final(folder):
    content = load_checkpoint(folder / "checkpoints/last.pt")
    return content["method"], [record["figures"] for record in content["state"]["history"]]


@pytest.mark.parametrize("recipe", ["ms1mv0_arcface", "ms1mv0_extended_t3"])
def test_stopping_after_every_step_and_preparation_changes_nothing(train, tmp_path, monkeypatch, recipe):
    train(recipe=recipe, out="unbroken")
    save, stops = loop.save_checkpoint, []

    def save_and_stop(path, content):
        save(path, content)
        stops.append(tuple(content["state"][name] for name in ("round", "step", "prepared")))
        raise Stop

    monkeypatch.setattr(loop, "save_checkpoint", save_and_stop)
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
        if content["state"]["round"] == 2:
            file.write(b"half a checkpoint")
            raise OSError("No space left on device")
        save(content, file)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch, "save", fail_in_the_second_round)
        train()
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["last.pt"]
    train("runtime.workers=1")
    torch.testing.assert_close(final(tmp_path / "run")[0], final(tmp_path / "unbroken")[0], rtol=0, atol=0)


@pytest.mark.parametrize("poisoned", ["loss", "weights"])
def test_nan_stops_the_run_and_spares_the_checkpoint(train, tmp_path, monkeypatch, poisoned):
    step = loop.Trainer._step

    def poison(self, *arguments):
        terms = step(self, *arguments)
        if (self.state.round, self.state.step) == (1, self.train.steps - 1):
            (terms["loss"] if poisoned == "loss" else self.method.net.head.centres).data.fill_(float("nan"))
        return terms

    monkeypatch.setattr(loop.Trainer, "_step", poison)
    with pytest.raises(UserError, match=r"no longer finite in round 2.*last\.pt is intact"):
        train()
    weights, history = final(tmp_path / "run")
    assert len(history) == 1
    assert all(tensor.isfinite().all() for tensor in weights.values())
