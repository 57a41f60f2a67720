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
    """Raise `UserError` unless `source` is a folder with files, and neither folder is inside the other."""
    require(source.is_dir(), f"{source} is not a folder. Give a folder of photos.")
    require(next(walk_files(source), None), f"{source} holds no files. Give a folder of photos.")
    photos = source.resolve()
    output = destination.resolve()
    require(
        not output.is_relative_to(photos) and not photos.is_relative_to(output),
        f"Of {source} and {destination}, one is inside the other. Choose a destination beside the photos.",
    )


def align_folder(source: Path, destination: Path, locator: Locator, suffix: str) -> Journal:
    """Align the photos below `source` that an earlier run into `destination` has not done.

    Args:
        source: The folder of photos.
        destination: A new folder, or an earlier output with the same `locator` and `suffix`.
        locator: Where landmarks come from.
        suffix: ".jpg" or ".png", the crops' format.

    Returns:
        The journal of every photo done so far, in this run or before.

    Raises:
        UserError: If `destination` holds anything else.
    """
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
            photo = Photo(name, source / name, target=crop)
            yield locator.look_up(photo, crop.removesuffix(suffix), printable(name))

    total = sum(map(is_new, walk_files(source)))
    aligner = Aligner(locator.detector, lossless=suffix == ".png")
    for chunk in aligner.chunks(photos()):
        # Crops first: a chunk that the journal lacks is done again, over any crop that was cut short.
        journal.add([_save(photo, source, destination) for photo in chunk])
    return journal


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _save(photo: Photo, source: Path, destination: Path) -> Entry:
    """Write the photo's crop, if it has one, and return its entry for the journal."""
    entry = Entry(photo.name, _size(source / photo.name), photo.target, photo.problem)
    if not (photo.crop and photo.face):
        return entry
    path = destination / photo.target
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(photo.crop)
    face = photo.face
    return entry._replace(landmarks=face.landmarks.ravel().tolist(), score=round(face.score, 4), others=face.others)


def write_lists(journal: Journal, destination: Path) -> dict[str, int]:
    """Write landmarks.csv and rejects.csv, and return their numbers of rows as `aligned` and `rejected`."""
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
                without_suffix = entry.crop.rpartition(".")[0]
                landmarks.write(csv_line([without_suffix, *entry.landmarks]))
                counts["aligned"] += 1
            else:
                rejects.write(csv_line([entry.source, entry.problem]))
                counts["rejected"] += 1
    return counts
