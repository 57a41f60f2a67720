"""An audit of raw photos, and the layouts that `pack` writes from it."""

import shutil

import pytest
from coded_faces import photo, records_of, write_people
from helpers import picture, read_all, snapshot, write

import facenoise
from facenoise import UserError
from facenoise.alignment.aligner import Aligner
from facenoise.data.formats.opening import open_crops, open_photos

SIZE = 224
FAULTS = {
    "p00/stranger.png": photo(900, 0, SIZE),
    "p01/0.png": photo(2, 50, SIZE),
    "p03/night.jpg": picture((0, 0, 0), 300),
}


@pytest.fixture
def photos(no_weights, reader, tmp_path):
    """20 people with the `FAULTS`, and their audit beside them."""
    root = write_people(tmp_path / "photos", {f"p{i:02d}": i for i in range(20)}, size=SIZE)
    for path, content in FAULTS.items():
        write(root / path, content)
    facenoise.audit(root, model=reader, out=tmp_path / "audit")
    return root


def flagged(audit):
    rows = records_of(audit / "samples.csv")
    return {row["path"]: (row["suggested_label"], row["reason"]) for row in rows if row["verdict"] != "clean"}


def test_the_tables_name_the_users_photos(photos, tmp_path):
    assert flagged(tmp_path / "audit") == {
        "p00/stranger.png": ("", "unlike the rest of its identity"),
        "p01/0.png": ("p02", "matches another identity"),
        "p03/night.jpg": ("", "no face"),
    }


def test_a_photo_that_moves_is_not_aligned_again(photos, reader, tmp_path, monkeypatch):
    monkeypatch.delattr(Aligner, "chunks")
    (photos / "p01/0.png").rename(photos / "p02/moved.png")
    facenoise.audit(photos, model=reader, out=tmp_path / "again")
    assert set(flagged(tmp_path / "again")) == {"p00/stranger.png", "p03/night.jpg"}


def test_cleaned_folders_hold_the_original_photos(photos, tmp_path):
    before = snapshot(photos)
    counts = facenoise.pack(photos, tmp_path / "clean", audit=tmp_path / "audit", layout="folders")
    assert (counts["dropped"], counts["relabelled"]) == (2, 1)
    expected = {path.as_posix(): content for path, content in before.items() if path.as_posix() not in FAULTS}
    expected["p02/0.2.png"] = FAULTS["p01/0.png"]  # p02 has a 0.png of its own.
    written = {path.as_posix(): content for path, content in snapshot(tmp_path / "clean").items()}
    assert written.pop("changes.csv").count(b"\n") == 4
    assert written == expected
    assert snapshot(photos) == before


def test_a_cleaned_list_points_at_the_original_photos(photos, tmp_path):
    facenoise.pack(photos, tmp_path / "lists/clean.csv", audit=tmp_path / "audit", layout="list")
    data = open_photos(tmp_path / "lists/clean.csv")
    labels = dict(zip(read_all(data), data.classes[data.labels], strict=True))
    assert len(labels) == 120
    assert labels[FAULTS["p01/0.png"]] == "p02"
    assert len(records_of(tmp_path / "lists/clean.changes.csv")) == 3


def test_cleaned_records_hold_the_crops(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("FACENOISE_CACHE", str(tmp_path / "empty"))  # As on another machine.
    facenoise.pack(photos, tmp_path / "records", audit=tmp_path / "audit")
    data = open_crops(tmp_path / "records")
    assert data.class_sizes().tolist() == [6, 5, 7, *[6] * 17]
    assert data.images.source_name(0) == "p00/0.png"


def test_a_changed_photo_stops_the_cleaning(photos, tmp_path):
    write(photos / "p09/3.png", photo(9, 77, SIZE))
    with pytest.raises(UserError, match=r"p09/3\.png"):
        facenoise.pack(photos, tmp_path / "clean", audit=tmp_path / "audit", layout="folders")


def test_records_become_folders_but_no_list(faces, tmp_path):
    facenoise.pack(faces, tmp_path / "records")
    facenoise.pack(tmp_path / "records", tmp_path / "folders", layout="folders")
    assert snapshot(tmp_path / "folders") == snapshot(faces)
    with pytest.raises(UserError, match="these images are in records"):
        facenoise.pack(tmp_path / "records", tmp_path / "list.csv", layout="list")
    assert not (tmp_path / "list.csv").exists()


def test_a_label_cannot_lead_out_of_the_destination(tmp_path):
    for name, colour in (("a", 0), ("b", 9)):
        write(tmp_path / f"in/{name}.jpg", picture((colour, 0, 0)))
    listed = write(tmp_path / "in/list.csv", "path,label\na.jpg,../escaped\nb.jpg,AC/DC\n")
    facenoise.pack(listed, tmp_path / "out", layout="folders")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["%2E.%2Fescaped", "AC%2FDC"]


@pytest.mark.slow
def test_real_photos_with_a_real_embedder(unpacked, shared, weights, tmp_path):
    root = shutil.copytree(unpacked / "photos/lfw", tmp_path / "photos")
    folders = sorted(root.iterdir(), key=lambda folder: (-len(list(folder.iterdir())), folder.name))
    moved = shutil.move(min(folders[0].iterdir()), folders[1])
    write(folders[2] / "wall.jpg", picture((200, 190, 180), 400))
    summary = facenoise.audit(root, model=shared / "models/edgeface_xs.onnx", weights=weights, out=tmp_path / "audit")
    found = flagged(tmp_path / "audit")
    assert summary["reliable"]
    assert found.pop(moved.removeprefix(f"{root}/"))[0] == folders[0].name
    assert found.pop(f"{folders[2].name}/wall.jpg")[1] == "no face"
    assert len(found) <= 2
