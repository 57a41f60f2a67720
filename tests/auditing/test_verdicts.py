import csv
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import final, noisy_vectors, read_all, read_csv
from hypothesis import given, settings
from hypothesis import strategies as st

import facenoise
from facenoise import UserError, audit_embeddings
from facenoise.data.formats.records import open_records


def samples(folder):
    with (folder / "samples.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_tables_hold_what_was_planted(audited):
    rows = samples(audited / "audit")
    assert list(rows[0]) == [
        "id",
        "path",
        "label",
        "verdict",
        "suggested_label",
        "p_clean",
        "p_closed",
        "p_open",
        "own_cosine",
        "nearest_other",
        "nearest_cosine",
        "reason",
        "borderline",
        *("faces", "box", "face_size", "sharpness", "detector_score"),
    ]
    flagged = {row["path"]: (row["verdict"], row["suggested_label"]) for row in rows if row["verdict"] != "clean"}
    assert len(flagged) == 12
    assert (flagged["Zoë/0.jpg"], flagged["Zoë/1.jpg"]) == (("closed", "p00"), ("open", ""))
    assert flagged["007/0.jpg"] == ("closed", "'=1+1")
    assert all(float(r["p_clean"]) + float(r["p_closed"]) + float(r["p_open"]) == pytest.approx(1, 1e-3) for r in rows)

    identities = read_csv(audited / "audit/identities.csv")
    assert identities['say "hi"; ok, bye'] == ["8", "6", "1", "1", "0.25", "no", "", "no", "", "", "", "no"]
    assert identities["p00"][4:6] == ["0.25", "yes"]
    assert identities["lone"] == ["1", "1", "0", "0", "", "", "", "no", "too few images to judge", "", "", "no"]
    assert {name: row[6] for name, row in identities.items() if row[6]} == {"alias": "p01"}
    assert [row[0::3] for row in read_csv(audited / "audit/duplicates.csv").values()] == [["p02/7.jpg", "p02/6.jpg"]]


def test_the_tables_show_the_evidence(audited):
    rows = {row["path"]: row for row in samples(audited / "audit")}
    right, flipped, stranger = rows["Zoë/2.jpg"], rows["Zoë/0.jpg"], rows["Zoë/1.jpg"]
    # The fixture's photos have the cosine 0.67 to each other, and so 0.78 to the mean of five.
    assert float(right["own_cosine"]) == pytest.approx(0.78, abs=0.12)
    assert float(flipped["nearest_cosine"]) == pytest.approx(0.78, abs=0.12)
    assert max(float(row["own_cosine"]) for row in (flipped, stranger)) < 0.25
    assert flipped["nearest_other"] == "p00"
    assert [row["reason"] for row in (right, flipped, stranger, rows["lone/0.jpg"])] == [
        "",
        "matches another identity",
        "unlike the rest of its identity",
        "too few images to judge",
    ]
    assert {row["borderline"] for row in (right, flipped, stranger)} == {"no"}
    assert float(read_csv(audited / "audit/identities.csv")["alias"][9]) == pytest.approx(1, abs=0.1)


def test_a_look_alike_is_a_near_miss_and_a_face_between_two_is_borderline():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(40, 256))
    centres[1] = 0.52 * centres[0] + 0.85 * centres[1]
    labels = np.arange(1200) // 30
    vectors = centres[labels] + 0.7 * rng.normal(size=(1200, 256))
    fading = np.linspace(0, 1, 120)[:, None]  # Three images of each class, from a stranger to its person.
    vectors[::10] = fading * vectors[::10] + (1 - fading**2) ** 0.5 * 1.2 * rng.normal(size=(120, 256))
    audit = audit_embeddings(vectors, labels)
    assert audit.same_as.max() == -1
    assert audit.near_miss.tolist() == [1, 0] + [-1] * 38
    assert audit.similarity[0] == pytest.approx(0.5, abs=0.12)
    borderline = np.flatnonzero(audit.borderline)
    assert len(borderline) > 0
    assert ((borderline % 10 == 0) & (borderline > 200) & (borderline < 1000)).all()


def test_no_cell_is_a_formula(audited):
    for table in (audited / "audit").glob("*.csv"):
        cells = [cell for row in csv.reader(table.read_text(encoding="utf-8").splitlines()) for cell in row]
        texts = [cell for cell in cells if not re.fullmatch(r"-\d\.\d+", cell)]  # A cosine may be negative.
        assert [cell for cell in texts if cell.startswith(("=", "+", "-", "@"))] == []


def test_an_audit_is_never_overwritten(audited):
    with pytest.raises(UserError, match="exists"):
        facenoise.audit(audited / "data", model=audited / "model.npz", out=audited / "audit")


def test_a_run_and_its_export_give_the_same_audit(finished_run, faces, tmp_path):
    for name, model in (("run", finished_run), ("onnx", finished_run / "model.onnx")):
        assert facenoise.audit(faces, model=model, out=tmp_path / name)["images"] == 70
    same = [a["verdict"] == b["verdict"] for a, b in zip(*map(samples, tmp_path.iterdir()), strict=True)]
    assert np.mean(same) > 0.9  # The run may embed in bf16.


