import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import picture, snapshot, write, write_folders, write_rec
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import facenoise
from facenoise import UserError
from facenoise.data.synthetic import synthetic_faces
from facenoise.engine.state import State
from facenoise.recipe import Model, Schedule
from facenoise.training.run_data import open_run_data
from facenoise.weights.backbone_files import initialise_backbone, load_backbone


def test_the_run_folder(finished_run):
    metrics = json.loads((finished_run / "metrics.json").read_text())
    assert [record["stage"] for record in metrics["history"]] == ["warm-up", "reweight", "reweight", "revise"]
    assert metrics["data"] == {"images": 63, "classes": 7, "validation_images": 7, "benchmarks": ["toy"]}
    assert json.loads((finished_run / "label_map.json").read_text())["classes"][6] == "person_0006"
    logged = EventAccumulator(str(finished_run / "tensorboard")).Reload().Scalars("accuracy/toy")
    assert len(logged) == 4
    assert logged[-1].value == pytest.approx(metrics["verification"][0]["accuracy"])


@pytest.mark.slow
def test_the_demo_learns_and_finds_the_noise(tmp_path):
    metrics = facenoise.train(
        "demo", out=tmp_path, settings=["data.identities=40", "schedule.epochs=6", "schedule.batch_size=32"]
    )
    assert metrics["verification"][0]["accuracy"] > 85
    assert metrics["injected_noise"]["noise_rate"] == pytest.approx(0.4, abs=0.02)
    assert metrics["estimated_noise"]["noise_rate"] == pytest.approx(0.4, abs=0.12)
    assert facenoise.inspect(tmp_path / "data")["images"] == metrics["data"]["images"]
    verdicts = re.findall(r"truly (\w+)", (tmp_path / "report.html").read_text())
    assert len(verdicts) == 36
    assert verdicts.count("clean") <= 3


@pytest.mark.parametrize(("images", "classes"), [(33, 3), (5, 2), (6, 6)])
def test_awkward_sizes(train, tmp_path, images, classes):
    data = write_rec(tmp_path / "set", [(i, i % classes, picture((7 * i, 90, 0))) for i in range(images)])
    history = train("schedule.batch_size=32", "data.validation=0", data=data)["history"]
    assert len(history) == 4
    assert all(math.isfinite(value) for record in history for value in record["figures"].values())


def test_bad_images_are_skipped_and_counted(train, faces, tmp_path):
    data = shutil.copytree(faces, tmp_path / "set")
    write(data / "person_0002/03.jpg", b"junk")
    assert train(data=data)["skipped_images"] == 1


def test_fine_tuning_starts_from_the_backbone_alone(train, finished_run, tmp_path):
    fewer = write_folders(tmp_path / "set", synthetic_faces(4, 8, seed=1))
    train(f"model.init={finished_run}", "schedule.lr=1e-12", recipe="ms1mv0_arcface", data=fewer)
    before, after = (list(load_backbone(run).parameters()) for run in (finished_run, tmp_path / "run"))
    torch.testing.assert_close(after, before)
    with pytest.raises(UserError, match="embedding_size=32, not 8"):
        train(f"model.init={finished_run}", "model.embedding_size=8", out="other")
    assert not (tmp_path / "other").exists()


def test_a_plain_state_dict_with_a_prefix_initialises_a_backbone(tmp_path):
    theirs, ours = Model(backbone="mbf").build(), Model(backbone="mbf").build()
    torch.save({f"module.{name}": value for name, value in theirs.state_dict().items()}, tmp_path / "model.pt")
    initialise_backbone(ours, tmp_path / "model.pt")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_another_runs_folder_is_refused_and_untouched(train, faces, finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path / "run")
    write(tmp_path / "photos/holiday.jpg", "mine")
    other = write_folders(tmp_path / "set", synthetic_faces(7, 10, seed=1))
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=r"method\.class is 'ExtendedT' there and 'ArcFace' here"):
        train(recipe="ms1mv0_arcface")
    with pytest.raises(UserError, match="holds a run on other data"):
        train(data=other)
    with pytest.raises(UserError, match="is not a run folder"):
        train(out="photos")
    assert snapshot(tmp_path) == before


def test_a_finished_run_takes_moved_data_and_new_benchmarks(train, faces, finished_run, pair_list, tmp_path):
    checkpoints = shutil.copytree(finished_run, tmp_path / "run") / "checkpoints"
    before = snapshot(checkpoints)
    facenoise.pack(faces, tmp_path / "packed")
    facenoise.pack(pair_list, tmp_path / "packed/beside.bin")
    assert [row["name"] for row in train(data=tmp_path / "packed")["verification"]] == ["beside"]
    assert snapshot(checkpoints) == before


def test_unaligned_photos_are_refused_before_anything_is_written(train, pair_list, tmp_path):
    raw = write_rec(tmp_path / "raw", [(i, i % 2, picture(size=250)) for i in range(8)])
    with pytest.raises(UserError, match="is 250×250, not an aligned 112×112 crop"):
        train(data=raw)
    benchmark = shutil.copytree(pair_list.parent, tmp_path / "pairs")
    write(benchmark / "p_0019/01.jpg", picture(size=250))
    with pytest.raises(UserError, match=r"toy: p_0019/01\.jpg is 250×250"):
        train(eval=[benchmark])
    assert not (tmp_path / "run").exists()


def test_checkpoints_run_no_code_and_carry_a_version(tmp_path):
    torch.save({"format": 1, "recipe": Path("an object")}, tmp_path / "object.pt")
    torch.save({"format": 99}, tmp_path / "future.pt")
    with pytest.raises(UserError, match="holds more than tensors"):
        load_backbone(tmp_path / "object.pt")
    with pytest.raises(UserError, match="has format 99"):
        load_backbone(tmp_path / "future.pt")


def test_the_best_epoch_is_the_latest_that_is_not_clearly_worse():
    state, method = State(), torch.nn.Linear(1, 1)
    for epoch, accuracy in enumerate([0.3, 0.5, 0.48, 0.4]):
        torch.nn.init.constant_(method.bias, epoch)
        state.offer_best("stage", accuracy, 100, method)
    assert state.best["weights"]["bias"] == 2


def test_schedules():
    assert [Schedule().lr_at(epoch) for epoch in (0, 4.99, 5, 10, 15)] == pytest.approx([0.1, 0.1, 0.01, 1e-3, 1e-4])
    cosine = Schedule(epochs=10, decay="cosine", ramp=0.2)
    assert [cosine.lr_at(epoch) for epoch in (0, 2, 6, 10)] == pytest.approx([0.001, 0.1, 0.05, 0])


def test_noisy_lfw_is_the_stated_protocol(shared, unpacked):
    settings = [f"data.path={unpacked / 'lfw-112'}", f"data.exclude={shared / 'protocols/lfw_also_in_cfp.txt'}"]
    noisy, oracle = (
        open_run_data(facenoise.load_recipe(f"noisy_lfw_{name}", settings)) for name in ("arcface", "oracle")
    )
    assert (len(noisy.train), len(noisy.train.classes), len(oracle.train)) == (3618, 351, 3618 - 1447)
    assert (noisy.pair_sets[0].same.sum(), (~noisy.pair_sets[0].same).sum()) == (2593, 20_000)

    def people(images):
        return {images.name(i).split("/")[0] for i in range(len(images))}

    assert not people(noisy.train.images) & people(noisy.pair_sets[0].images)
