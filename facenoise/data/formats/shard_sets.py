"""Decides which files are shards, which shards form a set, and whether a set has missing shards."""

import re
import tarfile
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from facenoise.data.formats.shard_readers import LABEL_FILES, PARQUET, TARS, has_image_column, reading
from facenoise.data.formats.text import is_image_path
from facenoise.errors import require
from facenoise.progress import log

_OTHER_ARCHIVES = (".zip", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst")
# This many members of a tar file are read to decide whether it is a shard.
_PEEKED_MEMBERS = 1000
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_HUGGING_FACE_SPLIT = re.compile(r"data/(\w+)-\*-of-\d+\.parquet")
# Spark, Hugging Face and pyarrow each put an id in the names of their files.
_FILE_ID = re.compile(r"-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}.*(?=\.)|(?<=\d)-[0-9a-f]{16}(?=\.)|^[0-9a-f]{32}-")
_TOTAL = re.compile(r"[-_]of[-_](\d+)")
# A shard's number is the last number in its name, ignoring a version, as in ms1mv2, and a size, as in 112x112.
_NUMBER = re.compile(r"(?<![\dv])(?<!\dx)\d+(?![\da-z])", re.IGNORECASE)


def find_shards(file: Path) -> list[Path]:
    """Return `[file]` if the file is a shard, and otherwise [].

    Raises:
        UserError: If the file is another kind of archive.
    """
    name = file.name.lower()
    if name.endswith(PARQUET) or (name.endswith(TARS) and _is_shard(file)):
        return [file]
    advice = " If it is a WebDataset shard, pack it again with `tar --sort=name`." if name.endswith(TARS) else ""
    require(not name.endswith(TARS + _OTHER_ARCHIVES), f"{file} is an archive. Unpack it, and give the folder.{advice}")
    return []


def shard_sets(folder: Path) -> dict[str, list[Path]]:
    """Return the sets of shards in `folder` and in its data/ subfolder, each under a name such as faces-*.tar."""
    sets: dict[str, list[Path]] = {}
    for file in sorted([*folder.glob("[!.]*"), *folder.glob("data/[!.]*")]):
        if file.name.lower().endswith((*TARS, PARQUET)) and file.is_file():
            pattern, _, _ = _parse_name(file)
            sets.setdefault((file.parent / pattern).relative_to(folder).as_posix(), []).append(file)
    return {name: files for name, files in sets.items() if _is_shard(files[0])}


def training_set(folder: Path, sets: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """Return only the training split if `sets` are the splits of one data set. Otherwise return all of `sets`."""
    training = [name for name in sets if _TRAINING.search(name) and not _HELD_OUT.search(name)]
    others = [name for name in sets if name not in training]
    if len(training) != 1 or not others:
        return sets
    are_splits_on_the_hub = all(map(_HUGGING_FACE_SPLIT.fullmatch, sets)) and training[0].startswith("data/train-")
    if not (are_splits_on_the_hub or all(map(_HELD_OUT.search, others))):
        return sets
    log.info("%s holds several splits. %s is used, and not %s.", folder, training[0], " or ".join(others))
    return {training[0]: sets[training[0]]}


def missing_shards(shards: list[Path]) -> tuple[str, ...]:
    """Return a fault if the names of a set's `shards` show that some shards are missing.

    Raises:
        UserError: If two shards have the same number.
    """
    pattern, digits, total = _parse_name(shards[0])
    if not digits:
        return ()
    present: dict[int, Path] = {}
    for shard in shards:
        twin = present.setdefault(int(_parse_name(shard)[1]), shard)
        require(not total or twin == shard, f"{twin} and {shard.name} are two versions of one shard. Remove one.")
    if total:
        first = 1 if total in present and 0 not in present else 0
        expected = range(first, first + total)
    else:
        expected = range(min(present), max(present) + 1)
        if len(expected) > 2 * len(present):  # Numbers this sparse are ids or offsets, and not a running count.
            return ()
    missing = len(expected) - sum(number in expected for number in present)
    if not missing:
        return ()
    numbers = islice((number for number in expected if number not in present), 3)
    names = ", ".join(pattern.replace("*", str(number).zfill(len(digits))) for number in numbers)
    return (f"Shards that are missing: {missing:,} of {len(expected):,}, such as {names}. Their images are left out.",)


def _parse_name(file: Path) -> tuple[str, str, int]:
    """Return the name with * for the shard's number, the number's digits or "", and the stated total or 0."""
    name = _FILE_ID.sub("", file.name)
    total = _TOTAL.search(name)
    numbers = list(_NUMBER.finditer(name, 0, total.start() if total else len(name)))
    if not numbers:
        return name, "", 0
    number = numbers[-1]
    return f"{name[: number.start()]}*{name[number.end() :]}", number[0], int(total[1]) if total else 0


def _is_shard(file: Path) -> bool:
    """Return whether `file` is a Parquet file with a column of images, or a tar file of images with labels."""
    if file.name.lower().endswith(PARQUET):
        return not find_spec("pyarrow") or has_image_column(file)
    images = set()
    labelled = set()
    with reading(file), tarfile.open(file) as archive:
        for member in islice(archive, _PEEKED_MEMBERS):
            key, _, suffix = member.name.rpartition(".")
            if is_image_path(member.name):
                images.add(key)
            elif suffix.lower() in LABEL_FILES:
                labelled.add(key)
            # In a large unsorted shard an image and its label may be far apart, but only shards have .cls files.
            if suffix == "cls" or (key in images and key in labelled):
                return True
    return False