def test_a_noise_aware_run_leaves_an_audit_that_pack_takes(finished_run, faces, tmp_path):
    rows = samples(finished_run / "audit")
    assert len(rows) == 70  # The validation split too.
    assert any(row["verdict"] != "clean" for row in rows)  # Or there would be nothing to clean.

    # The trained samples have what the method believed, in order. `any` uses up the rows that it passes.
    state, _ = final(finished_run)
    remaining = iter(float(row["p_clean"]) for row in rows)
    for wanted in state["probabilities"][:, 0].tolist():
        assert any(abs(found - wanted) < 1e-3 for found in remaining)

    packed = facenoise.pack(faces, tmp_path / "cleaned", audit=finished_run / "audit", force=True)
    kept = [row for row in rows if row["verdict"] != "open"]
    assert packed["images"] == len(kept)
    main_name = {name: row[6] or name for name, row in read_csv(finished_run / "audit/identities.csv").items()}
    cleaned = open_records(tmp_path / "cleaned/train.rec")
    assert dict(zip(map(bytes, read_all(cleaned)), cleaned.classes[cleaned.labels], strict=True)) == {
        (faces / row["path"]).read_bytes(): main_name[row["suggested_label"] or row["label"]] for row in kept
    }


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_synthetic_noise_is_found_whatever_the_labels_are_called(seed):
    vectors, labels, true = (tensor.numpy() for tensor in noisy_vectors(spread=0.7, seed=seed))
    audit = audit_embeddings(7 * vectors, np.strings.add("n", labels.astype(str)))
    assert np.mean(audit.verdict == np.where(true < 0, "open", np.where(true == labels, "clean", "closed"))) > 0.98
    assert np.mean((audit.suggested_label == np.strings.add("n", true.astype(str)))[true >= 0]) > 0.98
    assert audit.reliable


@pytest.mark.parametrize(("number", "scale", "zero"), [(np.uint8, 200, 128), (np.int8, 200, 0), (np.float16, 1, 0)])
def test_quantised_embeddings_give_the_same_verdicts(number, scale, zero):
    vectors, labels, true = (tensor.numpy() for tensor in noisy_vectors(spread=0.7))
    audit = audit_embeddings((scale * vectors + zero).astype(number), labels)
    assert np.mean((audit.verdict == "clean") == (true == labels)) > 0.995


@pytest.mark.parametrize("vectors", [np.ones((60, 8)), np.random.default_rng(0).normal(size=(60, 8))])
@pytest.mark.parametrize("each", [1, 2, 10])
def test_embeddings_that_say_nothing_are_called_unreliable(vectors, each):
    audit = audit_embeddings(vectors, np.arange(60) // each)
    assert audit.probabilities.sum(1) == pytest.approx(np.ones(60), abs=1e-4)
    assert not audit.reliable
    is_one_picture = (vectors == 1).all()
    assert np.isnan(audit.noise_rate).all() == (each < 3 or is_one_picture)


@pytest.mark.parametrize(
    ("vectors", "labels", "message"),
    [
        (np.ones((4, 8)), [0, 1, 1], r"\(N, d\) numbers"),
        (np.full((4, 8), "a"), [0, 0, 1, 1], "must be real numbers"),
        (np.ones((4, 8)), [1, 1, 1, 1], "at least 2 identities"),
        (np.full((4, 8), np.nan), [0, 0, 1, 1], "not finite"),
    ],
)
def test_bad_arrays_get_a_clear_error(vectors, labels, message):
    with pytest.raises(UserError, match=message):
        audit_embeddings(vectors, labels)


@pytest.mark.parametrize(
    ("noise", "blur", "least", "most"),
    [
        ("uniform", 0, {"F1": 0.99, "flips put right": 0.88}, {"strangers moved": 0.01, "calibration error": 0.01}),
        ("web", 0, {"F1": 0.975, "split recall": 0.85}, {"strangers moved": 0.01, "false merges": 3}),
        ("none", 0, {}, {"flagged": 0.0015, "false merges": 0}),
        ("uniform", 2, {"F1": 0.86}, {"strangers moved": 0.01, "false merges": 0, "calibration error": 0.03}),
        ("uniform", 3.5, {"F1": 0.65}, {"strangers moved": 0.01, "reliable": 0}),
    ],
)
def test_accuracy_on_real_embeddings(shared, noise, blur, least, most):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/audit_accuracy.py"))
    lfw = benchmark["open_lfw"](shared / "embeddings/lfw.npz")
    figures = benchmark["measure"](*next(benchmark["cases"](lfw, noise, [0], blur=blur)))
    assert [name for name, floor in least.items() if figures[name] < floor] == []
    assert [name for name, ceiling in most.items() if figures[name] > ceiling] == []
