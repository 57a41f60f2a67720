"""Images on disk: class folders, and the folder that a list's paths start from."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset
from facenoise.data.images import CROP, PHOTO_SUFFIXES, SUFFIXES, TEXT, BadImage, FileImages, size_of
from facenoise.errors import UserError, require

PROBED_PATHS = 8  # How many of a list's paths to give `find_root`: several, in case a file is missing.


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def subfolders(folder: Path) -> list[Path]:
    """The folders directly in `folder`, sorted. Hidden ones are left out."""
    return sorted(Path(entry) for entry in os.scandir(folder) if entry.is_dir() and not _is_junk(entry.name))


def walk_files(folder: Path) -> Iterator[str]:
    """Paths relative to `folder`, in an order that is the same on every system. Hidden files are left out."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not _is_junk(name))
        prefix = Path(parent).relative_to(folder)
        yield from ((prefix / name).as_posix() for name in sorted(files) if not _is_junk(name))


def unwrap(root: Path) -> Path:
    """The folder of class folders: `root`, or what an archive has wrapped in it, such as lfw/images."""
    while True:
        folders = subfolders(root)
        is_wrapper = len(folders) == 1 and len(subfolders(folders[0])) > _count_loose(folders[0])
        if not is_wrapper:
            return root
        root = folders[0]


def _count_loose(folder: Path) -> int:
    """The number of images directly in `folder`."""
    names = (entry.name.lower() for entry in os.scandir(folder) if not _is_junk(entry.name))
    return sum(name.endswith(PHOTO_SUFFIXES) for name in names)


def open_class_folders(root: Path, suffixes: tuple[str, ...] = SUFFIXES) -> Dataset:
    """Each folder in `root` is a class, and every image below it belongs to that class.

    Args:
        root: The folder of class folders, or one that wraps it.
        suffixes: Those of the files that count as images.

    Raises:
        UserError: If no folder has an image, or a name is not UTF-8.
    """
    root = unwrap(root)
    classes = []
    paths_by_class = []
    empty_folders = []
    other_files = 0
    for folder in subfolders(root):
        files = list(walk_files(folder))
        paths = [f"{folder.name}/{name}" for name in files if name.lower().endswith(suffixes)]
        other_files += len(files) - len(paths)
        if not paths:
            empty_folders.append(folder.name)
            continue
        try:
            paths_by_class.append(np.array(paths, TEXT))
        except (UnicodeError, TypeError):
            raise UserError(f"A name in {str(folder)!a} is not valid UTF-8. Rename it.") from None
        classes.append(folder.name)
    require(classes, f"{root} holds neither a .rec file nor folders of images. Make one folder for each person.")

    images = FileImages(root, np.concatenate(paths_by_class))
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), [len(part) for part in paths_by_class])
    faults = _left_out(empty_folders, _count_loose(root), other_files)
    return Dataset(images, labels, np.array(classes, TEXT), faults)


def _left_out(empty_folders: list[str], loose_images: int, other_files: int) -> tuple[str, ...]:
    faults = []
    if empty_folders:
        faults.append(f"Folders with no image, left out: {len(empty_folders)}, such as {empty_folders[0]}.")
    if loose_images:
        faults.append(f"Images outside any class folder, left out: {loose_images}.")
    if other_files:
        faults.append(f"Files that are not images, left out: {other_files}.")
    return tuple(faults)


def find_root(base: Path, paths: Sequence[str]) -> Path | None:
    """The folder that `paths` start from: `base`, or else a folder in it. None if no path is found.

    Raises:
        UserError: If several folders hold the paths, unless just one of them has aligned crops.
    """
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
    first = next(root / path for path in paths if (root / path).is_file())
    try:
        return size_of(first.read_bytes()) == (CROP, CROP)
    except BadImage:
        return False
