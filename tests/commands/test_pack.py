import os
import shutil
import subprocess

import pytest
from helpers import picture, read_all, snapshot, write

import facenoise
from facenoise import UserError
from facenoise.data.formats.sources import open_dataset
from facenoise.evaluation.sources import open_pair_sets


def test_packing_keeps_bytes_and_names(faces, tmp_path):
    assert facenoise.pack(faces, tmp_path / "out") == {"images": 70, "classes": 7, "skipped": 0}
    before = open_dataset(faces)
    after = open_dataset(tmp_path / "out")
    assert read_all(after) == read_all(before)
    assert after.classes[after.labels].tolist() == before.classes[before.labels].tolist()
    assert open_dataset(tmp_path / "out/train.lst").images.paths.tolist() == before.images.paths.tolist()
    assert (tmp_path / "out/property").read_text() == "7,112,112\n"


def test_bad_images_are_reported_then_left_out(faces, tmp_path):
    source = shutil.copytree(faces, tmp_path / "source")
    write(source / "nobody/empty.jpg", b"")
    write(source / "person_0001/raw.jpg", picture(size=250))
    found = facenoise.inspect(source)
    assert (found["images"], found["classes"], found["single_image_classes"]) == (72, 8, 1)
    assert "nobody/empty.jpg is not a readable image" in found["faults"][0]
    assert "person_0001/raw.jpg is 250×250" in found["faults"][1]
    assert facenoise.pack(source, tmp_path / "out") == {"images": 70, "classes": 7, "skipped": 2}
    assert (tmp_path / "out/skipped.txt").read_text(encoding="utf-8").splitlines() == [
        "nobody/empty.jpg is empty, or gave no crop",
        "person_0001/raw.jpg is 250×250, not an aligned 112×112 crop",
    ]


def test_packing_overwrites_nothing_and_leaves_nothing_when_it_fails(faces, tmp_path, monkeypatch):
    write(tmp_path / "taken/train.rec", "mine")
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="already exists"):
        facenoise.pack(faces, tmp_path / "taken")
    monkeypatch.setattr("facenoise.data.formats.records.write_label_map", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        facenoise.pack(faces, tmp_path / "new")
    assert snapshot(tmp_path) == before


def test_a_packed_benchmark_has_the_same_folds(unpacked, tmp_path):
    with pytest.raises(UserError, match=r"cfp_fp\.bin or cfp_ff\.bin"):
        facenoise.pack(unpacked / "cfp-112", tmp_path / "cfp.bin")
    facenoise.pack(unpacked / "cfp-112", tmp_path / "cfp_fp.bin")
    native, packed = open_pair_sets([unpacked / "cfp-112/Protocol/Split/FP", tmp_path / "cfp_fp.bin"])
    assert (packed.same.tolist(), packed.folds.tolist()) == (native.same.tolist(), native.folds.tolist())
    assert packed.images.read(packed.pairs.ravel()) == native.images.read(native.pairs.ravel())


def test_records_are_named_by_key_unless_their_own_list_names_files(faces, tmp_path, caplog):
    def first_name(folder):
        return open_dataset(tmp_path / folder).images.source_name(0)

    facenoise.pack(faces, tmp_path / "out")
    assert first_name("out") == open_dataset(faces).images.name(0)

    listing = tmp_path / "out/train.lst"
    listing.write_text(listing.read_text().replace("70\t6\t", "70\t5\t"))
    assert first_name("out") == "train.rec#1"
    assert "does not list the records" in caplog.text

    facenoise.pack(tmp_path / "out", tmp_path / "again")
    listing = tmp_path / "again/train.lst"
    listing.write_text(listing.read_text().replace("train.rec#1\n", "train.rec#9\n"))
    assert first_name("again") == "train.rec#1"


def test_what_a_killed_command_left_goes_with_the_next(faces, tmp_path):
    with subprocess.Popen(["true"]) as ended:
        pass
    names = [f"{ended.pid}-out", f"{ended.pid}-long-ago", f"{ended.pid}-on-another-machine", f"{os.getppid()}-out"]
    leftovers = [write(tmp_path / f".partial-{name}/train.rec", "half").parent for name in names]
    os.utime(leftovers[1], (0, 0))
    facenoise.pack(faces, tmp_path / "out")
    assert [path.exists() for path in leftovers] == [False, False, True, True]
