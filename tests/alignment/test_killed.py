"""A process that is killed at any point, and run again, leaves the same files as an unbroken one."""

import base64
import json
import multiprocessing
import os
import random
import signal
import sys
from dataclasses import replace
from functools import partial

import pytest
from helpers import snapshot, write

import facenoise
from facenoise.alignment import aligner, folder, importer
from facenoise.alignment.journal import Journal
from facenoise.alignment.locator import open_locator

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Python warns of forking with threads.


def run(job, kill_at, counted):
    """Run `job` in a child process, count the lines of writing code that it runs, and die at line `kill_at`."""
    files = ("files.py", "journal.py", "folder.py", "importer.py", "records.py")

    def trace(frame, event, _):
        if "facenoise" not in frame.f_code.co_filename or not frame.f_code.co_filename.endswith(files):
            return None
        counted.value += 1
        if counted.value == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)
    job()


def in_child(job, kill_at=0):
    context = multiprocessing.get_context("fork")
    counted = context.RawValue("q", 0)
    child = context.Process(target=run, args=(job, kill_at, counted))
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return counted.value


@pytest.mark.parametrize("command", ["align", "import_vggface2", "import_msceleb"])
def test_killed_anywhere(no_weights, faces, tmp_path, monkeypatch, command):
    monkeypatch.setattr(aligner, "CHUNK", 3)
    monkeypatch.setattr(importer, "_SECONDS_BETWEEN_COMMITS", 0)
    monkeypatch.setattr(folder, "_SECONDS_BETWEEN_COMMITS", 0)
    files = {f"in/{path.parent.name}/{path.name}": path.read_bytes() for path in sorted(faces.glob("*/0[01].jpg"))}
    files |= {"in/person_0001/00.png": files["in/person_0000/00.jpg"], "in/person_0002/junk.jpg": b"junk"}
    for name, data in files.items():
        write(tmp_path / name, data)
    lines = [f"{name[3:14]}\t1\tu\tp\tf\tb\t{base64.b64encode(data).decode()}\n" for name, data in files.items()]
    source = write(tmp_path / "in.tsv", "".join(lines)) if command == "import_msceleb" else tmp_path / "in"
    job = partial(getattr(facenoise, command), source)

    total = in_child(partial(job, tmp_path / "unbroken/out"))
    expected = snapshot(tmp_path / "unbroken")
    rng = random.Random(0)
    assert len(expected) > 5
    for trial, kill_at in enumerate([*rng.sample(range(1, total), 8), *range(total - 30, total, 6)]):
        again = partial(job, tmp_path / str(trial) / "out")
        assert in_child(again, kill_at) == kill_at
        in_child(again, rng.randrange(1, total))
        in_child(again)
        assert snapshot(tmp_path / str(trial)) == expected, f"killed at line {kill_at} of {total}"


def test_a_torn_journal_line_and_a_torn_crop_are_done_again(no_weights, faces, tmp_path):
    facenoise.align(faces, tmp_path)
    expected = snapshot(tmp_path)
    write(tmp_path / ".align.jsonl", (tmp_path / ".align.jsonl").read_bytes()[:-40])
    write(tmp_path / "person_0006/09.jpg", b"torn")
    facenoise.align(faces, tmp_path)
    assert snapshot(tmp_path) == expected


@pytest.mark.parametrize("most_synced_singly", [1000, 10])
def test_crops_are_on_the_disk_before_the_journal_records_them(
    no_weights, faces, tmp_path, monkeypatch, most_synced_singly
):
    synced = set()
    recorded = []
    add = Journal.add

    def checked_add(journal, chunks):
        for crop in (tmp_path / entry.crop for entries in chunks for entry in entries):
            assert {crop.stat().st_ino, crop.parent.stat().st_ino} <= synced
            recorded.append(crop)
        add(journal, chunks)

    monkeypatch.setattr("facenoise.files._MOST_SYNCED_SINGLY", most_synced_singly)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "sync", lambda: synced.update(path.stat().st_ino for path in tmp_path.rglob("*")))
    monkeypatch.setattr(Journal, "add", checked_add)
    assert facenoise.align(faces, tmp_path)["aligned"] == len(recorded) == 70


def test_a_power_cut_while_the_journal_grows_loses_only_its_end(no_weights, faces, tmp_path):
    facenoise.align(faces, tmp_path)
    expected = snapshot(tmp_path)
    header, first, second, third = (tmp_path / ".align.jsonl").read_bytes().splitlines(keepends=True)
    write(tmp_path / ".align.jsonl", header + first + bytes(50) + second[50:] + third)
    facenoise.align(faces, tmp_path)
    assert snapshot(tmp_path) == expected


def test_ctrl_c_keeps_the_finished_chunks(no_weights, faces, tmp_path, monkeypatch):
    chunks = aligner.Aligner.chunks

    def interrupted(self, photos):
        yield list(chunks(self, photos))[0]  # noqa: RUF015
        raise KeyboardInterrupt

    monkeypatch.setattr(aligner.Aligner, "chunks", interrupted)
    with pytest.raises(KeyboardInterrupt):
        facenoise.align(faces, tmp_path)
    assert len(list(Journal(tmp_path, open_locator(None, None), ".jpg").entries())) == aligner.CHUNK


def test_work_stored_under_a_former_identity_resumes(no_weights, faces, tmp_path, monkeypatch):
    commands = {"align": facenoise.align, "import_vggface2": facenoise.import_vggface2}
    counts = {name: command(faces, tmp_path / name) for name, command in commands.items()}
    renamed = replace(open_locator(None, None), identity="new", former_identity="retinaface")
    for name, command in commands.items():
        monkeypatch.setattr(f"facenoise.commands.{name}.open_locator", lambda *_: renamed)
        assert command(faces, tmp_path / name) == counts[name]
    header = (tmp_path / "align/.align.jsonl").read_text().splitlines()[0]
    assert json.loads(header)["options"]["faces"] == "new"
