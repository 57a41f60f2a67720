"""`audit --decisions`: what a user decided holds in the next audit, for the same images and the same people."""

import json
import random
import shutil

import numpy as np
import pytest
from coded_faces import write_people
from helpers import write
from reviews import decide, edit, packed_labels, save, table

import facenoise
from facenoise import UserError

OWNER = range(20, 26)  # In the contested folder, these are the numbers of the smaller group's photos.


@pytest.fixture
def data(contested_audit, tmp_path):
    return shutil.copytree(contested_audit / "data", tmp_path / "data")


@pytest.fixture
def first(contested_audit, tmp_path):
    return shutil.copytree(contested_audit / "audit", tmp_path / "first")


@pytest.fixture
def again(data, reader, tmp_path):
    """Audits the data with an earlier audit's decisions, and returns what `pack` writes."""

    def audit(earlier, name="second"):
        facenoise.audit(data, model=reader, out=tmp_path / name, decisions=earlier)
        return packed_labels(data, tmp_path / name, tmp_path / f"{name}-packed")

    return audit


def in_kim(labels):
    """The numbers of the contested folder's photos, by their final label."""
    numbers = {}
    for path, label in labels.items():
        if path.startswith("Kim/"):
            numbers.setdefault(label, set()).add(int(path[4:-4]))
    return numbers


def test_edits_of_the_tables_are_carried_with_the_review(data, first, again, tmp_path):
    edit(first / "samples.csv", "p05/1.png", verdict="drop")
    edit(first / "samples.csv", "p00/21.png", verdict="clean")
    save(first / "identities.csv", [*table(first / "identities.csv"), ["Noa"]])
    edit(first / "samples.csv", "p00/20.png", label="Noa")
    edit(first / "identities.csv", "p07", drop="yes")
    edit(first / "identities.csv", "p08", same_as="p09")
    save(first / "duplicates.csv", [["id", "original_id"], [40, 41]])
    decide(first, ("p06/1.png", "drop"), ("p10", "rename", "Ten"))
    expected = packed_labels(data, first, tmp_path / "expected")
    assert len(expected) == 184 - 8 - 8 - 3

    write_people(data, {"A new folder": 50, "p07": 7}, range(30, 34))  # Every id and label changes.
    expected |= {f"A new folder/{number}.png": "A new folder" for number in range(30, 34)}
    assert again(first) == expected
    assert again(tmp_path / "second", "third") == expected


def test_a_decision_on_a_changed_image_waits_until_the_image_is_back(data, first, again, tmp_path, caplog):
    decide(first, ("p05/1.png", "drop"), ("p06/1.png", "drop"))
    original = (data / "p06/1.png").read_bytes()
    write_people(tmp_path / "other", {"p06": 6}, [40])
    shutil.copy(tmp_path / "other/p06/40.png", data / "p06/1.png")
    assert {"p05/1.png", "p06/1.png"} & again(first).keys() == {"p06/1.png"}
    assert "has changed or gone: 1" in caplog.text
    write(data / "p06/1.png", original)
    assert "p06/1.png" not in again(tmp_path / "second", "third")


def test_a_renumbered_set_keeps_the_decisions_on_its_people(data, first, again):
    decide(first, ("p03", "drop"), ("p04", "merge", "p05"), ("p06/0.png", "move", "p07"), ("p00/20.png", "keep"))
    for number in reversed(range(20)):
        (data / f"p{number:02d}").rename(data / f"p{number + 1:02d}")
    labels = again(first)
    paths = ("p03/0.png", "p04/0.png", "p05/0.png", "p07/0.png", "p01/20.png")
    assert [labels.get(path) for path in paths] == ["p03", None, "p06", "p08", "p01"]


def test_an_owner_keeps_their_folder_when_it_gets_another_name(data, first, again):
    decide(first, ("Kim (2)", "rename", "Kim"), ("Kim", "drop"))
    (data / "Kim").rename(data / "Lee")
    (data / "p01").rename(data / "Kim")
    labels = again(first)
    assert [labels.get(path) for path in ("Lee/0.png", "Lee/20.png", "Kim/0.png")] == [None, "Lee", "Kim"]


def test_an_image_of_a_dropped_identity_stays_dropped_whatever_the_next_audit_thinks(audited, editable, tmp_path):
    decide(editable, ("p05", "drop"))
    with np.load(audited / "model.npz") as model:
        rows = dict(zip(model["paths"].tolist(), model["embeddings"], strict=True))
    rows["p05/0.jpg"] = rows["p06/0.jpg"] + rows["p06/1.jpg"] + rows["p06/2.jpg"]
    np.savez(tmp_path / "other.npz", paths=list(rows), embeddings=list(rows.values()))
    facenoise.audit(audited / "data", model=tmp_path / "other.npz", out=tmp_path / "second", decisions=editable)
    samples = facenoise.read_audit(tmp_path / "second").samples
    assert samples["suggested_label"][samples["path"] == "p05/0.jpg"].tolist() == ["p06"]
    assert "p05/0.jpg" not in packed_labels(audited / "data", tmp_path / "second", tmp_path / "out")


def test_a_name_that_passed_to_another_person_takes_no_decision_with_it(data, first, again, caplog):
    decide(first, ("p03", "drop"), ("p06/0.png", "move", "p04"))
    write_people(data, {"p03": 60, "p04": 61}, range(8))
    labels = again(first)
    assert [labels[path] for path in ("p03/0.png", "p04/0.png", "p06/0.png")] == ["p03", "p04", "p04 (2)"]
    assert "have all gone: 1, such as p03" in caplog.text


