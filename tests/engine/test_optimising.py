"""Accumulation, fp16, AdamW and polynomial decay, and extending a run."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
import vector_runs
from helpers import final, latest, snapshot, write_folders
from torch import nn
from torch.testing import assert_close

from facenoise import UserError, methods
from facenoise.data.synthetic import synthetic_faces
from facenoise.engine.loop import Trainer
from facenoise.engine.loss_scale import LossScale
from facenoise.recipe import Head, Recipe, Runtime, Schedule
from facenoise.weights.checkpoint_files import list_checkpoints

SCHEDULE = replace(vector_runs.SCHEDULE, lr=0.01)
FIXED_SCALE = Head(learn_scale=False)  # The gradients of this loss are large enough to overflow fp16.


def trained(recipe, folder):
    run = vector_runs.trainer(recipe, folder)
    with mock.patch.object(Trainer, "save", lambda _: None):
        losses = [record["figures"].get("loss") for record in run.run()]
    return run.method.state_dict(), losses


@pytest.mark.parametrize("head", [Head(), Head(learn_scale=False, sample_rate=0.3)])
@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_small_steps_add_up_to_the_large_one(tmp_path, head, optimiser):
    whole = Recipe(method=methods.CE(), head=head, schedule=replace(SCHEDULE, optimiser=optimiser))
    in_parts = replace(whole, schedule=replace(whole.schedule, accumulate=4))  # 35 images split as 8, 9, 9 and 9.
    assert_close(trained(in_parts, tmp_path / "parts"), trained(whole, tmp_path / "whole"), rtol=1e-3, atol=1e-4)


def own_margin(cosine, quality):
    return (1.1 * cosine.acos()).cos() - 0.1 * (1 + quality)


VARIANTS = {
    "adaface": {"head": Head(kind="adaface", margin=0.4, learn_scale=False)},
    "combined, in parts": {
        "head": Head(kind="combined", learn_scale=False),
        "schedule": replace(vector_runs.SCHEDULE, accumulate=2),
    },
    "an own margin, in fp16": {"head": Head(kind=own_margin), "runtime": Runtime(precision="fp16")},
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("case", [case for case in vector_runs.CASES if case.endswith("-arcface")])
def test_every_method_trains_with_every_margin(tmp_path, case, variant):
    recipe = replace(vector_runs.CASES[case], **{"runtime": Runtime(), **VARIANTS[variant]})
    before = vector_runs.trainer(recipe, tmp_path / "untrained").method.net.backbone.weight
    weights, _ = trained(recipe, tmp_path)
    assert weights["net.backbone.weight"].isfinite().all()
    assert not torch.equal(weights["net.backbone.weight"], before)


def test_too_many_parts_are_refused(tmp_path):
    with pytest.raises(UserError, match="accumulate=18"):
        trained(Recipe(method=methods.CE(), schedule=replace(SCHEDULE, accumulate=18)), tmp_path)


def test_fp16_trains_as_fp32_does_once_its_scale_fits(tmp_path, monkeypatch):
    monkeypatch.setattr("facenoise.engine.loss_scale._FIRST_SCALE", 256.0)
    recipe = Recipe(method=methods.CE(), head=FIXED_SCALE, schedule=vector_runs.SCHEDULE)
    in_fp16 = trained(replace(recipe, runtime=Runtime(precision="fp16")), tmp_path / "fp16")
    assert_close(in_fp16, trained(recipe, tmp_path / "fp32"), rtol=0.01, atol=0.002)


def test_the_loss_scale_is_torchs():
    overflows = [True, True, *[False] * 150, True, *[False] * 100]
    weight = nn.Parameter(torch.ones(2))
    optimiser = torch.optim.SGD([weight], lr=0)
    ours = LossScale()
    theirs = torch.amp.GradScaler("cpu", growth_interval=100)
    for overflow in overflows:
        gradient = theirs.scale(torch.tensor([3.0, torch.inf if overflow else 4.0]))
        weight.grad = gradient.clone()
        assert ours.unscale(optimiser, {}) == overflow
        assert weight.grad[0] == 3
        weight.grad = gradient
        theirs.step(optimiser)
        theirs.update()
        assert ours.scale == theirs.get_scale()


def test_fp16_resumes_with_the_same_bits_across_overflows(tmp_path):
    runtime = replace(vector_runs.EVERY_STEP, precision="fp16")
    recipe = Recipe(
        method=methods.CE(),
        head=FIXED_SCALE,
        schedule=replace(SCHEDULE, optimiser="adamw", decay_norms=False),
        runtime=runtime,
    )
    whole = vector_runs.trainer(recipe, tmp_path / "whole")
    whole.stepper.loss_scale.scale.fill_(2.0**19)
    whole.run()
    assert whole.stepper.loss_scale.scale < 2**19
    assert whole.stepper.loss_scale.good_steps
    for number in (0, 8):
        checkpoint = list_checkpoints(tmp_path / "whole/checkpoints")[number]
        shutil.copytree(checkpoint, tmp_path / f"{number}/checkpoints" / checkpoint.name)
        vector_runs.trainer(recipe, tmp_path / str(number)).run()
        assert_close(final(tmp_path / str(number)), final(tmp_path / "whole"), rtol=0, atol=0)


def test_adamw_decays_weights_and_spares_norms_and_biases():
    layers = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))
    before = [parameter.detach().clone() for parameter in layers.parameters()]
    optimiser = (
        Schedule(optimiser="adamw", lr=0.1, weight_decay=0.5, decay_norms=False)
        .optim(layers)
        .build(layers.parameters())
    )
    for parameter in layers.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimiser.step()
    assert_close(list(layers.parameters()), [0.95 * before[0], *before[1:]])


def test_polynomial_decay_starts_where_the_ramp_ends():
    schedule = Schedule(epochs=10, lr=1, decay="polynomial", power=2, ramp=0.2)
    assert [schedule.lr_at(epoch) for epoch in (1, 2, 6, 10)] == pytest.approx([0.505, 1, 0.25, 0])


def test_an_extended_run_keeps_the_centres_of_those_whom_it_knows(train, faces, tmp_path):
    train("schedule.epochs=12", "schedule.lr=0.05", recipe="ms1mv0_arcface", out="first")
    finished_run = tmp_path / "first"
    more = shutil.copytree(faces, tmp_path / "more")
    (more / "person_0003").rename(more / "a newcomer")  # The labels of the first three people move up by one.
    before = snapshot(finished_run)
    train("schedule.epochs=1", "schedule.lr=1e-12", recipe="ms1mv0_arcface", data=more, extend=finished_run)
    old, new = (latest(run)["method"] for run in (finished_run, tmp_path / "run"))
    assert_close(new["net.head.centres"][1:], old["net.head.centres"][[0, 1, 2, 4, 5, 6]])
    assert not torch.allclose(new["net.head.centres"][0], old["net.head.centres"][3], atol=1e-3)
    assert_close(new["net.head.scale_logit"], old["net.head.scale_logit"])
    assert snapshot(finished_run) == before

    namesakes = write_folders(tmp_path / "namesakes", synthetic_faces(7, 10, seed=1))
    train(
        "schedule.epochs=1", "schedule.lr=1e-12", recipe="ms1mv0_arcface", data=namesakes, extend=finished_run, out="b"
    )
    assert not (latest(tmp_path / "b")["method"]["net.head.centres"] == old["net.head.centres"]).any()

    with pytest.raises(UserError, match="has another shape"):
        train("head.sub_centres=2", out="other", extend=finished_run)
    with pytest.raises(UserError, match="--out must differ from --extend"):
        train(extend=tmp_path / "run")
