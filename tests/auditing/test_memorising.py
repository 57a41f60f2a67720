"""An audit by a model that was trained on the labels that it judges."""

import shutil

import numpy as np
import pytest
import torch
from helpers import noisy_vectors, write, write_folders

import facenoise
from facenoise.auditing.judging import audit_store, stored
from facenoise.auditing.known import Extras
from facenoise.auditing.memorising import OwnTraining
from facenoise.auditing.tables import read_stamp
from facenoise.cli import output
from facenoise.data.synthetic import synthetic_faces
from facenoise.devices import CPU
from facenoise.files import read_json
from facenoise.weights.checkpoint_files import list_checkpoints
from facenoise.weights.provenance import TrainedOn, sketch_of

VECTORS, GIVEN, TRUE = noisy_vectors(spread=0.7)
IS_WRONG = (GIVEN != TRUE).numpy()
TRAINED = np.flatnonzero(np.arange(len(GIVEN)) % 5 > 0)


def audit_of(vectors, training):
    with stored([vectors], GIVEN.numpy(), 100, CPU) as store:
        return audit_store(store, GIVEN.numpy(), np.arange(100), Extras(training=training))


def memorised():
    """The vectors, with every trained image where its given label's would be."""
    vectors = VECTORS.clone()
    means = torch.zeros(100, 64).index_add_(0, GIVEN[~IS_WRONG], VECTORS[~IS_WRONG])
    moved = TRAINED[IS_WRONG[TRAINED]]
    vectors[moved] = torch.nn.functional.normalize(means[GIVEN[moved]]) + 0.7 * VECTORS[moved]
    return torch.nn.functional.normalize(vectors)


def test_held_out_images_vouch_for_a_model_that_has_not_memorised():
    believes_all = torch.eye(3)[0].repeat(len(TRAINED), 1)
    audit = audit_of(VECTORS, OwnTraining(TRAINED, believes_all, settled=False))
    assert audit.reliable
    assert np.mean((audit.verdict != "clean") == IS_WRONG) > 0.99


def test_a_model_that_has_memorised_says_that_it_cannot_judge():
    assert audit_of(memorised(), None).reliable  # Nothing in the embeddings gives it away.
    assert "may have memorised" in audit_of(memorised(), OwnTraining(TRAINED)).unreliable_because


def test_without_held_out_images_nothing_vouches_for_it():
    assert (
        "none is known to have been held out"
        in audit_of(VECTORS, OwnTraining(np.arange(len(GIVEN)))).unreliable_because
    )


@pytest.mark.parametrize("settled", [True, False])
def test_what_the_method_believed_before_stands_in(settled):
    earlier = torch.eye(3)[torch.from_numpy(IS_WRONG[TRAINED]).long()]
    audit = audit_of(memorised(), OwnTraining(TRAINED, earlier, settled))
    assert audit.reliable == settled
    assert np.mean((audit.verdict != "clean") == IS_WRONG) > 0.99
    moved = audit.verdict == "closed"
    assert (audit.suggested_label != TRUE.numpy())[moved].mean() < 0.02
    assert audit.probabilities.sum(1) == pytest.approx(1, abs=1e-5)


def test_a_run_is_known_by_its_folder_checkpoint_or_export(finished_run, faces, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr("facenoise.commands.audit.audit_set", lambda *arguments: seen.append(arguments[5]))
    elsewhere = shutil.copy(finished_run / "model.onnx", tmp_path / "renamed.onnx")
    for number, model in enumerate([finished_run, list_checkpoints(finished_run / "checkpoints")[-1], elsewhere]):
        facenoise.audit(faces, model=model, out=tmp_path / str(number))
    trained = read_json(finished_run / "metrics.json")["data"]["images"]
    assert [len(training.trained) for training in seen] == [trained] * 3

    edited = shutil.copytree(faces, tmp_path / "edited")
    shutil.rmtree(min(edited.iterdir()))
    write(max(edited.iterdir()) / "broken.jpg", b"not an image")
    facenoise.embed(edited, tmp_path / "edited.npz", model=elsewhere)
    for model in (finished_run, elsewhere, tmp_path / "edited.npz"):
        facenoise.audit(edited, model=model, out=tmp_path / "of-edited")
        assert len(seen[-1].trained) == 61

    other = write_folders(tmp_path / "other", synthetic_faces(7, 10, seed=1, group="other"))
    facenoise.audit(other, model=finished_run, out=tmp_path / "of-other")
    assert seen[-1] is None


@pytest.mark.parametrize(
    ("trained", "audited", "common", "is_recognised"),
    [
        (50, 50, 49, True),
        (100_000, 60_000, 60_000, True),
        (100_000, 10_000, 10_000, True),
        (50_000, 150_000, 50_000, True),
        (10_000, 200_000, 10_000, False),
        (100_000, 100_000, 0, False),
        (100_000, 50, 0, False),
    ],
)
def test_a_sketch_recognises_a_set_that_was_largely_trained_on(trained, audited, common, is_recognised):
    checksums = np.random.default_rng(0).integers(2**64, size=trained + audited, dtype=np.uint64)
    run = TrainedOn("", 0, 0, sketch_of(checksums[:trained]).tolist())
    assert run.has_seen_much_of(checksums[trained - common :][:audited]) == is_recognised


def test_a_run_gives_one_noise_rate_and_one_word_on_it(finished_run):
    noise = read_json(finished_run / "metrics.json")["estimated_noise"]
    audit = read_stamp(finished_run / "audit")
    assert (noise["noise_rate"], noise["settled"]) == (audit["noise_rate"], audit["reliable"])
    for page in (finished_run / "report.html", finished_run / "audit/report.html"):
        text = page.read_text(encoding="utf-8")
        assert f"{audit['noise_rate']:.1%}" in text
        assert ("unreliable" in text) != audit["reliable"]


def test_a_runs_summary_says_that_the_audits_split_leans_to_open_set(finished_run, capsys):
    metrics = read_json(finished_run / "metrics.json")
    output.run(metrics)
    assert capsys.readouterr().out.count("counts as open-set") == 1

    methods_own = {"noise_rate": 0.4, "closed_rate": 0.2, "open_rate": 0.2, "settled": True}
    output.run(metrics | {"estimated_noise": methods_own})
    assert "counts as open-set" not in capsys.readouterr().out


def test_an_overlap_also_knows_its_models_training_set(finished_run, faces, pair_list, tmp_path, monkeypatch):
    monkeypatch.setattr("facenoise.auditing.labelled._weakness", lambda _: None)
    found = facenoise.overlap(faces, pair_list, model=finished_run, out=tmp_path / "overlap")
    assert "The model was trained on these" in found["unreliable_because"]
