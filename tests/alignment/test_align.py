import errno
import os

import numpy as np
import pytest
from helpers import picture, read_csv, snapshot, write
from PIL import Image

import facenoise
from facenoise import UserError
from facenoise.alignment.landmarks import HEADER, LandmarkTable
from facenoise.alignment.warp import TEMPLATE
from facenoise.data.images import decode
from facenoise.files import locked

pytestmark = pytest.mark.usefixtures("no_weights")


def test_odd_names_never_share_a_crop_and_stay_text(tmp_path):
    names = ["a.jpg", "a.jpeg", "a.png", "A.JPG", "a.png.jpg", "a", "b.png", "b.jpg/inner.bmp", "new\nline.jpg"]
    names += ['<i>"é, x.jpg', "back\\slash.jpg", os.fsdecode(b"caf\xe9.jpg")]
    names = [f"=p/{name}" for name in names]
    for i, name in enumerate(names):
        write(tmp_path / "in" / name, picture((20 * i + 20, 0, 0), suffix=".png"))
    for name, content in {"=p/notes.txt": "text", "=p/empty.jpg": "", "=p/black.jpg": picture((0, 0, 0))}.items():
        write(tmp_path / "in" / name, content)
    write(tmp_path / "in/=p/.DS_Store", "hidden")
    os.mkfifo(tmp_path / "in/=p/pipe")

    assert facenoise.align(tmp_path / "in", tmp_path / "out") == {"aligned": 12, "rejected": 4}
    crops = {path: data for path, data in snapshot(tmp_path / "out").items() if path.suffix == ".jpg"}
    assert sorted(round(decode(data)[56, 56, 0] / 20) for data in crops.values()) == list(range(1, 13))
    assert len({str(path).casefold() for path in crops}) == 12
    assert read_csv(tmp_path / "out/rejects.csv") == {
        "'=p/black.jpg": ["has no face that the detector could find"],
        "'=p/empty.jpg": ["is not an image"],
        "'=p/notes.txt": ["is not an image"],
        "'=p/pipe": ["is not a regular file"],
    }
    assert all(name.startswith("'=p/") for name in read_csv(tmp_path / "out/landmarks.csv"))
    assert "<i>" not in (tmp_path / "out/contact_sheet.html").read_text()
    assert facenoise.pack(tmp_path / "out", tmp_path / "records")["images"] == 12

    facenoise.align(tmp_path / "in", tmp_path / "again", landmarks=tmp_path / "out/landmarks.csv")
    assert {path: data for path, data in snapshot(tmp_path / "again").items() if path.suffix == ".jpg"} == crops


def test_a_second_run_adds_new_photos_and_refuses_anything_else(tmp_path):
    source = tmp_path / "in"
    out = tmp_path / "out"
    write(source / "p/a.png", picture())
    facenoise.align(source, out)
    write(source / "p/a.jpg", picture((0, 255, 0)))
    assert facenoise.align(source, out)["aligned"] == 2
    assert decode((out / "p/a.jpg").read_bytes())[56, 56].argmax() == 0

    write(tmp_path / "other/p/a.png", picture(size=200))
    before = snapshot(tmp_path)
    for arguments, options, message in [
        ((tmp_path / "other", out), {}, "already has the crop of another p/a.png"),
        ((source, out), {"png": True}, "was aligned with"),
        ((source, tmp_path / "other"), {}, "is not the output of `align`"),
        ((source, source / "crops"), {}, "one is inside the other"),
        ((source / "p", tmp_path / "new"), {"landmarks": out / "landmarks.csv"}, "names such as p/a"),
        ((source, tmp_path / "new"), {"landmarks": "a", "weights": "b"}, "only one of"),
    ]:
        with pytest.raises(UserError, match=message):
            facenoise.align(*arguments, **options)
    assert snapshot(tmp_path) == before


def test_a_name_in_a_landmark_file_is_never_a_path(tmp_path):
    write(tmp_path / "in/p/a.jpg", picture())
    write(tmp_path / "outside.jpg", picture())
    points = ",30,50,70,50,50,70,40,90,70,90\n"
    listed = write(tmp_path / "l.csv", "".join(name + points for name in ("../outside", tmp_path.as_posix(), "p/a")))
    before = snapshot(tmp_path)
    facenoise.align(tmp_path / "in", tmp_path / "out", landmarks=listed, png=True)
    new = {path.as_posix() for path in snapshot(tmp_path).keys() - before.keys() if path.suffix in (".png", ".jpg")}
    assert new == {"out/p/a.png"}


VALUES = [f"{value}.5" for value in range(10)]
BY_AXIS = [0, *range(1, 11, 2), *range(2, 11, 2)]


