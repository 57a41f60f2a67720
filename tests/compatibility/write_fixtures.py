"""Writes format-1/ with the code of release 0.1.0, whose private modules it uses to draw faces and to stop midway.

From the repository's root:

    git worktree add ../release 25d2f75
    OMP_NUM_THREADS=1 PYTHONPATH=../release:tests python tests/compatibility/write_fixtures.py

The stored files stand for those on users' disks, so never write them again to make a test pass. A new format gets
a folder of its own.

    files.tar.xz     Synthetic faces, and the runs, audit, records, comparison and crops that the release made of them.
    results.json     What the release gives when it carries on from those files.
    recipes/         The two examples in the release's docs, verbatim, and a method with state. They are sources.
"""

import csv
import math
import os
import shutil
import tarfile
import tempfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import torch
from compatibility import scenarios

import facenoise
from facenoise.alignment.aligner import Aligner
from facenoise.alignment.landmarks import HEADER
from facenoise.data.synthetic import synthetic_faces
from facenoise.engine.loop import Trainer

PEOPLE = 12
PICTURES_EACH = 14
JPEG_QUALITY = 40
# How many of float32's 23 mantissa bits are kept. Full weights would make the archive four times as large.
KEPT_BITS = 3
# (round, step), from 0. The shipped methods stop after their last scheduled estimate of the noise, so that the result
# rests on the stored estimate.
STOPS = {
    "arcface": (10, 2),
    "extended_t3": (11, 2),
    "triage": (10, 2),
    "evidentialmix": (22, 2),
    "stateful": (11, 2),
}
# These files are large, and no later command reads them.
LEFT_OUT = ("tensorboard", "*.html", "*.onnx", "faces", ".lock")


class Interrupt(BaseException):
    """Ends a command midway, as a kill would."""


def draw(people, each, group):
    """Return a list of JPEGs for each person."""
    drawn = synthetic_faces(people, each, seed=0, group=group).images.read(np.arange(people * each))
    small = []
    for encoded in drawn:
        pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)
        _, jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
        small.append(jpeg.tobytes())
    return [small[start : start + each] for start in range(0, len(small), each)]


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_faces():
    """Each folder holds two pictures of other listed people and one of a stranger. The first also holds a copy."""
    people = draw(PEOPLE, PICTURES_EACH, "person")
    strangers = draw(PEOPLE, 1, "stranger")
    for person, pictures in enumerate(people):
        next_person = people[(person + 1) % PEOPLE]
        far_person = people[(person + 5) % PEOPLE]
        folder = [*pictures[:-2], next_person[-2], far_person[-1], *strangers[person]]
        if person == 0:
            folder.append(pictures[0])
        for number, picture in enumerate(folder):
            write(f"faces/person_{person:02d}/{number:02d}.jpg", picture)


def write_pairs():
    people = draw(20, 2, "unseen")
    lines = []
    for person, (first, second) in enumerate(people):
        write(f"pairs/{person}/a.jpg", first)
        write(f"pairs/{person}/b.jpg", second)
        lines.append(f"1 {person}/a.jpg {person}/b.jpg\n")
        lines.append(f"0 {person}/a.jpg {(person + 1) % len(people)}/b.jpg\n")
    Path("pairs/pairs_ann.txt").write_text("".join(lines))
    facenoise.pack("pairs/pairs_ann.txt", "pairs.bin")
    shutil.rmtree("pairs")


def write_photos():
    """46 photos, which is a chunk and a half. The first and the last have no landmarks, and are rejected."""
    for person in ("person_00", "person_01", "person_02"):
        shutil.copytree(f"faces/{person}", f"photos/{person}")
    names = [photo.relative_to("photos").with_suffix("").as_posix() for photo in sorted(Path("photos").glob("*/*"))]
    rows = [f"{name},39,52,73,52,56,71,43,90,69,90" for name in names[1:-1]]
    Path("landmarks.csv").write_text("\n".join([",".join(HEADER), *rows, ""]))


def coarsen(tensor):
    dropped = 23 - KEPT_BITS
    bits = tensor.detach().view(torch.int32)
    bits.add_(1 << (dropped - 1)).bitwise_and_(-1 << dropped)


@contextmanager
def coarse_checkpoints(stop=None, method=None):
    """Rounds the live weights and momenta before each save. Ends the first run of `method`, or of any, at `stop`."""
    save = Trainer.save
    run = Trainer.run

    def coarse_save(trainer):
        state = trainer.state
        chosen = method in (None, type(trainer.recipe.method).__name__)
        stopping = chosen and (state.round, state.step) == stop
        steps = trainer.train.steps(trainer.rounds[state.round].streams()) if state.step else 0
        if stopping or state.step == steps:
            for parameter in trainer.method.parameters():
                if parameter.dim() > 1:
                    coarsen(parameter)
            for optimiser in trainer.stepper._optimisers.values():
                for moments in optimiser.state.values():
                    if "momentum_buffer" in moments:
                        coarsen(moments["momentum_buffer"])
            save(trainer)
        if stopping:
            assert state.step < steps
            raise Interrupt
        trainer._saved_at = -math.inf

    def start_overdue(trainer):
        trainer._saved_at = -math.inf  # So that the loop asks to save after every step.
        return run(trainer)

    with patch.object(Trainer, "save", coarse_save), patch.object(Trainer, "run", start_overdue):
        if stop is None:
            yield
        else:
            with interrupted():
                yield