def test_a_dropped_second_person_stays_dropped_when_they_become_the_majority(data, first, again):
    decide(first, ("Kim (2)", "drop"))
    write_people(data, {"Kim": 101}, range(26, 32))
    assert in_kim(again(first)) == {"Kim": {*range(8)}}


BY_IDENTITY = [("Kim", "drop"), ("Kim (2)", "keep")]
BY_NAME = [("Kim (2)", "rename", "Kim"), ("Kim", "drop")]
BY_IMAGE = [*((f"Kim/{number}.png", "keep") for number in OWNER), *((f"Kim/{n}.png", "drop") for n in range(8))]


@pytest.mark.parametrize("decisions", [BY_IDENTITY, BY_NAME, BY_IMAGE])
@pytest.mark.parametrize("intruders", [2, 30])
def test_next_month_s_photos_of_the_owner_are_accepted_and_the_intruder_s_are_not(
    data, first, again, tmp_path, decisions, intruders
):
    decide(first, *decisions)
    write_people(data, {"Kim": 101}, range(26, 28))
    write_people(data, {"Kim": 100}, range(40, 40 + intruders))
    assert in_kim(again(first)) == {"Kim": {*range(20, 28)}}
    if intruders == 2:
        write_people(data, {"Kim": 101}, [28])
        write_people(data, {"Kim": 100}, range(50, 55))
        assert in_kim(again(tmp_path / "second", "third")) == {"Kim": {*range(20, 29)}}


def test_a_new_identity_keeps_its_name_and_gains_next_month_s_photos(data, reader, again, tmp_path):
    def add_loose(person, numbers):
        write_people(data, {".": person}, numbers)

    add_loose(300, range(100, 104))
    add_loose(301, range(110, 113))
    facenoise.audit(data, model=reader, out=tmp_path / "loose")
    decide(tmp_path / "loose", ("person 0001", "rename", "Noa"), ("person 0002", "drop"))
    add_loose(300, [104])
    add_loose(301, range(113, 120))  # The dropped person now has the most photos, and so the first number.
    add_loose(302, range(120, 126))
    labels = again(tmp_path / "loose")
    assert [labels.get(f"{number}.png") for number in (100, 104, 110, 119)] == ["Noa", "Noa", None, None]
    assert labels["120.png"].startswith("person ")


def test_names_that_a_spreadsheet_changed_are_recognised(audited, editable, tmp_path):
    edit(editable / "identities.csv", "007", drop="yes")
    for path in editable.glob("*.csv"):
        header, *rows = table(path)
        save(path, [header, *(["7" if cell == "007" else cell for cell in row] for row in rows[::-1])], delimiter=";")
    facenoise.audit(audited / "data", model=audited / "model.npz", out=tmp_path / "second", decisions=editable)
    labels = packed_labels(audited / "data", tmp_path / "second", tmp_path / "out")
    assert labels == packed_labels(audited / "data", editable, tmp_path / "expected")
    assert "007" not in labels.values()


def test_an_audit_without_its_findings_still_passes_on_its_review(audited, editable, tmp_path, caplog):
    (editable / "baseline.npz").unlink()
    stamp = json.loads((editable / "audit.json").read_text())
    write(editable / "audit.json", json.dumps({key: value for key, value in stamp.items() if key != "baseline"}))
    decide(editable, ("p05/1.jpg", "drop"), ("p20", "merge", "p21"))
    facenoise.audit(audited / "data", model=audited / "model.npz", out=tmp_path / "second", decisions=editable)
    labels = packed_labels(audited / "data", tmp_path / "second", tmp_path / "out")
    assert (labels.get("p05/1.jpg"), labels["p20/0.jpg"]) == (None, "p21")
    assert "cannot be told from its verdicts" in caplog.text


def test_a_review_is_not_left_behind_in_silence(data, reader, tmp_path, caplog):
    first = tmp_path / "first"
    facenoise.audit(data, model=reader, out=first)
    with pytest.raises(UserError, match="its tables were not edited"):
        facenoise.audit(data, model=reader, out=tmp_path / "second", decisions=first)
    decide(first, ("p03", "drop"))
    with pytest.raises(UserError, match="give --decisions"):
        facenoise.audit(data, model=reader, out=first)
    facenoise.audit(data, model=reader, out=tmp_path / "forgetful")
    assert "first has a review of this data" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_any_decisions_give_the_same_set_after_a_second_audit(data, first, again, tmp_path, seed):
    rng = random.Random(seed)
    names = ["Kim", "Kim (2)", "p00", "p01", "p02", "Noa"]
    paths = [
        f"{folder.name}/{file.name}" for folder in data.iterdir() if folder.name in names for file in folder.iterdir()
    ]
    decisions = [("Noa", "create")]
    for number in range(12):
        name, other = rng.sample(names, 2)
        path = rng.choice(sorted(paths))
        on_image = [(path, "keep"), (path, "drop"), (path, "move", other)]
        on_identity = [(name, "drop"), (name, "keep"), (name, "merge", other), (name, "separate", other)]
        decisions.append(rng.choice([*on_image, *on_image, *on_identity, (name, "rename", f"name {number}")]))
    decide(first, *decisions)
    assert again(first) == packed_labels(data, first, tmp_path / "expected")
