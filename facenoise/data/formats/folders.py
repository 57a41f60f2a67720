"""Images on disk: class folders, and the folder that a list's paths start from."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.data.formats.text import is_image_path
from facenoise.data.images import CROP, TEXT, BadImage, FileImages, size_of
from facenoise.errors import UserError, require


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if entry.is_dir() and not _is_junk(entry.name))


def walk_files(folder: Path) -> Iterator[str]:
    """Paths relative to `folder`, in an order that is the same on every system. Hidden files are left out."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not _is_junk(name))
        prefix = Path(parent).relative_to(folder)
        yield from ((prefix / name).as_posix() for name in sorted(files) if not _is_junk(name))


def unwrap(root: Path) -> Path:
    """Steps into an archive's wrapping folder, such as lfw/images."""
    while len(folders := subfolders(root)) == 1 and len(subfolders(folders[0])) > _count_loose(folders[0]):
        root = folders[0]
    return root


def _count_loose(folder: Path) -> int:
    return sum(is_image_path(entry.name) and not _is_junk(entry.name) for entry in os.scandir(folder))


def open_class_folders(root: Path) -> Dataset:
    """Each folder in `root` is a class, and every image below it belongs to that class."""
    root = unwrap(root)
    paths, classes, empty, other = [], [], [], 0
    for folder in subfolders(root):
        files = list(walk_files(folder))
        images = [f"{folder.name}/{name}" for name in files if is_image_path(name)]
        other += len(files) - len(images)
        if not images:
            empty.append(folder.name)
            continue
        try:
            paths.append(np.array(images, TEXT))
        except (UnicodeError, TypeError):
            raise UserError(f"A name in {str(folder)!a} is not valid UTF-8. Rename it.") from None
        classes.append(folder.name)
    require(paths, f"{root} holds neither a .rec file nor folders of images. Make one folder for each person.")
    loose = _count_loose(root)
    faults = [
        f"Folders with no image, left out: {len(empty)}, such as {empty[0]}." if empty else "",
        f"Images outside any class folder, left out: {loose}." if loose else "",
        f"Files that are not images, left out: {other}." if other else "",
    ]
    labels = np.repeat(np.arange(len(paths), dtype=np.int32), [len(part) for part in paths])
    images_on_disk = FileImages(root, np.concatenate(paths))
    return Dataset(images_on_disk, labels, np.array(classes, TEXT), tuple(filter(None, faults)))


def find_root(base: Path, paths: Sequence[str]) -> Path | None:
    """The folder that `paths` start from: `base`, or else a folder in it. None if no path is found."""
    if any((base / path).is_file() for path in paths):
        return base
    roots = [folder for folder in subfolders(base) if any((folder / path).is_file() for path in paths)]
    if len(roots) > 1:
        # Benchmarks often come with both raw and aligned copies.
        aligned = [root for root in roots if _holds_crops(root, paths)]
        require(
            len(aligned) == 1,
            f"Both {roots[0]} and {roots[1]} hold the listed images. Move the list into the right one.",
        )
        return aligned[0]
    return roots[0] if roots else None


def _holds_crops(root: Path, paths: Sequence[str]) -> bool:
    try:
        return size_of(next(root / p for p in paths if (root / p).is_file()).read_bytes()) == (CROP, CROP)
    except BadImage:
        return False
