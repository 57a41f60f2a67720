"""Today's code carries on from the files that the release wrote, and gives the release's results."""

import os
import shutil
from contextlib import chdir, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from compatibility import scenarios
from compatibility.scenarios import read_checkpoint, read_files, read_json

import facenoise
from facenoise.cleaning.reviewing import Review
from facenoise.recipe.settings import flatten
from facenoise.recipe.shipped import recipe_files
from facenoise.report.review_server import make_app
from facenoise.training.experiment import Experiment

RESULTS = read_json(scenarios.RESULTS)
METHODS = list(scenarios.RECIPES)
RESULTS_2 = read_json(scenarios.FORMAT_2_RESULTS)
RENAMED = {"kinds": "probabilities", "sharpness": "inverse_temperature", "rivals": "nearest_other"}
WITH_BUFFERS = [name for name in METHODS if name != "arcface"]
# Another CPU sums in another order, and a few steps of training magnify the difference.
TOLERANCE = {"rel": 2e-3, "abs": 2e-3}
# Two of the benchmark's 20 × 20 comparisons, should near-equal scores swap places.
AUC_TOLERANCE = 2.1 / 400


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    scenarios.unpack(folder)
    scenarios.unpack(folder, scenarios.FORMAT_2_ARCHIVE)
    return folder


@pytest.fixture(autouse=True)
def own_copy(unpacked, tmp_path):
    """Each test works in its own copy of the stored files."""
    with chdir(shutil.copytree(unpacked, tmp_path / "files")):
        yield


def assert_same_rounds(metrics, released):
    for found, expected in zip(scenarios.rounds_of(metrics), released, strict=True):
        assert found["stage"] == expected["stage"]
        numbers = {name: value for name, value in expected.items() if name != "stage"}
        assert {name: found.get(name) for name in numbers} == pytest.approx(numbers, **TOLERANCE)


def assert_same_estimate(found, released):
    expected = released["estimated_noise"]
    if expected is None:
        assert found is None
        return
    assert found["settled"] == expected["settled"]
    for rate in ("noise_rate", "closed_rate", "open_rate"):
        assert found[rate] == pytest.approx(expected[rate], **TOLERANCE)


def assert_keeps_history(metrics, stored_history):
    """A run that started again would not take the same number of seconds over each round."""
    assert stored_history
    assert metrics["history"][: len(stored_history)] == stored_history


def lost_tensors(released, run):
    """Return the release's tensors that the run's checkpoint lacks or has changed, matching them by name."""
    found = {name: tensor.flatten().double().tolist() for name, tensor in scenarios.method_tensors(run).items()}
    return [
        name
        for name, values in released.items()
        if found.get(name if name in found else RENAMED[name]) != pytest.approx(list(map(float, values)), **TOLERANCE)
    ]


@pytest.mark.parametrize("name", METHODS)
def test_a_half_done_run_resumes_to_the_released_result(name):
    run = f"half-done/{name}"
    released = RESULTS["resumed"][name]
    stopped = read_checkpoint(run)["state"]
    assert 0 < stopped["step"] < released["rounds"][stopped["round"]]["steps"]

    metrics = scenarios.carry_on(name, run)

    assert metrics["finished"]
    assert_keeps_history(metrics, stopped["history"])
    assert_same_rounds(metrics, released["rounds"])
    # Extended T ranks the labels once more at its end, by today's noise model.
    assert lost_tensors(released["tensors"], run) == (["trust"] if name == "extended_t3" else [])
    assert metrics["verification"][0]["auc"] == pytest.approx(released["auc"], abs=AUC_TOLERANCE)
    if name in ("arcface", "stateful"):  # For the other methods, the tensors above hold the rates.
        assert_same_estimate(metrics["method_noise"], released)
    if name != "arcface":
        assert metrics["estimated_noise"]["noise_rate"] == read_json(Path(run, "audit/audit.json"))["noise_rate"]