@pytest.mark.parametrize(
    "content",
    [
        ",".join(HEADER) + '\n"p, q/a",' + ",".join(VALUES),
        "p, q/a\t" + "\t".join(VALUES),
        "p, q/a " + " ".join(VALUES),
        "\ufeffMy landmarks\r\n\r\n" + ";".join(HEADER).lower() + "\r\np, q\\a;" + ";".join(VALUES).replace(".", ","),
        "\n".join(",".join(["x", *(row[i] for i in BY_AXIS)]) for row in (HEADER, ['"p, q/a"', *VALUES])),
    ],
)
def test_forms_of_a_landmark_file(tmp_path, content):
    assert np.array_equal(LandmarkTable(write(tmp_path / "l.csv", content)).find("p, q/a").ravel(), np.arange(10) + 0.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,1,2,3,4,5,6,7,8,9,10\nb,1,2,3", "line 2: expected a name"),
        ("a,1,2,3,4,5,6,7,8,9,10\nb,1,2,3,4,5,6,7,8,9,10,11", "line 2: expected a name"),
        ("a,1,2,3,4,5,6,7,8,9,nan", "line 1: expected a name"),
        ("a,1,2,3,4,5,6,7,8,9,10\na,1,2,3,4,5,6,7,8,9,11", "line 2: a already has other landmarks"),
        ("a,0,0,9,9,1,2,3,4,5,6,7,8,9,10", "too many numbers"),
        ("file,x1,x2,x3,x4,x5,y1,y2,y3,y4,y5\na,1,2,3,4,5,6,7,8,9,10", "the header must name"),
        (",".join(HEADER), "has no landmarks"),
        ("", "no landmark file"),
        ("a.jpg 38 52 74 52 56 72 42 92 71 92 1", "too many numbers"),
        ("a.jpg 38 74 56 42 71 52 52 72 92 92", "five x and then five y"),
    ],
)
def test_a_bad_landmark_file(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        LandmarkTable(write(tmp_path / "l.csv", content))


def test_a_photo_that_moves_takes_its_crop_along(no_weights, tmp_path, caplog):
    photos = tmp_path / "photos"
    for number, path in enumerate(("ann/1.jpg", "ann/2.jpg", "bob/1.jpg", "typo/9.jpg")):
        write(photos / path, picture(size=200 + 20 * number))

    def crops():
        counts = facenoise.align(photos, tmp_path / "crops")
        found = sorted(path.as_posix() for path in snapshot(tmp_path / "crops") if path.suffix == ".jpg")
        assert [f"{name}.jpg" for name in sorted(read_csv(tmp_path / "crops/landmarks.csv"))] == found
        assert counts["aligned"] == len(found)
        return found

    crops()
    (photos / "ann/2.jpg").rename(photos / "bob/renamed.jpg")
    (photos / "typo").rename(photos / "cy")
    assert crops() == ["ann/1.jpg", "bob/1.jpg", "bob/renamed.jpg", "cy/9.jpg"]
    assert not (tmp_path / "crops/typo").exists()
    (photos / "bob/renamed.jpg").rename(photos / "ann/2.jpg")
    (photos / "cy/9.jpg").unlink()
    assert crops() == ["ann/1.jpg", "ann/2.jpg", "bob/1.jpg", "cy/9.jpg"]
    assert "such as cy/9.jpg. They are kept" in caplog.text


def test_a_second_job_in_one_destination_is_refused(no_weights, tmp_path, monkeypatch):
    monkeypatch.setattr("facenoise.files._LOCK_SECONDS", 0)
    write(tmp_path / "photos/ann/1.jpg", picture(size=200))
    with locked(tmp_path / "crops"), pytest.raises(UserError, match="Another job"):
        facenoise.align(tmp_path / "photos", tmp_path / "crops")
    with locked(tmp_path / "records.unfinished"), pytest.raises(UserError, match="Another job"):
        facenoise.import_vggface2(tmp_path / "photos", tmp_path / "records")


CELEBA = [f"{part}_{axis}" for part in ("lefteye", "righteye", "nose", "leftmouth", "rightmouth") for axis in "xy"]
POINTS = [str(round(value)) for value in TEMPLATE.ravel()]


@pytest.mark.parametrize(
    "content",
    [
        ",".join(["image_id", *CELEBA]) + "\n" + ",".join(["p/a.jpg", *POINTS]),
        "1\r\n" + " ".join(CELEBA) + "\r\n" + "p/a.jpg " + "  ".join(POINTS) + "\r\n",
        "\t".join(["/test/data/African/p/a.jpg", "0", *POINTS]) + "\n" + "\t".join(["/test/pp/a.jpg", "1", *VALUES]),
    ],
    ids=["CelebA's CSV", "CelebA's text", "RFW"],
)
def test_published_landmark_files(tmp_path, content):
    write(tmp_path / "in/p/a.jpg", picture())
    facenoise.align(tmp_path / "in", tmp_path / "out", landmarks=write(tmp_path / "list.txt", content))
    assert list(map(float, read_csv(tmp_path / "out/landmarks.csv")["p/a"])) == list(map(float, POINTS))


def test_two_absolute_paths_that_end_alike_are_refused(tmp_path):
    listed = write(tmp_path / "l.txt", "".join(" ".join([f"/{top}/p/a.jpg", *POINTS]) + "\n" for top in "xy"))
    with pytest.raises(UserError, match=r"could be /x/p/a\.jpg or /y/p/a\.jpg"):
        LandmarkTable(listed).find("p/a.jpg")


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO])
def test_a_photo_that_cannot_be_read_is_named_and_tried_again(tmp_path, monkeypatch, caplog, number):
    photos = tmp_path / "in"
    write(photos / "p/a.jpg", picture())
    write(photos / "p/cut.jpg", picture()[:300])
    locked_photo = write(photos / "p/b.jpg", picture())
    open_image = Image.open

    def failing(file, **options):
        if file == locked_photo:
            raise OSError(number, os.strerror(number))
        return open_image(file, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", failing)
        assert facenoise.align(photos, tmp_path / "out") == {"aligned": 1, "rejected": 2}
        assert facenoise.import_vggface2(photos, tmp_path / "records")["rejected"] == 2
    assert caplog.text.count(f"1. For example, p/b.jpg cannot be opened: {os.strerror(number)}") == 2
    write(photos / "p/cut.jpg", picture())
    assert facenoise.align(photos, tmp_path / "out") == {"aligned": 3, "rejected": 0}
    assert sorted(path.name for path in (tmp_path / "out/p").iterdir()) == ["a.jpg", "b.jpg", "cut.jpg"]
