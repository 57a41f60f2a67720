"""Reads class folders, and finds the folder that a list's paths are relative to."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facenoise.caching import LEDGER
from facenoise.data.dataset import NO_LABEL, Dataset
from facenoise.data.images import CROP, PHOTO_SUFFIXES, SUFFIXES, TEXT, FileImages, read_header
from facenoise.errors import UserError, require
from facenoise.files import is_own_json
from facenoise.progress import log

PROBED_PATHS = 8  # The number of a list's paths to pass to `find_root`. Several are needed, in case a file is missing.
PACKED_MARK = ".facenoise.json"  # `pack` puts this file in a set of class folders that it writes inside its source.
# Any of these files shows that facenoise wrote a folder. Runs and records both have a label map.
_OUTPUT_MARKS = {PACKED_MARK, "audit.json", "overlap.json", "compare.json", "import.json", "label_map.json"}
# Systems keep thumbnails, deleted files and snapshots under these names. They are in lower case here.
_SYSTEM_NAMES = {
    *("@eadir", "#recycle", "#snapshot", "@sharebin", "@tmp", "@synoresource"),  # Synology
    *("@recycle", "@recently-snapshot", "@__thumb", "@transcode"),  # QNAP
    *("$recycle.bin", "recycler", "recycled", "system volume information", "thumbs.db", "desktop.ini"),  # Windows
    *("__macosx", "network trash folder", "temporary items", "thevolumesettingsfolder"),  # macOS
    *("lost+found", "~snapshot", "__pycache__"),  # Linux, NetApp and Python
}


class _Listing(NamedTuple):
    """The sorted names in one folder, without hidden items."""

    folders: list[str]
    files: list[str]
    is_output: bool  # Whether facenoise wrote the folder.


def is_hidden(name: str) -> bool:
    """Return whether a file or folder of this name belongs to a system or a program, and not to the user's data."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _list(folder: Path) -> _Listing:
    folders: list[str] = []
    files: list[str] = []
    is_output = False
    try:
        # With "/." appended, this also fails if the folder can be listed but its files cannot be opened.
        for entry in os.scandir(f"{folder}/."):
            if entry.name == LEDGER or (entry.name in _OUTPUT_MARKS and is_own_json(folder / entry.name)):
                is_output = True
            if not (is_hidden(entry.name) or _leads_back(entry, folder)):
                (folders if entry.is_dir() else files).append(entry.name)
    except PermissionError as error:
        raise UserError(
            f"{Path(error.filename)} cannot be read ({error.strerror}), so any images in it would be missed. "
            "Get permission to read it, or move it out of the data."
        ) from None
    return _Listing(sorted(folders), sorted(files), is_output)


def _leads_back(entry: os.DirEntry[str], folder: Path) -> bool:
    """Return whether `entry` links to `folder` or to a parent of it. Following such a link would repeat images."""
    if not (entry.is_symlink() and entry.is_dir()):
        return False
    target = Path(entry).resolve()
    steps = Path(os.path.normpath(folder.absolute() / entry.name)).parents
    return any(step.resolve().is_relative_to(target) for step in steps)


def subfolders(folder: Path) -> list[Path]:
    """Return the sorted folders directly in `folder`, without hidden folders."""
    return [folder / name for name in _list(folder).folders]


def walk_files(folder: Path) -> Iterator[str]:
    """Yield the relative paths of the files below `folder`, in an order that is the same on every system.

    Hidden items are left out, and so are subfolders that facenoise wrote, such as an audit or a packed copy.

    Raises:
        UserError: If a folder cannot be read.
    """
    return _walk(folder, "", [])


def _walk(folder: Path, prefix: str, outputs: list[Path]) -> Iterator[str]:
    """Yield the files below `folder` with `prefix` in front. Append each skipped facenoise output to `outputs`."""
    listing = _list(folder)
    if prefix and listing.is_output:  # The folder that the user gave has no prefix, and is never skipped.
        outputs.append(folder)
        return
    yield from (prefix + name for name in listing.files)
    for name in listing.folders:
        yield from _walk(folder / name, f"{prefix}{name}/", outputs)


def folders_of_images(folder: Path) -> Iterator[str]:
    """Lazily yield the folders at or below `folder` that directly hold images. Each path starts with its name."""
    paths = _walk(folder, f"{folder.name}/", [])
    parents = (path.rpartition("/")[0] for path in paths if path.lower().endswith(PHOTO_SUFFIXES))
    return (parent for parent, _ in groupby(parents))