def test_a_released_run_keeps_its_fixed_scale_however_often_it_is_started():
    assert facenoise.load_recipe(scenarios.RECIPES["arcface"]).head.learn_scale
    for _ in range(2):
        metrics = scenarios.carry_on("arcface", "half-done/arcface")
        assert metrics["recipe"]["head"]["learn_scale"] is False


def test_a_released_triage_run_keeps_its_warm_up_and_its_loss():
    assert facenoise.load_recipe(scenarios.RECIPES["triage"]).method.warmup is None
    for _ in range(2):
        method = scenarios.carry_on("triage", "half-done/triage")["recipe"]["method"]
        assert (method["warmup"], method["resample"]) == (0.15, False)


def test_a_released_extended_t_run_keeps_its_weights_on_the_loss():
    assert facenoise.load_recipe(scenarios.RECIPES["extended_t3"]).method.resample
    for _ in range(2):
        assert not scenarios.carry_on("extended_t3", "half-done/extended_t3")["recipe"]["method"]["resample"]


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("arcface", "schedule.decay_norms=false", "decay_norms is True there and False here"),
        ("arcface", "head.learn_scale=true", "learn_scale is False there and True here"),
        ("triage", "method.power=1", "power is 2.0 there and 1.0 here"),
        ("triage", "method.negatives=0", "negatives is 1.0 there and 0.0 here"),
    ],
)
def test_a_released_run_does_not_resume_with_a_newer_field_changed(name, setting, message):
    settings = [*scenarios.SETTINGS, setting]
    with pytest.raises(facenoise.UserError, match=message):
        facenoise.train(scenarios.RECIPES[name], data="faces", out=f"half-done/{name}", settings=settings)


STORED_RUNS = [f"half-done/{name}" for name in METHODS] + [
    f"second/half-done/{name}" for name in scenarios.FORMAT_2_RUNS
]


