"""Writes format-2/ with the code of commit 8bcbfa5, whose checkpoints have format 2. Its other files have format 1.

From the repository's root:

    git worktree add ../release 8bcbfa5
    OMP_NUM_THREADS=1 PYTHONPATH=$PWD/../release:$PWD/tests python tests/compatibility/write_format_2.py

The stored files stand for those on users' disks, so never write them again to make a test pass. They are unpacked on
top of format-1/, whose drawn faces they use.

    files.tar.xz     Runs, an audit with edits and decisions, an overlap, and a file of embeddings.
    results.json     What the release gives when it carries on from those files.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
from compatibility import scenarios, write_fixtures
from compatibility.write_fixtures import PEOPLE, coarse_checkpoints, edit_table
from facenoise.auditing.decisions import Decision
from facenoise.auditing.reviewing import Review

import facenoise
from facenoise.engine.pacing import SaveTimer

# An audit records where its data was, so the files are written in a folder with a neutral name.
WORK = Path(tempfile.gettempdir(), "facenoise-fixtures")
WIDTH = 256


@contextmanager
def fresh_folder(*archives):
    WORK.mkdir()
    try:
        with chdir(WORK):
            for archive in archives:
                scenarios.unpack(".", archive)
            yield
    finally:
        shutil.rmtree(WORK)


def write_runs():
    """Each half-done run stops in its last epoch, so that its result rests on what it stored."""
    for name in scenarios.FORMAT_2_RUNS:
        with coarse_checkpoints():
            history = scenarios.train(name, f"second/finished/{name}")["history"]
        last_epoch = max(number for number, record in enumerate(history) if record["steps"])
        if name == "triage":
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
            subprocess.run([*torchrun, __file__, name, str(last_epoch)], check=True)
        else:
            write_half_done_run(name, last_epoch)
            shutil.rmtree(f"second/finished/{name}")


def write_half_done_run(name, last_epoch):
    saves_every_step = patch("facenoise.engine.loop.SaveTimer", lambda _: SaveTimer(minutes=0))
    with saves_every_step, coarse_checkpoints(stop=(int(last_epoch), 2)):
        scenarios.train(name, f"second/half-done/{name}")


def write_simulated_embeddings():
    """Writes a second set, and simulated embeddings of both. It shares two people, and has a look-alike of a third."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(2 * PEOPLE, WIDTH))
    shown = {}
    for path in sorted(Path("faces").glob("*/*.jpg")):
        person = int(path.parent.name[-2:])
        planted = {"12": centres[(person + 1) % PEOPLE], "13": centres[(person + 5) % PEOPLE]}
        shown[path] = rng.normal(size=WIDTH) if path.stem == "14" else planted.get(path.stem, centres[person])
    others = [*centres[:2], 0.52 * centres[2] + 0.85 * centres[-1], *centres[PEOPLE:-3]]
    for person, pictures in enumerate(write_fixtures.draw(len(others), 6, "other")):
        for number, picture in enumerate(pictures):
            path = Path(f"second/others/other_{person:02d}/{number}.jpg")
            write_fixtures.write(path, picture)
            shown[path] = others[person]
    rows = np.array([centre + 0.7 * rng.normal(size=WIDTH) for centre in shown.values()], np.float16)
    np.savez("simulated.npz", paths=[str(path) for path in shown], embeddings=rows)


def write_reviewed_audit():
    """Writes an audit with each kind of table edit and each kind of decision."""
    facenoise.audit("faces", model="simulated.npz", out="second/audit")
    samples = {
        "person_01/00.jpg": {"verdict": "drop"},
        "person_02/03.jpg": {"label": "person_03"},
        "person_03/14.jpg": {"verdict": "closed", "suggested_label": "newcomer"},
        "person_04/14.jpg": {"verdict": "clean"},
    }
    edit_table("second/audit/samples.csv", "path", samples)
    identities = {"person_10": {"same_as": "person_09"}, "person_11": {"drop": "yes"}}
    edit_table("second/audit/identities.csv", "label", identities, [{"label": "newcomer"}])
    review = Review(Path("second/audit"))
    image = review.data.images.paths.tolist().index
    review.decide([Decision("image", image("person_00/14.jpg"), "keep")])
    review.decide([Decision("image", image(f"person_05/0{number}.jpg"), "drop") for number in (1, 2)])
    review.decide([Decision("image", image("person_06/01.jpg"), "move", 0)])
    review.decide([Decision("identity", 7, "merge", 6), Decision("identity", 10, "separate", 9)])
    review.decide([Decision("identity", 8, "drop"), Decision("identity", 11, "keep")])


def write_edited_overlap():
    """The user has ruled out one of the two shared people, and has left the near miss as it was."""
    found = facenoise.overlap("faces", "second/others", model="simulated.npz", out="second/overlap")
    assert [row["a"] for row in found["near_misses"]] == ["person_02"]
    edit_table("second/overlap/people.csv", "a", {"person_01": {"same": "no"}})


def write_archive():
    with tarfile.open(scenarios.FORMAT_2_ARCHIVE, "w:xz", preset=9) as archive:
        for name in scenarios.read_files("second"):
            entry = tarfile.TarInfo(f"second/{name}")  # With no owner and no time.
            entry.size = Path(entry.name).stat().st_size
            with Path(entry.name).open("rb") as file:
                archive.addfile(entry, file)


def results():
    return {
        "verified": scenarios.verify("second/finished/triage"),
        "exported": scenarios.exported_embeddings("second/finished/triage"),
        "resumed": {name: write_fixtures.resumed_results(name, "second/half-done") for name in scenarios.FORMAT_2_RUNS},
        "cleaned": scenarios.changes_of("cleaned-2", audit="second/audit"),
        "cleaned_by_run": scenarios.changes_of("cleaned-by-run", audit="second/finished/triage/audit", force=True),
        "left_out": scenarios.changes_of("left-out", overlap="second/overlap"),
        "merged": facenoise.pack("faces", "merged", overlap="second/overlap", merge="second/others"),
    }


def main():
    scenarios.FORMAT_2_ARCHIVE.parent.mkdir()
    with fresh_folder(scenarios.ARCHIVE):
        write_simulated_embeddings()
        write_reviewed_audit()
        write_edited_overlap()
        write_runs()
        facenoise.embed("faces", "second/embeddings.npz", model="second/finished/triage")
        write_fixtures.prune()
        write_archive()
    with fresh_folder(scenarios.ARCHIVE, scenarios.FORMAT_2_ARCHIVE):
        scenarios.write_json(scenarios.FORMAT_2_RESULTS, results())


if __name__ == "__main__":
    if sys.argv[1:]:
        write_half_done_run(*sys.argv[1:])
    else:
        main()