def unwrap(root: Path) -> Path:
    """Return the folder that holds the class folders. That is `root`, or a folder nested in it, as lfw/images."""
    while True:
        # A folder without images, such as runs/, must not make the wrapper folder beside it look like a person.
        with_images = list(islice((folder for folder in subfolders(root) if any(folders_of_images(folder))), 2))
        if len(with_images) != 1:
            return root
        inner = _list(with_images[0])
        if len(inner.folders) <= _count_images(inner.files):
            return root
        root = with_images[0]


def _count_images(names: list[str]) -> int:
    return sum(name.lower().endswith(PHOTO_SUFFIXES) for name in names)


def open_class_folders(root: Path, suffixes: tuple[str, ...] = SUFFIXES, *, loose: bool = False) -> Dataset:
    """Open a data set in which each folder in `root` is a class, with all the images below that folder.

    Args:
        root: The folder of class folders, or a folder that wraps it.
        suffixes: The suffixes of the files that count as images.
        loose: Whether to include the images that are directly in `root`, in the class `NO_LABEL`.

    Raises:
        UserError: If no folder has an image, a folder cannot be read, or a name is not UTF-8.
    """
    root = unwrap(root)
    classes: list[str] = []
    paths_by_class = []
    empty_folders = []
    other_files = 0
    outputs: list[Path] = []
    listing = _list(root)
    for folder in (root / name for name in listing.folders):
        earlier_outputs = len(outputs)
        files = list(_walk(folder, f"{folder.name}/", outputs))
        paths = [path for path in files if path.lower().endswith(suffixes)]
        other_files += len(files) - len(paths)
        if not paths:
            if len(outputs) == earlier_outputs:
                empty_folders.append(folder.name)
            continue
        paths_by_class.append(_as_text(paths, folder))
        classes.append(folder.name)
    loose_paths = [name for name in listing.files if name.lower().endswith(suffixes) and (root / name).exists()]
    if loose and loose_paths:
        if NO_LABEL not in classes:
            classes.append(NO_LABEL)
            paths_by_class.append(np.empty(0, TEXT))
        label = classes.index(NO_LABEL)
        paths_by_class[label] = np.concatenate([paths_by_class[label], _as_text(loose_paths, root)])
    if not classes:
        cure = f"Give a folder inside it, such as {outputs[0]}." if outputs else "Make one folder for each person."
        if loose_paths:
            cure += (
                " `facenoise audit` sorts loose photos into people, and `facenoise pack --audit` writes the folders."
            )
        raise UserError(f"{root} holds neither a .rec file nor folders of images, and no shards. {cure}")
    if outputs:
        log.info("Folders that facenoise wrote are not part of the data: %s, such as %s.", len(outputs), outputs[0])

    images = FileImages(root, np.concatenate(paths_by_class))
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), [len(part) for part in paths_by_class])
    dead_links = [name for name in listing.files if not (root / name).exists()]
    faults = (
        *_left_out("Links whose target is missing", len(dead_links), dead_links),
        *_left_out("Folders with no image", len(empty_folders), empty_folders),
        *_left_out("Images outside any class folder", 0 if loose else _count_images(listing.files)),
        *_left_out("Files that are not images", other_files),
    )
    return Dataset(images, labels, np.array(classes, TEXT), faults)


def _as_text(paths: list[str], folder: Path) -> np.ndarray:
    try:
        return np.array(paths, TEXT)
    except (UnicodeError, TypeError):
        raise UserError(f"A name in {str(folder)!a} is not valid UTF-8. Rename it.") from None


def _left_out(kind: str, count: int, names: Sequence[str] = ()) -> list[str]:
    """Return the fault that says how many items of this `kind` were left out, or [] if `count` is 0."""
    example = f", such as {names[0]}" if names else ""
    return [f"{kind}, left out: {count}{example}."] if count else []


def find_root(base: Path, paths: Sequence[str]) -> Path | None:
    """Return the folder that `paths` are relative to: `base` or a folder in it. Return None if no path is found.

    Raises:
        UserError: If several folders hold the paths, unless exactly one folder has aligned crops.
    """
    if any((base / path).is_file() for path in paths):
        return base
    roots = [folder for folder in subfolders(base) if any((folder / path).is_file() for path in paths)]
    # A packed copy has the same paths as its source, and the list refers to the source.
    roots = [root for root in roots if not (root / PACKED_MARK).is_file()] or roots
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
    header = read_header(first.read_bytes())
    return header is not None and header.size == (CROP, CROP)
