"""Photos with several faces: the folder's person is found in them, and that face is judged and packed."""

import numpy as np
import pytest
import torch
from coded_faces import photo, records_of, write_people
from helpers import write

import facenoise
from facenoise.alignment.detector import Faces
from facenoise.alignment.on_demand import AlignOptions, as_crops
from facenoise.alignment.photo_faces import PhotoFaces, face_at
from facenoise.alignment.photos import read_photo
from facenoise.alignment.warp import TEMPLATE
from facenoise.auditing.judging import audit_store, stored
from facenoise.auditing.known import Extras, Known
from facenoise.auditing.whole_set import audit_set
from facenoise.data.formats.opening import open_crops, open_photos
from facenoise.data.images import decode, encode_png
from facenoise.data.noise_types import CLEAN
from facenoise.devices import CPU
from facenoise.embedding.embedded_set import embed_batches, unit_batches
from facenoise.embedding.onnx_embedder import OnnxEmbedder

SIDE = 140
PEOPLE = {f"p{i:02d}": i for i in range(12)}


class SideBySide:
    """A detector that takes each square of a wide photo for a face. The leftmost is by far the largest."""

    def detect(self, images, threshold):
        return [self.faces_in(*image.shape[:2]) for image in images]

    def faces_in(self, side, width):
        lefts = side * np.arange(width // side)
        boxes = np.array([[left, 0, left + side, side] for left in lefts])
        if len(lefts) > 1:
            boxes[0] += (0, -5 * side, 0, 5 * side)
        landmarks = TEMPLATE * side / 112 + np.stack([lefts, 0 * lefts], axis=1)[:, None]
        return Faces(np.ones(len(lefts)), boxes, landmarks)


def group(number, *people):
    return encode_png(np.hstack([read_photo(photo(person, number, SIDE)) for person in people]))


@pytest.fixture
def root(no_weights, monkeypatch, tmp_path):
    monkeypatch.setattr("facenoise.alignment.locator.RetinaFace", lambda *_: SideBySide())
    return write_people(tmp_path / "photos", PEOPLE, range(5), SIDE)


def audited(root, reader):
    """Return the rows of samples.csv by path."""
    facenoise.audit(root, model=reader, out=root.parent / "audit", scaling="-1..1", channels="rgb")
    return {row["path"]: row for row in records_of(root.parent / "audit/samples.csv")}


def place(row):
    """Return which square of its photo a row's chosen face is."""
    return int(row["box"].split()[0]) // SIDE


def shows(crop, person, number):
    return np.abs(decode(crop) - decode(photo(person, number)).astype(int)).mean() < 8


def test_the_owner_is_found_beside_a_larger_face_and_is_packed(root, reader, tmp_path):
    write(root / "p00/group.png", group(9, 500, 501, 0))
    write(root / "p01/group.png", group(9, 2, 1))
    write(root / "p03/absent.png", group(9, 502, 503))
    write(root / "p04/misfiled.png", group(9, 5, 504))
    rows = audited(root, reader)
    special = ("p00/group.png", "p01/group.png", "p03/absent.png", "p04/misfiled.png")
    found = [(rows[path]["verdict"], rows[path]["faces"], place(rows[path])) for path in special]
    assert found == [("clean", "3", 2), ("clean", "2", 1), ("open", "2", 0), ("closed", "2", 0)]
    assert (rows["p00/group.png"]["face_size"], rows["p00/group.png"]["detector_score"]) == ("140", "1.000")

    facenoise.pack(root, tmp_path / "crops", audit=tmp_path / "audit", layout="crops")
    assert shows((tmp_path / "crops/p00/group.jpg").read_bytes(), 0, 9)
    assert shows((tmp_path / "crops/p05/misfiled.jpg").read_bytes(), 5, 9)
    assert len(open_crops(tmp_path / "crops")) == 63


def test_the_person_in_the_most_photos_owns_the_folder(root, reader):
    write_people(root, {"duo": 100}, range(2), SIDE)
    for number in range(2, 6):
        write(root / f"duo/{number}.png", group(number, 101, 100))
    for copy in range(5):  # Copies of one photo of the companion alone do not outvote the owner.
        write(root / f"duo/alone{copy}.png", group(7, 101))
    rows = audited(root, reader)
    assert [(rows[f"duo/{n}.png"]["verdict"], place(rows[f"duo/{n}.png"])) for n in range(6)] == [
        *[("clean", 0)] * 2,
        *[("clean", 1)] * 4,
    ]


def test_a_listed_companion_in_every_photo_does_not_take_the_folder(root, reader, tmp_path):
    for number in range(10, 16):
        write(root / f"spouse/{number}.png", group(number, 0, 100))
    rows = audited(root, reader)
    assert {(row["verdict"], place(row)) for path, row in rows.items() if "spouse" in path} == {("clean", 1)}
    assert not any(row["same_as"] for row in records_of(tmp_path / "audit/identities.csv"))


def test_a_loose_group_photo_goes_to_the_first_person_who_recurs(root, reader):
    write(root / "listed.png", group(9, 500, 3))
    write(root / "both_listed.png", group(8, 4, 3))
    for number in range(3):
        write(root / f"new{number}.png", group(number, 600 + number, 100))
    rows = audited(root, reader)
    found = {path: (row["suggested_label"], place(row)) for path, row in rows.items() if "/" not in path}
    assert found == {"listed.png": ("p03", 1), "both_listed.png": ("p04", 0)} | {
        f"new{number}.png": ("person 0001", 1) for number in range(3)
    }


def test_pack_with_an_overlap_writes_the_faces_that_were_compared(root, reader, tmp_path):
    write(root / "p00/group.png", group(9, 100, 0))
    benchmark = write_people(tmp_path / "benchmark", {f"q{i}": 100 + i for i in range(12)})
    facenoise.overlap(root, benchmark, model=reader, out=tmp_path / "overlap", scaling="-1..1", channels="rgb")
    facenoise.pack(root, tmp_path / "crops", overlap=tmp_path / "overlap", layout="crops")
    assert shows((tmp_path / "crops/p00/group.jpg").read_bytes(), 0, 9)


def test_a_users_decisions_choose_the_owner_and_the_face(root, reader):
    write_people(root, {"z": 100}, range(4), SIDE)
    write_people(root, {"z": 101}, range(10, 19), SIDE)
    write(root / "p00/group.png", group(9, 500, 0))
    crops = as_crops(open_photos(root), AlignOptions())
    names = crops.images.names(np.arange(len(crops))).tolist()
    is_owner = np.zeros(len(crops), np.int8)
    is_owner[[names.index(f"z/{number}.png") for number in (0, 1)]] = 1
    is_owner[names.index("z/10.png")] = -1
    pictured = names.index("p00/group.png")
    embedder = OnnxEmbedder(reader)

    def outcome(known):
        audit = audit_set(embedder, embed_batches(embedder, crops.images, CPU), crops, CPU, None, known=known)
        return audit.suggested_label[names.index("z/3.png")], audit.faces.chosen[pictured]

    assert outcome(None) == ("z (2)", 1)
    assert outcome(Known(is_owner, {pictured: (2, 1, 139, 830)})) == ("z", 0)


def test_a_match_counts_for_less_if_more_faces_were_tried():
    rng = np.random.default_rng(0)
    labels = np.arange(600) // 15
    people = np.where(rng.random(600) < 0.2, 40 + np.arange(600), labels)
    rows = rng.normal(size=(640, 64))[people] + 1.3 * rng.normal(size=(600, 64))
    tried = np.where(np.arange(600) % 10, 1, 8).astype(np.uint8)

    def log_odds(extras):
        with stored(unit_batches(rows, CPU), labels, 40, CPU) as store:
            p_clean = audit_store(store, labels, np.arange(40), extras).probabilities[:, CLEAN]
        return torch.from_numpy(p_clean).logit().numpy()

    before = log_odds(Extras())
    change = (log_odds(Extras(faces_tried=tried)) - before)[np.abs(before) < 6]
    is_group = (tried > 1)[np.abs(before) < 6]
    assert np.median(change[is_group]) - np.median(change[~is_group]) == pytest.approx(-1.5 * np.log(8), abs=0.4)


def test_align_says_how_many_photos_had_several_faces(root, tmp_path, caplog):
    write(root / "p00/group.png", group(9, 500, 0))
    facenoise.align(root, tmp_path / "crops")
    assert "Photos with several faces: 1 of 61" in caplog.text
    assert "facenoise audit" in caplog.text


def test_the_table_of_faces_agrees_with_a_plain_loop():
    rng = np.random.default_rng(0)
    counts = rng.integers(4, size=50)
    faces = PhotoFaces.without_boxes(counts)
    faces.boxes[:] = 50 * np.arange(counts.sum())[:, None] + [0, 0, 30, 40]
    pairs = [(i, number) for i, count in enumerate(counts) for number in range(count)]
    assert list(zip(*faces.others(), strict=True)) == [pair for pair in pairs if pair[1]]
    for row, (i, number) in enumerate(pairs):
        assert faces.number_of(i, faces.boxes[row] + 3) == number
        assert faces.choosing([i], [number]).chosen_boxes[i].tolist() == faces.boxes[row].tolist()
    assert np.array_equal(faces.chosen_sizes, np.where(counts, 30, np.nan), equal_nan=True)
    assert face_at([], (0, 0, 9, 9)) == face_at([(20, 0, 29, 9)], (0, 0, 9, 9)) == -1