@contextmanager
def interrupted():
    with suppress(Interrupt):
        yield
        raise AssertionError("The command ended before it could be interrupted.")


def write_runs():
    for name, stop in STOPS.items():
        with coarse_checkpoints(stop):
            scenarios.train(name, f"half-done/{name}")
        with coarse_checkpoints():
            scenarios.train(name, f"finished/{name}")


def edit_table(path, key, edits, new_rows=()):
    """`edits` has the new cells of some rows, by their value in the column `key`. Saves as a spreadsheet does."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        rows = [row | edits.get(row[key], {}) for row in csv.DictReader(file)]
    with Path(path).open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows([*rows, *new_rows])


def write_edited_audit():
    """With one of each edit that the docs describe."""
    facenoise.audit("faces", model="finished/triage", out="audit")
    samples = {
        "person_00/00.jpg": {"verdict": "clean"},
        "person_00/15.jpg": {"verdict": "clean"},
        "person_01/00.jpg": {"verdict": "drop"},
        "person_01/12.jpg": {"verdict": "closed", "suggested_label": "person_02"},
        "person_02/12.jpg": {"verdict": "clean", "label": "person_03"},
        "person_03/14.jpg": {"verdict": "closed", "suggested_label": "newcomer"},
        "person_04/14.jpg": {"verdict": "clean"},
    }
    edit_table("audit/samples.csv", "path", samples)
    identities = {"person_10": {"same_as": "person_09"}, "person_11": {"drop": "yes"}}
    edit_table("audit/identities.csv", "label", identities, [{"label": "newcomer"}])


def write_half_aligned():
    chunks = Aligner.chunks

    def first_chunk_only(aligner, photos):
        yield next(chunks(aligner, photos))
        raise Interrupt

    with patch.object(Aligner, "chunks", first_chunk_only):
        with interrupted():
            scenarios.align()
        with interrupted(), patch("facenoise.alignment.importer._SECONDS_BETWEEN_COMMITS", 0):
            scenarios.import_photos()


def prune():
    for checkpoints in list(Path().rglob("checkpoints")):
        for older in sorted(checkpoints.iterdir())[:-1]:
            shutil.rmtree(older)
    for path in [path for pattern in LEFT_OUT for path in Path().glob(f"*/**/{pattern}")]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def write_archive():
    local_paths = [os.fsencode(path) for path in (Path.cwd(), scenarios.STORE, Path(facenoise.__file__).parent)]
    with tarfile.open(scenarios.ARCHIVE, "w:xz", preset=9) as archive:
        for name, content in scenarios.read_files(".").items():
            assert not any(path in content for path in local_paths), f"{name} holds a local path"
            entry = tarfile.TarInfo(name)  # With no owner and no time.
            entry.size = len(content)
            with Path(name).open("rb") as file:
                archive.addfile(entry, file)


def write_files():
    write_faces()
    write_pairs()
    write_photos()
    write_runs()
    write_edited_audit()
    scenarios.clean("cleaned")
    with coarse_checkpoints(stop=(1, 1), method="GCE"):
        scenarios.compare()
    write_half_aligned()
    prune()
    write_archive()


def resumed_results(name, folder="half-done"):
    run = f"{folder}/{name}"
    metrics = scenarios.carry_on(name, run)
    return {
        "rounds": scenarios.rounds_of(metrics),
        "estimated_noise": metrics["estimated_noise"],
        "auc": metrics["verification"][0]["auc"],
        "tensors": {key: tensor.flatten().tolist() for key, tensor in scenarios.method_tensors(run).items()},
    }


def results():
    """Call it in a fresh copy of the archive."""
    stored_runs = [f"{state}/{name}" for state in ("half-done", "finished") for name in STOPS]
    return {
        "verified": {run: scenarios.verify(run) for run in stored_runs},
        "exported": {name: scenarios.exported_embeddings(f"finished/{name}") for name in STOPS},
        "resumed": {name: resumed_results(name) for name in STOPS},
        "examples": {name: scenarios.rounds_of(scenarios.train_example(name)) for name in scenarios.EXAMPLES},
        "cleaned": scenarios.clean("cleaned-again"),
        "cleaned_by_run": facenoise.pack("faces", "cleaned-by-run", audit="finished/triage/audit"),
        "inspected": facenoise.inspect("cleaned", every_image=True),
        "compared": scenarios.compare(),
        "compared_rounds": scenarios.rounds_of(
            scenarios.read_json(scenarios.comparison_run("ms1mv0_gce") / "metrics.json")
        ),
        "aligned": scenarios.align(),
        "imported": scenarios.import_photos(),
    }


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_files()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        scenarios.unpack(".")
        scenarios.write_json(scenarios.RESULTS, results())


if __name__ == "__main__":
    main()
