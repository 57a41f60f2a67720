"""Detects a data set that opens without error, but whose classes are probably not people."""

from collections import defaultdict

import numpy as np

from facenoise.data.dataset import Dataset, distinct, positions_in
from facenoise.data.formats.text import folded
from facenoise.data.images import FileImages

_SPLITS = ("train", "training", "val", "valid", "validation", "dev", "test", "testing", "gallery", "probe", "query")
# Data sets are often divided into folders with these names. A single such name may be a person's, so all must match.
_GROUPS = {
    *("male", "female", "males", "females", "man", "woman", "men", "women", "real", "fake", "live", "spoof"),
    *("african", "asian", "caucasian", "indian", "black", "white", "masked", "unmasked", "frontal", "profile"),
    *("raw", "original", "images", "photos", "aligned", "crops", "cropped", "clean", "cleaned", "backup"),
}
# The checks for groups and splits apply only to sets with at most this many classes.
_FEW_CLASSES = 10
# These limits are numbers of folders per class. A person may have several, for videos or events, but hardly a hundred.
_ODD_FOLDERS = 5
_IMPOSSIBLE_FOLDERS = 100
_ODD_IMAGES = 5000  # A set with few classes is suspicious if it has this many images per class.
# With at least this many images, a different label for every image cannot be an accident.
_MANY_IMAGES = 100


def misreading(data: Dataset) -> str | None:
    """Return a message that says what to give instead, if some class folders are certainly not people."""
    if not isinstance(data.images, FileImages):
        return None
    root = data.images.root
    if copy := _class_that_holds_the_others(data.images.paths, data.classes):
        return (
            f"{root / copy} could be one person, or another copy of the set: its folders are named like the other "
            f"people. Give {root / copy}, or move it out of {root}."
        )
    data = data.labelled_part()
    if not 0 < len(data.classes) <= _FEW_CLASSES or not all((root / name).is_dir() for name in data.classes):
        return None
    folders = _folders_per_class(data)
    is_split = [name.lower() in _SPLITS for name in data.classes]
    if all(is_split) and folders <= 1:
        return (
            f"The folders in {root} are splits ({', '.join(data.classes)}), not people. Make one folder for each "
            "person, or give a list of paths and labels."
        )
    are_groups = any(is_split) or all(name.lower() in _GROUPS for name in data.classes)
    if not ((are_groups and folders > 1) or folders >= _IMPOSSIBLE_FOLDERS):
        return None
    choices = " or ".join(str(root / name) for name in data.classes)
    return (
        f"The folders in {root} hold many folders each, so they are groups of people, not {len(data.classes)} people. "
        f"Give {choices}. To use them together, or as they are, give a list of paths and labels."
    )


def _class_that_holds_the_others(paths: np.ndarray, classes: np.ndarray) -> str | None:
    """Return a class folder whose subfolders are mostly named like other classes, as in a backup, or None."""
    slash = np.array("/", paths.dtype)
    nested_paths = paths[np.strings.count(paths, slash) > 1]
    nested_folders, _ = distinct(np.strings.rpartition(nested_paths, slash)[0])
    owners, _, below = np.strings.partition(nested_folders, slash)
    names, owner_of_folder = distinct(owners)
    if not len(names) or 2 * len(names) > len(classes):  # If most people have folders, those are videos or events.
        return None
    is_class = positions_in(classes, np.strings.rpartition(below, slash)[2]) >= 0
    matches = np.bincount(owner_of_folder, is_class)
    is_copy = (matches >= 2) & (2 * matches > np.bincount(owner_of_folder))
    return str(names[is_copy][0]) if is_copy.any() else None


def oddities(data: Dataset) -> tuple[str, ...]:
    """Return a sentence for each sign that the labels do not identify people."""
    data = data.labelled_part()
    images = len(data)
    classes = len(data.classes)
    advice = "If those are not people, give the folder that has the people's folders, or a column as DATA::COLUMN."
    found = []
    if 0 < classes <= _FEW_CLASSES:
        names = ", ".join(data.classes)
        folders = _folders_per_class(data)
        if folders >= _ODD_FOLDERS:
            found.append(
                f"The images lie in {folders * classes:,.0f} folders, but the only classes are {names}. {advice}"
            )
        elif images >= _ODD_IMAGES * classes:
            found.append(f"There are {images:,} images, but the only classes are {names}. {advice}")
    if classes == images >= _MANY_IMAGES:
        found.append("Every image has a label of its own. If that is its number, name the right column: DATA::COLUMN.")
    if alike := _names_spelt_twice(data.classes):
        examples = " and ".join(map(ascii, alike[0][:2]))
        found.append(
            f"Names that differ only in letter case, spaces or how an accent is encoded: {len(alike):,}, such as "
            f"{examples}. They are kept as different classes. If they are one person, spell them alike."
        )
    return tuple(found)


def _folders_per_class(data: Dataset) -> float:
    """Return the mean number of image folders per class.

    The result is 0 if the images are not files, or if a folder holds several classes. The folders then say nothing
    about people.
    """
    if not isinstance(data.images, FileImages):
        return 0
    paths = data.images.paths
    _, folder_of_image = distinct(np.strings.rpartition(paths, np.array("/", paths.dtype))[0])
    folders = folder_of_image.max() + 1
    is_one_class_each = len(np.unique(folder_of_image * len(data.classes) + data.labels)) == folders
    return float(folders / len(data.classes)) if is_one_class_each else 0


def _names_spelt_twice(classes: np.ndarray) -> list[list[str]]:
    spellings = defaultdict(list)
    for name in classes.tolist():
        spellings[" ".join(folded(name).split())].append(name)
    return [names for names in spellings.values() if len(names) > 1]
