"""Aligns a folder of photos into a folder of crops with the same layout."""

from collections.abc import Iterator
from pathlib import Path

from facenoise.alignment.aligner import Aligner, Photo
from facenoise.alignment.journal import Entry, Journal
from facenoise.alignment.landmarks import HEADER
from facenoise.alignment.locator import Locator
from facenoise.data.formats.folders import walk_files
from facenoise.data.formats.text import csv_line, printable
from facenoise.errors import require
from facenoise.files import staged
from facenoise.progress import track


def check_folders(source: Path, destination: Path) -> None:
    require(source.is_dir(), f"{source} is not a folder. Give a folder of photos.")
    require(next(walk_files(source), None), f"{source} holds no files. Give a folder of photos.")
    inner, outer = destination.resolve(), source.resolve()
    require(
        not inner.is_relative_to(outer) and not outer.is_relative_to(inner),
        f"Of {source} and {destination}, one is inside the other. Choose a destination beside the photos.",
    )


def align_folder(source: Path, destination: Path, locator: Locator, suffix: str) -> Journal:
    """Does the photos that the destination's journal does not list."""
    journal = Journal(destination, {"faces": locator.name, "suffix": suffix})

    def is_new(name: str) -> bool:
        size = journal.size_when_done(name)
        require(
            size in (None, _size(source / name)),
            f"{destination} already has the crop of another {name}. Choose a new folder for these photos.",
        )
        return size is None

    def photos() -> Iterator[Photo]:
        for name in track(filter(is_new, walk_files(source)), total, "Aligning"):
            crop = journal.name_crop(source, name, suffix)
            yield locator.look_up(Photo(name, source / name, crop), crop.removesuffix(suffix), printable(name))

    total = sum(map(is_new, walk_files(source)))
    for chunk in Aligner(locator.detector, lossless=suffix == ".png").chunks(photos()):
        # Crops first: a chunk that the journal lacks is done again, over any crop that was cut short.
        journal.add([_save(photo, source, destination) for photo in chunk])
    return journal


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _save(photo: Photo, source: Path, destination: Path) -> Entry:
    entry = Entry(photo.name, _size(source / photo.name), photo.target, photo.problem, None, None, None)
    if not (photo.crop and photo.face):
        return entry
    (destination / photo.target).parent.mkdir(parents=True, exist_ok=True)
    (destination / photo.target).write_bytes(photo.crop)
    points, score, others = photo.face
    return entry._replace(landmarks=points.ravel().tolist(), score=round(score, 4), others=others)


def write_lists(journal: Journal, destination: Path) -> dict[str, int]:
    """landmarks.csv and rejects.csv. Returns the number of rows in each."""
    counts = {"aligned": 0, "rejected": 0}
    with (
        staged(destination / "landmarks.csv") as landmarks_path,
        staged(destination / "rejects.csv") as rejects_path,
        landmarks_path.open("w", encoding="utf-8", newline="") as landmarks,
        rejects_path.open("w", encoding="utf-8", newline="") as rejects,
    ):
        landmarks.write(",".join(HEADER) + "\n")
        rejects.write(csv_line(["source", "reason"]))
        for entry in journal.entries():
            if entry.landmarks:
                landmarks.write(csv_line([entry.crop.rpartition(".")[0], *entry.landmarks]))
            else:
                rejects.write(csv_line([entry.source, entry.problem]))
            counts["aligned" if entry.landmarks else "rejected"] += 1
    return counts
