"""A process that is killed at any point, and run again, leaves the same files as an unbroken one."""

import base64
import multiprocessing
import os
import random
import signal
import sys
from functools import partial

import pytest
from helpers import snapshot, write

import facenoise
from facenoise.alignment import aligner, importer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Forking a process that has threads.


def run(job, kill_at, counted):
    """In a child: counts the lines that our writing code runs, and dies by SIGKILL at one of them."""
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