@pytest.mark.parametrize("run", STORED_RUNS)
def test_a_stored_recipe_is_upgraded_once_and_only_by_a_run_that_writes(run, monkeypatch):
    source = scenarios.RECIPES[Path(run).name]
    stored = read_files(run)
    settings = flatten(read_json(Path(run, "recipe.json"))["recipe"])
    options = {"data": "faces", "eval": ["pairs.bin"], "out": run, "settings": scenarios.SETTINGS}

    planned = facenoise.train(source, **options, dry_run=True)["recipe"]
    assert settings.items() <= flatten(planned).items()
    assert read_files(run) == stored

    with patch.object(Experiment, "run", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        facenoise.train(source, **options)
    assert read_json(Path(run, "recipe.json"))["recipe"] == planned
    monkeypatch.delattr("facenoise.training.run_folder._upgraded")
    assert facenoise.train(source, **options, dry_run=True)["recipe"] == planned


OWN_RECIPE = """
from facenoise.methods import Triage
from facenoise.recipe import Head, Recipe

recipe = Recipe(method=Triage({}), head=Head({}))
"""


@pytest.mark.parametrize(
    ("method", "head", "refusal"),
    [
        ("", "", None),
        ("", "learn_scale=True", "learn_scale is False there and True here"),
        ("warmup=None", "", "warmup is 0.15 there and None here"),
        ("interval=3", "", "interval is 2 there and 3 here"),
    ],
)
def test_a_users_file_resumes_a_released_run_unless_it_was_edited(method, head, refusal):
    Path("mine.py").write_text(OWN_RECIPE.format(method, head))
    with pytest.raises(facenoise.UserError, match=refusal) if refusal else nullcontext():
        facenoise.train("mine.py", data="faces", out="half-done/triage", settings=scenarios.SETTINGS, dry_run=True)


def test_the_path_of_a_shipped_recipe_resumes_a_released_run():
    path = recipe_files()["ms1mv0_arcface"]
    plan = facenoise.train(path, data="faces", out="half-done/arcface", settings=scenarios.SETTINGS, dry_run=True)
    assert plan["recipe"]["head"]["learn_scale"] is False


@pytest.mark.parametrize("name", WITH_BUFFERS)
def test_a_buffer_under_an_unknown_name_is_refused(name):
    """A buffer that is renamed without a migration must fail to load, and must not keep its initial value."""
    run = f"half-done/{name}"
    buffer = next(iter(scenarios.method_tensors(run)))
    checkpoint = read_checkpoint(run)
    checkpoint["method"]["unknown"] = checkpoint["method"].pop(buffer)
    torch.save(checkpoint, scenarios.state_file(run))
    with pytest.raises(facenoise.UserError):
        scenarios.carry_on(name, run)


@pytest.mark.parametrize("name", METHODS)
def test_a_finished_run_is_not_trained_again(name):
    run = Path("finished", name)
    released = read_json(run / "metrics.json")
    checkpoints = read_files(run / "checkpoints")
    audit = read_files(run / "audit")

    metrics = scenarios.carry_on(name, run)

    assert released.keys() <= read_json(run / "metrics.json").keys()
    assert metrics["history"] == released["history"]
    assert_same_estimate(metrics["estimated_noise"], released)
    assert read_files(run / "checkpoints") == checkpoints
    assert read_files(run / "audit") == audit


@pytest.mark.parametrize("run", RESULTS["verified"])
def test_a_run_verifies_as_it_did(run):
    released = RESULTS["verified"][run]
    result = scenarios.verify(run)
    for key in ("name", "pairs", "sha256"):
        assert result[key] == released[key]
    assert result["auc"] == pytest.approx(released["auc"], abs=AUC_TOLERANCE)
    assert result["accuracy"] == pytest.approx(released["accuracy"], abs=2.6)  # One pair of the 40.
    assert result["threshold"] == pytest.approx(released["threshold"], abs=0.01)


def test_a_checkpoint_verifies_as_its_run_does():
    state_file = scenarios.state_file("finished/triage")
    [of_run] = facenoise.verify("finished/triage", "pairs.bin")
    for model in (state_file, state_file.parent):
        [result] = facenoise.verify(model, "pairs.bin")
        assert (result.accuracy, result.auc) == (of_run.accuracy, of_run.auc)


@pytest.mark.parametrize("name", METHODS)
def test_a_finished_run_exports_the_released_embedder(name):
    embeddings = scenarios.exported_embeddings(f"finished/{name}")
    np.testing.assert_allclose(embeddings, RESULTS["exported"][name], atol=1e-3)


@pytest.mark.parametrize("name", scenarios.EXAMPLES)
def test_a_released_example_trains_unchanged(name):
    # The release's results are for a fixed scale, which was its default.
    metrics = scenarios.train_example(name, "head.learn_scale=false")
    released = RESULTS["examples"][name]
    assert metrics["finished"]
    assert Path("examples", name, "model.onnx").is_file()
    if name == "own_recipe":  # After its warm-up, it rests on an estimate of the noise, which may improve.
        assert [record["stage"] for record in metrics["history"]] == [record["stage"] for record in released]
        assert_same_rounds({"history": metrics["history"][:1]}, released[:1])
    else:
        assert_same_rounds(metrics, released)


def test_the_released_examples_mean_what_they_did():
    own = facenoise.load_recipe(scenarios.STORE / "recipes/own_recipe.py")
    assert own.model.backbone == "iresnet50"
    assert own.method.clusters == 3
    focal = facenoise.load_recipe(scenarios.STORE / "recipes/focal.py", ["method.gamma=1"])
    assert focal.method.gamma == 1


@pytest.mark.parametrize("setting", ["memory=1.5", "floor=2", "sampled=0"])
def test_a_released_plug_in_still_checks_its_options(setting):
    field, _, _ = setting.partition("=")
    with pytest.raises(facenoise.UserError, match=field):
        facenoise.load_recipe(scenarios.RECIPES["stateful"], [f"method.{setting}"])


def assert_same_records(folder, released):
    """Compare the files byte for byte. A JSON file may gain fields, so only the release's fields are compared."""
    found = read_files(folder)
    for name, content in read_files(released).items():
        if name.endswith(".json"):
            fields = read_json(Path(released, name))
            del fields["format"]
            assert fields.items() <= read_json(Path(folder, name)).items()
        else:
            assert found[name] == content, name


def test_an_edited_audit_cleans_as_it_did():
    counts = scenarios.clean("cleaned-again")
    assert RESULTS["cleaned"].items() <= counts.items()
    assert_same_records("cleaned-again", "cleaned")


def test_the_audit_that_a_run_left_cleans_as_it_did():
    counts = facenoise.pack("faces", "cleaned-by-run", audit="finished/triage/audit")
    assert RESULTS["cleaned_by_run"].items() <= counts.items()


def test_an_audit_can_be_reviewed():
    folder = Path("finished/triage/audit")
    client = make_app(Review(folder, Path("faces")), "token").test_client()
    cards = client.post("/token/images", json={"list": "identity", "label": 0, "start": 0, "count": 1}).json["items"]
    counts = client.post("/token/decide", json={"step": [["image", cards[0][0], "move", 1]]}).json["counts"]
    assert counts["relabelled"]
    assert counts.items() <= facenoise.pack("faces", "reviewed", audit=folder).items()


def test_cleaned_records_open_with_their_names():
    found = facenoise.inspect("cleaned", every_image=True)
    assert RESULTS["inspected"].items() <= found.items()
    facenoise.pack("cleaned", "repacked")
    assert read_json("repacked/label_map.json")["classes"] == read_json("cleaned/label_map.json")["classes"]


def test_a_half_done_comparison_resumes():
    finished = scenarios.comparison_run("ms1mv0_arcface")
    half_done = scenarios.comparison_run("ms1mv0_gce")
    finished_files = read_files(finished)
    stopped = read_checkpoint(half_done)["state"]

    rows = scenarios.compare()

    assert read_files(finished) == finished_files
    metrics = read_json(half_done / "metrics.json")
    assert_keeps_history(metrics, stopped["history"])
    assert_same_rounds(metrics, RESULTS["compared_rounds"])
    for row, released in zip(rows, RESULTS["compared"], strict=True):
        assert released.keys() <= row.keys()
        for key in ("setting", "benchmark", "recipe", "seeds"):
            assert row[key] == released[key]
        assert row["last"] == pytest.approx(released["last"], abs=2.6)  # One pair of the 40.


def test_a_comparison_s_unstarted_run_trains_as_its_released_runs_did():
    unstarted = scenarios.comparison_run("ms1mv0_gce")
    shutil.rmtree(unstarted)
    for _ in range(2):
        scenarios.compare()
        first_round = read_json(unstarted / "metrics.json")["history"][:1]
        assert_same_rounds({"history": first_round}, RESULTS["compared_rounds"][:1])


def test_a_half_done_alignment_resumes():
    done = list(Path("aligned").glob("*/*.jpg"))
    assert 0 < len(done) < RESULTS["aligned"]["aligned"]
    for crop in done:
        os.utime(crop, (0, 0))

    counts = scenarios.align()

    assert RESULTS["aligned"].items() <= counts.items()
    assert all(crop.stat().st_mtime == 0 for crop in done)
    scenarios.align("in-one-go")
    assert read_files("aligned").keys() == read_files("in-one-go").keys()
    for table in ("landmarks.csv", "rejects.csv"):
        assert Path("aligned", table).read_bytes() == Path("in-one-go", table).read_bytes()


def test_a_half_done_import_resumes():
    written = Path("imported.unfinished/train.rec").read_bytes()
    Path("photos/person_00/01.jpg").write_bytes(b"An import that started again would reject this.")

    counts = scenarios.import_photos()

    assert RESULTS["imported"].items() <= counts.items()
    assert Path("imported/train.rec").read_bytes().startswith(written)
    found = facenoise.inspect("imported", every_image=True)
    assert found["images"] == counts["images"]
    assert found["faults"] == []


# The files of the second release.


@pytest.mark.parametrize("name", scenarios.FORMAT_2_RUNS)
def test_a_half_done_run_of_format_2_resumes_to_the_released_result(name):
    run = f"second/half-done/{name}"
    released = RESULTS_2["resumed"][name]
    stopped = read_checkpoint(run)
    assert (stopped["format"], stopped["shards"]) == (2, 2 if name == "triage" else 1)

    metrics = scenarios.carry_on(name, run)

    assert_keeps_history(metrics, stopped["state"]["history"])
    assert_same_rounds(metrics, released["rounds"])
    assert set(lost_tensors(released["tensors"], run)) <= {"trust"}  # Extended T ranks the labels again at its end.
    assert metrics["verification"][0]["auc"] == pytest.approx(released["auc"], abs=AUC_TOLERANCE)


def test_a_finished_run_of_format_2_opens_whole():
    run = Path("second/finished/triage")
    stored = {part: read_files(run / part) for part in ("checkpoints", "audit")}
    assert scenarios.verify(run)["auc"] == pytest.approx(RESULTS_2["verified"]["auc"], abs=AUC_TOLERANCE)
    np.testing.assert_allclose(scenarios.exported_embeddings(run), RESULTS_2["exported"], atol=1e-3)
    assert scenarios.changes_of("by-run", audit=run / "audit", force=True) == RESULTS_2["cleaned_by_run"]
    assert read_json(run / "metrics.json")["history"] == scenarios.carry_on("triage", run)["history"]
    assert {part: read_files(run / part) for part in stored} == stored


def test_an_audit_with_edits_and_decisions_cleans_as_it_did():
    assert scenarios.changes_of("cleaned-2", audit="second/audit") == RESULTS_2["cleaned"]


def test_its_review_carries_on():
    review = Review(Path("second/audit"), Path("faces"))
    assert "".join(review.changes.lines()).splitlines() == RESULTS_2["cleaned"]
    assert [len(step) for step in review.record.steps] == [1, 2, 1, 2, 2]
    assert make_app(review, "token").test_client().get("/token/").status_code == 200


def test_its_edits_and_decisions_are_carried_into_a_new_audit():
    facenoise.audit("faces", model="second/embeddings.npz", out="carried", decisions="second/audit")
    changes = {line.rpartition(",")[0] for line in scenarios.changes_of("cleaned-2", audit="carried", force=True)}
    decided = [line for line in RESULTS_2["cleaned"] if "manual" in line or '"person_08/0' in line]
    assert len(decided) == 28
    assert {line.rpartition(",")[0] for line in decided} <= changes  # The model differs, so other verdicts may too.


def test_an_edited_overlap_applies_as_it_did_and_also_leaves_out_its_near_miss():
    changes = scenarios.changes_of("left-out", overlap="second/overlap")
    assert [line for line in changes if "may be" not in line] == RESULTS_2["left_out"]
    assert {line.split(",")[2] for line in changes if "may be" in line} == {'"person_02"'}
    merged = facenoise.pack("faces", "merged", overlap="second/overlap", merge="second/others")
    assert RESULTS_2["merged"].items() <= merged.items()


def test_a_file_of_embeddings_serves_as_its_model():
    by_file = facenoise.audit("faces", model="second/embeddings.npz", out="by-file")
    by_run = facenoise.audit("faces", model="second/finished/triage", out="by-run")
    assert by_file["noise_rate"] == pytest.approx(by_run["noise_rate"], abs=0.02)
    assert read_json("by-file/audit.json")["own_model"]


def test_a_released_run_of_dense_extended_t_keeps_its_loss(cifar):
    small = ["model.backbone=small32", "model.embedding_size=16", "schedule.epochs=2", "schedule.batch_size=32"]
    old_defaults = ["method.meta=unmatched", "method.weighted=plain"]
    begun = facenoise.train("cifar10_extended_t", data=cifar, out="dense", settings=[*small, *old_defaults])
    record = read_json("dense/recipe.json")
    del record["defaults"], record["based_on"]
    for newer in ("sharpen", "wait", "open_rate"):
        del record["recipe"]["method"][newer]
    scenarios.write_json(Path("dense/recipe.json"), record)
    resumed = facenoise.train("cifar10_extended_t", data=cifar, out="dense", settings=small)
    assert (resumed["recipe"], resumed["history"]) == (begun["recipe"], begun["history"])
