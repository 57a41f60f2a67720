import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import picture, read_all, snapshot, write

import facenoise
from facenoise import UserError, files
from facenoise.data.formats.opening import open_dataset
from facenoise.evaluation.benchmark_files import open_pair_sets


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


def run_unprivileged(*arguments):
    """Run the program as a user to whom file modes apply. Root gives up its right to ignore them."""
    drop = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    return subprocess.run([*drop, sys.executable, "-m", "facenoise", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("layout", ["records", "folders", "list"])
def test_a_photo_that_may_not_be_read_is_skipped_and_named(faces, tmp_path, layout):
    source = shutil.copytree(faces, tmp_path / "source")
    write(source / "secret/1.jpg", picture()).chmod(0)
    out = tmp_path / ("out.csv" if layout == "list" else "out")
    done = run_unprivileged("pack", source, out, "--layout", layout)
    assert "70 images, 7 classes, 1 skipped" in done.stdout, done.stderr
    (skipped,) = tmp_path.rglob("*skipped.txt")
    assert skipped.read_text() == "secret/1.jpg cannot be read (Permission denied)\n"
    assert read_all(open_dataset(out)) == read_all(open_dataset(faces))


@pytest.mark.parametrize(("name", "mode"), [("person_0003", 0), ("person_0003/more", 0), ("person_0003/more", 0o444)])
def test_a_folder_that_may_not_be_read_stops_the_command(faces, tmp_path, name, mode):
    source = shutil.copytree(faces, tmp_path / "source")
    write(source / name / "extra.jpg", picture()).parent.chmod(mode)
    done = run_unprivileged("inspect", source)
    (source / name).chmod(0o700)
    assert done.returncode == 1
    assert f"{source / name} cannot be read (Permission denied)" in done.stderr


@pytest.mark.parametrize("layout", ["records", "folders"])
@pytest.mark.parametrize("mode", [0o700, 0o2770])
def test_an_empty_folder_is_filled_and_not_replaced(faces, tmp_path, monkeypatch, layout, mode):
    out = tmp_path / "out"
    (out / "lost+found").mkdir(parents=True)
    if os.geteuid() == 0:
        os.chown(out, -1, 4321)
    out.chmod(mode)
    before = out.stat()
    monkeypatch.chdir(out)
    beside = []
    sync = files._sync_tree
    monkeypatch.setattr(files, "_sync_tree", lambda path: (beside.extend(tmp_path.iterdir()), sync(path)))

    facenoise.pack(faces, ".", layout=layout)
    assert set(beside) == {out}
    assert (out.stat().st_ino, stat.S_IMODE(out.stat().st_mode)) == (before.st_ino, mode)
    assert len(open_dataset(Path())) == 70
    assert not [*out.glob(".partial*"), *out.glob(files.INCOMPLETE)]
    if mode & stat.S_ISGID:
        assert {path.stat().st_gid for path in out.rglob("*.*")} == {before.st_gid}


def test_a_folder_that_was_only_partly_filled_is_not_read(faces, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    rename = Path.rename
    monkeypatch.setattr(Path, "rename", lambda old, new: 1 / 0 if old.name == "person_0003" else rename(old, new))
    with pytest.raises(ZeroDivisionError):
        facenoise.pack(faces, tmp_path / "out", layout="folders")
    with pytest.raises(UserError, match="is incomplete"):
        open_dataset(tmp_path / "out")


def test_a_replaced_file_keeps_its_mode(tmp_path):
    write(tmp_path / "decisions.json", "{}").chmod(0o640)
    files.write_json(tmp_path / "decisions.json", {"a": 1})
    assert stat.S_IMODE((tmp_path / "decisions.json").stat().st_mode) == 0o640


@pytest.mark.parametrize("count", [2, 4])
def test_a_staged_folder_is_on_the_disk_before_and_after_its_rename(tmp_path, monkeypatch, count):
    out = tmp_path / "out"
    synced = {False: [], True: []}  # The key says whether the rename has happened.
    monkeypatch.setattr(files, "_MOST_SYNCED_SINGLY", 4)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced[out.exists()].append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "sync", lambda: synced[out.exists()].append("everything"))
    with files.staged(out) as scratch:
        for number in range(count):
            write(scratch / f"person/{number}.jpg", "face")
    each = {path.stat().st_ino for path in (out, *out.rglob("*"))}
    assert set(synced[False]) == (each if count == 2 else {"everything"})
    assert synced[True] == [tmp_path.stat().st_ino]
