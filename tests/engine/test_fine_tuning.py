"""Runs that start from a pretrained model or have a teacher, and what they tell the user."""

import json
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import final, noisy_vectors, write_folders
from launch import assert_succeeded, ranks
from vector_runs import CASES, trainer

import facenoise
from facenoise import UserError
from facenoise.caching import cache_subfolder
from facenoise.data.loading.augment import Augment
from facenoise.data.synthetic import synthetic_faces
from facenoise.embedding.embedders import TorchEmbedder
from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.embedding.onnx_import import synthetic_inputs
from facenoise.evaluation.comparing import difference
from facenoise.evaluation.metrics import score_cosines
from facenoise.evaluation.pair_set import PairSet, assign_folds
from facenoise.files import sha256_of
from facenoise.networks.imitation import Imitation
from facenoise.networks.inputs import PixelFormat
from facenoise.plugin import OneLoss, with_teacher
from facenoise.recipe import Model, Runtime, load_recipe
from facenoise.training.outcome import describe_outcome
from facenoise.training.resolving import resolve_recipe
from facenoise.training.run_folder import RunFolder
from facenoise.weights import pretrained
from facenoise.weights.backbone_files import load_backbone
from facenoise.weights.checkpoint_files import list_checkpoints

SHORT = ["schedule.epochs=2", "schedule.batch_size=16", "runtime.device=cpu", "model.distillation=30"]
IMAGES = synthetic_inputs(3)


@pytest.fixture
def start(finished_run, tmp_path):
    return shutil.copy(finished_run / "model.onnx", tmp_path / "start.onnx")


@pytest.fixture
def tune(train, faces, tmp_path):
    """Runs the shipped recipe with none of `train`'s settings for the network."""

    def run(*settings, out="run", **options):
        return facenoise.train("finetune", data=faces, out=tmp_path / out, settings=[*SHORT, *settings], **options)

    return run


def test_an_onnx_file_is_all_that_a_run_needs(start, faces, pair_list, tmp_path):
    run = tmp_path / "run"
    metrics = facenoise.train(
        "finetune", data=faces, eval=[pair_list], out=run, settings=[*SHORT, f"model.init={start}"]
    )
    assert (metrics["recipe"]["model"]["backbone"], metrics["recipe"]["model"]["embedding_size"]) == ("onnx", 32)
    assert [record["stage"] for record in metrics["history"]] == ["triage", "triage"]
    (untouched,) = facenoise.verify(start, pair_list)
    assert metrics["verification_before"][0]["auc"] == pytest.approx(untouched.auc, abs=0.01)
    assert "before training" in metrics["outcome"]["scores"][0]
    assert metrics["outcome"]["scores"][0] in (run / "report.html").read_text()

    original = OnnxEmbedder(start).forward(IMAGES)
    assert (run / "model.onnx").stat().st_size < 1.1 * start.stat().st_size
    start.unlink()
    tuned = OnnxEmbedder(run / "model.onnx").forward(IMAGES)
    torch.testing.assert_close(TorchEmbedder(load_backbone(run)).forward(IMAGES), tuned, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(tuned, original, atol=1e-3)
    assert F.cosine_similarity(tuned, original).min() > 0.8


def test_a_pack_is_fine_tuned_by_its_name(tune, start, tmp_path, monkeypatch):
    embedder = pretrained.Pretrained("w600k_r50.onnx", sha256_of(start))
    monkeypatch.setitem(pretrained.PACKS, "buffalo_l", pretrained.Pack(embedder, embedder))
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(start, cache_subfolder("models") / embedder.file)
    assert tune("model.init=buffalo_l")["recipe"]["model"]["backbone"] == "onnx"


def test_it_resumes_exactly_without_the_starting_model(tune, start, finished_run, tmp_path):
    settings = [f"model.init={start}", f"model.teacher={finished_run}", "runtime.checkpoint_minutes=0"]
    tune(*settings, "runtime.keep_checkpoints=99", out="whole")
    stopped = shutil.copytree(tmp_path / "whole", tmp_path / "stopped")
    for checkpoint in list_checkpoints(stopped / "checkpoints")[3:]:
        shutil.rmtree(checkpoint)
    start.unlink()
    tune(*settings, out="stopped")
    torch.testing.assert_close(final(stopped), final(tmp_path / "whole"), rtol=0, atol=0)


def test_a_fine_tuned_run_can_be_extended(tune, start, tmp_path):
    tune(f"model.init={start}")
    tune("schedule.lr=1e-12", out="more", extend=tmp_path / "run")
    first, second = (final(tmp_path / name)[0] for name in ("run", "more"))
    for name in ("net.head.centres", *(name for name in first if ".changes." in name)):
        torch.testing.assert_close(second[name], first[name])


@pytest.mark.slow
def test_two_processes_train_as_one_does(tune, start, finished_run, faces, tmp_path):
    settings = [f"model.init={start}", f"model.teacher={finished_run}", "runtime.precision=fp32"]
    tune(*settings, out="one")
    command = ["-m", "facenoise", "train", "finetune", "--data", faces, "--out", tmp_path / "two", "--set", *SHORT]
    assert_succeeded(ranks(2, *command, *settings))
    one, two = (TorchEmbedder(load_backbone(tmp_path / name)).forward(IMAGES) for name in ("one", "two"))
    untouched = OnnxEmbedder(start).forward(IMAGES)
    assert (one - two).norm() < 0.05 * (one - untouched).norm()
    assert (tmp_path / "two/audit/samples.csv").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in facenoise.recipe.shipped.shipped_recipes() if "ms1mv0" in name])
