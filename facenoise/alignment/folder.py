"""Aligns a folder of photos into a folder of crops with the same layout."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from facenoise.alignment.aligner import Aligner, Photo, committing, is_temporary
from facenoise.alignment.journal import Entry, Journal
from facenoise.alignment.landmarks import HEADER
from facenoise.alignment.locator import Locator
from facenoise.data.formats.folders import walk_files
from facenoise.data.formats.text import csv_line, new_csv, printable
from facenoise.errors import require
from facenoise.files import staged, sync_paths
from facenoise.progress import log, track

# Landmarks within this many pixels are from the same photo. A detector's rounding errors depend on its batch.
_SAME_LANDMARKS = 0.25
# A kill loses at most this much work. Flushing new files is slow, so the interval is longer than the importer's.
_SECONDS_BETWEEN_COMMITS = 30.0


def check_folders(source: Path, destination: Path) -> None:
    """Raise `UserError` unless `source` is a folder with files, and neither folder is inside the other."""
    require(source.is_dir(), f"{source} is not a folder. Give a folder of photos.")
    require(next(walk_files(source), None), f"{source} holds no files. Give a folder of photos.")
    photos = source.resolve()
    output = destination.resolve()
    require(
        not output.is_relative_to(photos) and not photos.is_relative_to(output),
        f"{source} and {destination}: one is inside the other. Choose a destination beside the photos.",
    )


def align_folder(source: Path, destination: Path, locator: Locator, suffix: str) -> Journal:
    """Align the photos below `source` that no earlier run has aligned into `destination`.

    Args:
        source: The folder of photos.
        destination: A new folder, or an earlier output with the same `locator` and `suffix`.
        locator: The source of landmarks.
        suffix: The crops' format, which is ".jpg" or ".png".

    Returns:
        The journal of all photos processed so far, including those of earlier runs.

    Raises:
        UserError: If `destination` holds anything else.
    """
    journal = Journal(destination, locator, suffix)
    if to_retry := {entry.source for entry in journal.entries() if _deserves_retry(entry, source)}:
        journal.forget(to_retry)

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
    _store(aligner.chunks(photos()), source, destination, journal)
    _follow_moves(source, destination, journal)
    unread = [entry for entry in journal.entries() if is_temporary(entry.problem)]
    if unread:
        log.warning(
            "Photos that could not be read: %s. For example, %s %s. The same command tries them again.",
            f"{len(unread):,}",
            printable(unread[0].source),
            unread[0].problem,
        )
    return journal


def _store(chunks: Iterator[list[Photo]], source: Path, destination: Path, journal: Journal) -> None:
    """Write the crops, and record them in the journal only once they are on the disk.

    A later run trusts the journal. It repeats every chunk that the journal lacks, which overwrites any crop that a
    kill or a power cut has damaged.
    """
    uncommitted: list[list[Entry]] = []

    def commit() -> None:
        saved = uncommitted.copy()
        uncommitted.clear()  # If this commit is interrupted, the next commit must not record these chunks again.
        crops = [Path(entry.crop) for entries in saved for entry in entries if entry.landmarks]
        folders = {folder for crop in crops for folder in crop.parents}
        sync_paths(destination / path for path in [*crops, *folders])
        journal.add(saved)

    try:
        for chunk in committing(chunks, commit, _SECONDS_BETWEEN_COMMITS):
            uncommitted.append([_save(photo, source, destination) for photo in chunk])
    except KeyboardInterrupt:
        commit()
        raise


def _deserves_retry(entry: Entry, source: Path) -> bool:
    """Return whether the photo was rejected for a temporary reason, or was rejected and has since been replaced."""
    return is_temporary(entry.problem) or (bool(entry.problem) and _size(source / entry.source) != entry.size)


def _follow_moves(source: Path, destination: Path, journal: Journal) -> None:
    """Remove the old crops of photos that have moved. A deleted photo's crop is kept, as it may be the only copy."""
    gone = defaultdict(list)
    for entry in journal.entries():
        if not (source / entry.source).exists():
            gone[entry.size].append(entry)
    moved = {
        old.source: old
        for entry in (journal.entries() if gone else ())
        if entry.size in gone and (source / entry.source).exists()
        for old in gone[entry.size]
        if _is_same_photo(old, entry)
    }
    for crop in (destination / old.crop for old in moved.values() if old.landmarks):
        crop.unlink(missing_ok=True)
        with suppress(OSError):  # This removes the folder only if it is empty.
            crop.parent.rmdir()
    if moved:
        journal.forget(moved)
        log.info("Photos that have moved, and whose old crops were removed: %s.", f"{len(moved):,}")
    orphans = [
        old.crop for entries in gone.values() for old in entries if old.landmarks and (destination / old.crop).exists()
    ]
    if orphans:
        log.warning(
            "Crops whose photo is not in %s: %s, such as %s. They are kept.", source, f"{len(orphans):,}", orphans[0]
        )


def _is_same_photo(old: Entry, new: Entry) -> bool:
    """Return whether two entries with equal file sizes are the same photo.

    A landmark file does not list a moved photo's new path, so that entry has no landmarks. The file names are then
    compared.
    """
    if old.landmarks and new.landmarks:
        return bool(np.allclose(old.landmarks, new.landmarks, rtol=0, atol=_SAME_LANDMARKS))
    return not new.landmarks and Path(old.source).name == Path(new.source).name


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # The cause is reported when the photo is read.
        return 0


def _save(photo: Photo, source: Path, destination: Path) -> Entry:
    """Write the photo's crop, if it has one, and return its entry for the journal."""
    entry = Entry(photo.name, _size(source / photo.name), photo.target, photo.problem)
    if not photo.crop:
        return entry
    path = destination / photo.target
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(photo.crop)
    face, *others = photo.faces
    score = 1.0 if math.isnan(face.score) else round(face.score, 4)  # JSON cannot hold a landmark file's NaN.
    return entry._replace(landmarks=face.landmarks.ravel().tolist(), score=score, others=len(others))


def write_lists(journal: Journal, destination: Path, *, bom: bool = False) -> dict[str, int]:
    """Write landmarks.csv and rejects.csv, and return their numbers of rows as `aligned` and `rejected`."""
    counts = {"aligned": 0, "rejected": 0}
    with_several_faces = 0
    with (
        staged(destination / "landmarks.csv") as landmarks_path,
        staged(destination / "rejects.csv") as rejects_path,
        new_csv(landmarks_path, bom=bom) as landmarks,
        new_csv(rejects_path, bom=bom) as rejects,
    ):
        landmarks.write(",".join(HEADER) + "\n")
        rejects.write(csv_line(["source", "reason"]))
        for entry in journal.entries():
            if entry.landmarks:
                without_suffix = entry.crop.rpartition(".")[0]
                landmarks.write(csv_line([without_suffix, *entry.landmarks]))
                counts["aligned"] += 1
                with_several_faces += bool(entry.others)
            else:
                rejects.write(csv_line([entry.source, entry.problem]))
                counts["rejected"] += 1
    if with_several_faces:
        log.warning(
            "Photos with several faces: %s of %s. Each gave its largest and most central face, which may be the wrong "
            "person. `facenoise audit` on the photos finds each folder's person, and `pack --audit` writes the crops.",
            f"{with_several_faces:,}",
            f"{counts['aligned']:,}",
        )
    return counts
