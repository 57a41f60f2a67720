import base64
import pickle
import shutil

import numpy as np
import pytest
from helpers import picture, read_all, read_csv, snapshot, write

import facenoise
from facenoise import UserError
from facenoise.alignment import msceleb
from facenoise.data.formats.opening import open_crops
from facenoise.data.images import decode


def line(person, image, columns=7):
    middle = (
        ["12", "http://a/b,c;d.jpg", "http://page", "FaceId-0", "AAAAAA=="]
        if columns == 7
        else ['"A, B"@en', "12", "u", ""]
    )
    return "\t".join([person, *middle, base64.b64encode(image).decode()]) + "\n"


@pytest.mark.parametrize("columns", [6, 7])
@pytest.mark.parametrize(
    "change", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"), lambda text: text.replace("\t", ";")]
)
def test_msceleb(no_weights, tmp_path, columns, change):
    people = ["m.02", "../../escape", "m.02", "=m.01"]
    lines = [line(person, picture((60 * i + 60, 0, 0), 150), columns) for i, person in enumerate(people)]
    counts = facenoise.import_msceleb(write(tmp_path / "a/b/faces.tsv", change("".join(lines))), tmp_path / "a/b/out")
    assert counts == {"images": 4, "classes": 3, "rejected": 0}
    data = open_crops(tmp_path / "a/b/out")
    assert data.classes[data.labels].tolist() == people
    assert [decode(crop)[56, 56, 0] for crop in read_all(data)] == pytest.approx([60, 120, 180, 240], abs=3)
    assert {path.parts[:3] for path in snapshot(tmp_path)} == {("a", "b", "faces.tsv"), ("a", "b", "out")}


def test_bad_lines_are_listed(no_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(msceleb, "MAX_LINE", 5000)
    good = line("m.01", picture())
    lines = [good, "x" * 12_000 + "\n", "m.02\t1\n", line("=m.03", b"junk"), good[:-7] + "!\n", good]
    counts = facenoise.import_msceleb(write(tmp_path / "faces.tsv", "".join(lines)), tmp_path / "out")
    assert counts == {"images": 2, "classes": 1, "rejected": 4}
    rejects = read_csv(tmp_path / "out/rejects.csv")
    assert next(iter(rejects)) == f"byte {len(good)}"
    assert list(rejects)[2].startswith("'=m.03 at byte")
    for (reason,), expected in zip(
        rejects.values(), ["over the limit", "2 columns", "not an image", "base64"], strict=True
    ):
        assert expected in reason


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "it is empty"), ("m.01\tA name\n", "has 2 columns"), (line("m.01", b"junk"), "is not an image")],
)
def test_a_file_with_no_photos_leaves_nothing(no_weights, tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        facenoise.import_msceleb(write(tmp_path / "faces.tsv", content), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["faces.tsv"]


def test_an_import_never_replaces_another(no_weights, faces, tmp_path):
    counts = facenoise.import_vggface2(faces, tmp_path / "out")
    tsv = write(tmp_path / "faces.tsv", line("m.01", picture()))
    before = snapshot(tmp_path)
    assert facenoise.import_vggface2(faces, tmp_path / "out") == counts == {"images": 70, "classes": 7, "rejected": 0}
    with pytest.raises(UserError, match="an import of other photos"):
        facenoise.import_msceleb(tsv, tmp_path / "out")
    with pytest.raises(UserError, match="already exists"):
        facenoise.import_msceleb(tsv, tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("with_file", [True, False])
def test_vggface2_equals_align_then_pack(unpacked, weights, tmp_path, with_file):
    photos = unpacked / "photos"
    how = {"landmarks": photos / "lfw_landmarks_independent.csv"} if with_file else {"weights": weights}
    for person in sorted((photos / "lfw").iterdir())[:3]:
        shutil.copytree(person, tmp_path / "vgg/train" / person.name)
    facenoise.import_vggface2(tmp_path / "vgg", tmp_path / "imported", **how)
    facenoise.align(tmp_path / "vgg/train", tmp_path / "crops", **how)
    imported = open_crops(tmp_path / "imported")
    aligned = open_crops(tmp_path / "crops")
    assert read_all(imported) == read_all(aligned)
    assert imported.classes[imported.labels].tolist() == aligned.classes[aligned.labels].tolist()


def test_a_raw_benchmark_becomes_an_aligned_bin(unpacked, weights, tmp_path):
    root = shutil.copytree(unpacked / "photos/cfp", tmp_path / "raw/images")
    pairs = [
        (f"001/frontal/{i:02d}.jpg", f"{person}/profile/01.jpg") for person in ("001", "002") for i in range(1, 11)
    ]
    write(
        tmp_path / "raw/pairs_CPLFW.txt", "".join(f"{n} {int(i < 10)}\n" for i, pair in enumerate(pairs) for n in pair)
    )
    counts = facenoise.import_pairs(root.parent, tmp_path / "cplfw.bin", weights=weights)
    assert counts == {"pairs": 20, "images": 12, "guessed": 0}
    images, same = pickle.loads(
        (tmp_path / "cplfw.bin").read_bytes(), encoding="bytes"
    )  # InsightFace reads it this way.
    assert same == [True, False] * 10
    reference = decode((unpacked / "cfp-112/Data/Images/001/frontal/01.jpg").read_bytes())
    assert np.corrcoef(decode(images[0]).ravel(), reference.ravel())[0, 1] > 0.8


def test_a_benchmark_cannot_lose_an_image(no_weights, pair_list, tmp_path):
    write(shutil.copytree(pair_list.parent, tmp_path / "raw") / "p_0003/00.jpg", picture((0, 0, 0)))
    with pytest.raises(UserError, match=r"p_0003/00\.jpg has no face"):
        facenoise.import_pairs(tmp_path / "raw", tmp_path / "toy.bin")
    assert not (tmp_path / "toy.bin").exists()


def test_an_import_keeps_its_destination_private(no_weights, faces, tmp_path):
    (tmp_path / "records").mkdir(0o700)
    assert facenoise.import_vggface2(faces, tmp_path / "records")["images"] == 70
    assert (tmp_path / "records").stat().st_mode & 0o777 == 0o700
    assert [path.name for path in tmp_path.iterdir()] == ["records"]