def test_every_method_trains_an_onnx_file(name, tune, start):
    method = name.removeprefix("ms1mv0_")
    settings = {"s2e": ["method.groups=1", "method.trials=1", "method.subset=1"]}.get(method, [])
    if "teaching" in method or method == "jocor":
        settings = ["method.forget_rate=0.2"]
    history = tune(f"model.init={start}", f"method={method}", "data.validation=0.1", *settings)["history"]
    assert np.isfinite([value for record in history for value in record["figures"].values()]).all()
    assert method == "dmi" or "warm-up" not in {record["stage"] for record in history}


def test_another_trainers_weights_keep_their_pixel_format(tune, tmp_path):
    theirs = Model(backbone="tiny", embedding_size=24).build().eval()
    torch.save(theirs.state_dict(), tmp_path / "theirs.pt")
    tune(f"model.init={tmp_path / 'theirs.pt'}", "model.channels=bgr", "model.scaling=0..1", "schedule.lr=1e-12")
    expected = TorchEmbedder(theirs, [PixelFormat("bgr", "0..1")]).forward(IMAGES)
    torch.testing.assert_close(TorchEmbedder(load_backbone(tmp_path / "run")).forward(IMAGES), expected)


def test_frozen_layers_and_statistics_stay(tune, finished_run, tmp_path):
    tune(f"model.init={finished_run}", "model.freeze=0.5")
    before, after = (load_backbone(run).state_dict() for run in (finished_run, tmp_path / "run"))
    kernels = [before[name].equal(after[name]) for name in before if before[name].dim() > 1]
    assert kernels == [True] * (len(kernels) // 2) + [False] * (len(kernels) - len(kernels) // 2)
    assert all(before[name].equal(after[name]) for name in before if "running" in name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.init={start}", "model.backbone=tiny"], "has model.backbone=onnx, not tiny"),
        (["model.init={start}", "model.dropout=0.1"], "has model.dropout=0.0"),
        (["model.init={start}.onnx"], "does not exist"),
        (["model.init={start}", "model.teacher={start}", "method=gce"], "GCE takes no model.teacher"),
        (["model.backbone=onnx", "model.freeze=0"], "needs an ONNX file as model.init"),
        (["model.backbone=tiny"], "Give it with --set model.init"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, message, tune, start, tmp_path):
    with pytest.raises(UserError, match=message):
        tune(*(setting.format(start=start) for setting in settings))
    assert not (tmp_path / "run").exists()


def test_a_run_of_the_first_finetune_recipe_keeps_its_settings(finished_run, tmp_path):
    stored = json.loads((finished_run / "recipe.json").read_text())["recipe"]
    stored["method"] = {
        "class": "Triage",
        "warmup": 0.15,
        "interval": 1,
        "relabel": 0.7,
        "negatives": 1.0,
        "resample": True,
    }
    stored["model"] = {"backbone": "mobilefacenet", "embedding_size": 512, "init": "gone"}
    stored["head"] = {"scale": 32.0, "learn_scale": False, "margin": 0.5}
    stored["schedule"] = {
        "epochs": 5,
        "batch_size": 64,
        "optimiser": "sgd",
        "lr": 0.005,
        "ramp": 0.2,
        "decay": "cosine",
        "weight_decay": 5e-4,
    }
    stored["data"] = {"augment": {"flip": True}}
    (tmp_path / "recipe.json").write_text(json.dumps({"format": 1, "recipe": stored}))
    recipe, _ = resolve_recipe("cpu_finetune", RunFolder(tmp_path), settings=["model.init=gone"])
    assert recipe.model == Model(init="gone", warm_start=False)
    assert (recipe.schedule.lr, recipe.schedule.optimiser, recipe.data.augment) == (0.005, "sgd", Augment())
    assert (recipe.method.warmup, recipe.method.interval, recipe.method.negatives) == (0.15, 1, 1)


def run_on_vectors(case, folder, **changes):
    data = noisy_vectors(classes=20, each=30, spread=0.5)
    recipe = replace(CASES[case], runtime=Runtime(), **changes)
    identity = torch.nn.Linear(64, 64, bias=False)
    identity.weight.data = torch.eye(64)
    return trainer(recipe, folder, data, lambda: identity, width=64), data


def test_the_centres_start_at_the_centroids_of_the_right_labels(tmp_path):
    still = replace(CASES["triage-warm"].schedule, lr=1e-12)
    run, (vectors, labels, true) = run_on_vectors("triage-warm", tmp_path, schedule=still)
    run.run()
    centroids = torch.stack([F.normalize(vectors)[(labels == c) & (true == labels)].mean(0) for c in range(20)])
    assert F.cosine_similarity(run.method.net.head.centres, centroids).min() > 0.99


@pytest.mark.parametrize("case", ["triage-taught", "extended_t3-taught", "evidentialmix-taught"])
def test_a_teacher_replaces_the_scans_and_every_face_is_drawn(case, tmp_path):
    cold = replace(CASES[case].model, init=None)
    run, (_, labels, true) = run_on_vectors(case, tmp_path, model=cold)
    scanned, taught = [], set()
    scan, imitate = run.scan, run.method.net.imitation.forward
    run.scan = lambda function, ids=None: scanned.append(ids is None) or scan(function, ids)
    run.method.net.imitation.forward = lambda s, t: taught.update(map(tuple, t.tolist())) or imitate(s, t)
    run.run()
    assert not any(scanned)
    assert len(taught) > 0.9 * len(labels)
    assert ((run.method.noise_estimate().kinds.argmax(1) == 0) == (true == labels)).float().mean() > 0.97


@dataclass(frozen=True, kw_only=True)
class OnlyDistillation(OneLoss):
    takes_teacher = True

    def loss(self, net, batch):
        return with_teacher({}, net, net.features(batch.images), batch)


def test_distillation_alone_is_not_said_to_learn_nothing(tmp_path, caplog):
    case = CASES["ce-taught"]
    schedule = replace(case.schedule, epochs=15, lr=0.01)
    recipe = replace(case, method=OnlyDistillation(), model=Model(teacher="it"), schedule=schedule, runtime=Runtime())
    history = trainer(recipe, tmp_path, noisy_vectors(classes=20, each=30)).run()
    assert history[-1]["figures"]["distillation"] < 0.1 * history[0]["figures"]["distillation"]
    assert "learning nothing" not in caplog.text


@pytest.mark.parametrize(("teacher_size", "student_size"), [(12, 6), (6, 6), (6, 12)])
def test_a_student_that_has_the_teachers_cosines_has_no_loss(teacher_size, student_size):
    torch.manual_seed(0)
    faces = F.normalize(torch.randn(50, 6))
    teacher, student = (faces @ torch.linalg.qr(torch.randn(size, 6))[0].T for size in (teacher_size, student_size))
    imitation = Imitation(teacher_size, student_size, 1)
    imitation.fit(teacher, student)
    assert imitation(3 * student, teacher) == pytest.approx(0, abs=1e-5)
    teacher[:25] = 0  # These images were unreadable.
    assert imitation(-student, teacher) == pytest.approx(1, abs=1e-5)


PEOPLE = np.arange(600) // 10
PAIRS = np.transpose(np.triu_indices(600, 1))
PAIRS = PAIRS[(PEOPLE[PAIRS[:, 0]] == PEOPLE[PAIRS[:, 1]]) | (np.arange(len(PAIRS)) % 15 == 0)]
SAME = PEOPLE[PAIRS[:, 0]] == PEOPLE[PAIRS[:, 1]]
BENCHMARK = PairSet("set", None, PAIRS, SAME, assign_folds(SAME, "set"))


def result(separation):
    """The result of a model whose same-person pairs score higher by `separation` standard deviations."""
    return score_cosines(BENCHMARK, 0.1 * (np.random.default_rng(0).normal(size=len(SAME)) + separation * SAME))


def outcome_of(before, after, start):
    return describe_outcome(
        [BENCHMARK], [] if before is None else [result(before)], [result(after)], start=start, fault=None
    )


@pytest.mark.parametrize(
    ("before", "after", "start", "verdict", "words"),
    [
        (4, 3.7, "mine.onnx", "worse", "Keep the starting model, mine.onnx"),
        (4, 4, "mine.onnx", "no better", "Keep the starting model"),
        (4, 4.3, "mine.onnx", "better", "Use the new model"),
        (None, 4, "mine.onnx", "tested", "Compare it with mine.onnx"),
        (0, 0.5, None, "better", "accepts only 3% of the same-person pairs"),
        (0, 0, None, "no better", "train finetune"),
    ],
)
def test_the_outcome(before, after, start, verdict, words):
    outcome = outcome_of(before, after, start)
    text = f"{outcome['summary']} {outcome['advice']}"
    assert outcome["verdict"] == verdict
    assert words in text
    assert outcome["use_it"] == text.startswith("Yes") == (words == "Use the new model")


def test_one_person_cannot_decide_the_outcome():
    # Three people gain on all their pairs and one loses, which is a clear gain only if pairs count as independent.
    person = PEOPLE[PAIRS[:, 0]]
    before, after = np.where(person < 3, 0, 6), np.where(person == 3, 0, 6)
    assert result(after).tar_at_far["0.001"] > result(before).tar_interval["0.001"][1]
    assert outcome_of(before, after, "mine.onnx")["verdict"] == "no better"


def test_the_bootstraps_intervals_hold_the_measured_gains():
    before, after = result(3), result(3.5)
    far, tar, accuracy = difference(BENCHMARK, before.cosines, after.cosines)
    assert 0 < tar[0] < after.tar_at_far[far] - before.tar_at_far[far] < tar[1]
    assert 0 < accuracy[0] < after.balanced_accuracy - before.balanced_accuracy < accuracy[1]


def test_erasing_covers_the_eyes_or_the_mouth_of_its_share():
    covered = Augment(flip=False, erase=0.4).apply(torch.ones(500, 3, 112, 112) * 2, np.arange(500), 0)[:, 0] != 2
    eyes = covered[:, 52, 38] & covered[:, 52, 73]
    mouth = covered[:, 92, 56]
    assert (eyes ^ mouth).equal(covered.any((1, 2)))
    assert eyes.float().mean() == pytest.approx(0.28, abs=0.06)
    assert mouth.float().mean() == pytest.approx(0.12, abs=0.04)


def test_pack_holds_out_people_and_train_finds_them(tune, start, pair_list, tmp_path, caplog):
    photos = write_folders(tmp_path / "photos", synthetic_faces(12, 6, seed=0))
    for folder in photos.iterdir():
        shutil.copy(folder / "00.jpg", folder / "copy.jpg")
    counts = facenoise.pack(photos, tmp_path / "records", hold_out=5)
    assert "too few to measure TAR at a FAR of 0.001" in caplog.text
    held = (tmp_path / "records/held_out.txt").read_text().split()
    kept = json.loads((tmp_path / "records/label_map.json").read_text())["classes"]
    assert sorted(held + kept) == sorted(folder.name for folder in photos.iterdir())
    assert (counts["images"], counts["held_out_people"], len(held)) == (49, 5, 5)

    recipe = replace(load_recipe("finetune", [*SHORT, f"model.init={start}"]), runtime=Runtime())
    verified, _ = facenoise.train(recipe, data=tmp_path / "records", eval=[pair_list], out=tmp_path / "run")[
        "verification"
    ]
    assert (verified["name"], verified["pairs"]) == ("held_out", counts["held_out_pairs"])
    assert 20 * 19 / 2 <= verified["pairs"] <= 30 * 29 / 2  # No copy is among the pictures.
