"""WebDataset's tar shards, and Parquet files of images and labels.

Both are made to be read from start to end, so they are copied once into records in the cache.
"""

import hashlib
import json
import re
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from facenoise.data.dataset import Dataset
from facenoise.data.formats.labels import label_column, number_labels, parse_label
from facenoise.data.formats.records import open_records, write_flat_records
from facenoise.data.formats.text import is_image_path
from facenoise.data.images import TEXT
from facenoise.errors import UserError, first_line, require
from facenoise.files import cache_subfolder, staged
from facenoise.progress import log, track

_TARS = (".tar", ".tar.gz", ".tgz")
_PARQUET = ".parquet"
_OTHER_ARCHIVES = (".zip", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst")
_LABEL_FILES = ("cls", "class", "label", "id", "identity", "json", "txt")  # Suffixes of a sample's file of its label.
_PEEKED = 20  # Members of a tar file.
_ROWS_AT_ONCE = 256
_FILE_NAMES = ("path", "file", "file_name", "filename", "image_path")

_Sample = tuple[bytes, object, str]  # The encoded image, its label as stored, and its name.


def find_shards(path: Path) -> list[Path]:
    """The shards that `path` is or holds. Of several sets, as Hugging Face's train and test, the one to train on.

    Raises:
        UserError: If `path` is some other archive, or holds several sets and none is for training.
    """
    if path.is_file():
        is_shard = _is_shard(path)
        is_archive = path.name.lower().endswith(_TARS + _OTHER_ARCHIVES)
        require(is_shard or not is_archive, f"{path} is an archive. Unpack it, and give the folder.")
        return [path] if is_shard else []
    families: dict[str, list[Path]] = {}
    for file in sorted([*path.glob("[!.]*"), *path.glob("data/[!.]*")]):
        if file.name.lower().endswith((*_TARS, _PARQUET)) and file.is_file():
            families.setdefault(re.sub(r"-[0-9a-f]{16}|\d+", "*", file.name), []).append(file)
    families = {pattern: files for pattern, files in families.items() if _is_shard(files[0])}
    chosen = list(families) if len(families) <= 1 else [pattern for pattern in families if "train" in pattern.lower()]
    if len(families) > 1:
        require(
            len(chosen) == 1, f"{path} holds several sets: {', '.join(families)}. Put the one you mean in a folder."
        )
        log.info("%s holds several sets of shards, of which %s is used.", path, chosen[0])
    return families[chosen[0]] if chosen else []


def _is_shard(file: Path) -> bool:
    """A tar file is one if it has an image beside a file of the same name with its label."""
    if not file.name.lower().endswith(_TARS):
        return file.suffix.lower() == _PARQUET
    try:
        with tarfile.open(file) as archive:
            names = [member.name for member in islice(archive, _PEEKED) if member.isfile()]
    except (tarfile.TarError, EOFError) as error:
        raise UserError(f"{file} is cut or damaged ({first_line(error)}). Get another copy.") from None
    images = {name.rpartition(".")[0] for name in names if is_image_path(name)}
    return any(key in images and suffix in _LABEL_FILES for key, _, suffix in (name.rpartition(".") for name in names))


def open_shards(source: Path, shards: list[Path]) -> Dataset:
    """The data set in the `shards` that were found at `source`.

    Raises:
        UserError: If their library is not installed, one is damaged, or a sample lacks its image or its label.
    """
    stamps = [(str(shard.resolve()), shard.stat().st_size, shard.stat().st_mtime_ns) for shard in shards]
    folder = cache_subfolder("shards") / hashlib.sha256(repr(stamps).encode()).hexdigest()[:24]
    with FileLock(folder.with_suffix(".lock")):  # The other processes of a job wait for the first one's copy.
        if not folder.exists():
            log.info("Copying %s into records in %s. That can be deleted afterwards.", source, folder)
            with staged(folder) as scratch:
                write_flat_records(scratch, _checked_samples(shards))
    data = open_records(folder / "train.rec")
    examples = np.array(data.images.source_names(np.unique(data.labels, return_index=True)[1]), TEXT)
    label_of_class, classes = number_labels(source, data.classes, examples)
    return replace(data, labels=label_of_class[data.labels], classes=classes)


def _checked_samples(shards: list[Path]) -> Iterator[tuple[bytes, str, str]]:
    is_parquet = shards[0].suffix.lower() == _PARQUET
    library, read = ("pyarrow", _read_parquet) if is_parquet else ("webdataset", _read_tar)
    require(find_spec(library), f"Reading {shards[0]} needs {library}: pip install {library}")
    columns: dict[tuple[str, ...], str] = {}  # The label's, among each set of headings.
    for shard in track(shards, len(shards), "Reading shards"):
        for encoded, label, name in _explained(shard, read(shard, columns)):
            require(encoded, f"{shard}: {name} has no image in the file. Save the set with its images' bytes.")
            try:
                require(
                    isinstance(label, str | int | float | None), f"{shard}: the label of {name} is no name or number."
                )
                yield encoded, parse_label("" if label is None else str(label).strip()), name
            except ValueError as error:
                raise UserError(f"{shard}: for {name}, {error}.") from None


def _explained(shard: Path, samples: Iterator[_Sample]) -> Iterator[_Sample]:
    try:
        yield from samples
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors.
        raise UserError(f"{shard} is cut or damaged ({first_line(error)}). Get another copy.") from None


def _label_among(shard: Path, headings: tuple[str, ...], columns: dict[tuple[str, ...], str]) -> str:
    if headings not in columns:
        columns[headings] = label_column(shard, headings)
    return columns[headings]


def _read_tar(shard: Path, columns: dict[tuple[str, ...], str]) -> Iterator[_Sample]:
    """Only the library's grouping is used. Its decoders would unpickle, and its openers run commands."""
    from webdataset.tariterators import group_by_keys, tar_file_expander

    with shard.open("rb") as file:
        for sample in group_by_keys(tar_file_expander([{"url": shard.name, "stream": file}])):
            images = [suffix for suffix in sample if is_image_path(f".{suffix}")]
            require(len(images) == 1, f"{shard}: the sample {sample['__key__']} has {len(images)} images, not one.")
            fields = {suffix: sample[suffix].decode("utf-8-sig") for suffix in _LABEL_FILES if suffix in sample}
            described = json.loads(fields.pop("json", "{}"))
            fields |= described if isinstance(described, dict) else {"json": described}
            require(fields, f"{shard}: the sample {sample['__key__']} has no label.")
            label = fields[_label_among(shard, tuple(fields), columns)]
            yield sample[images[0]], label, f"{sample['__key__']}.{images[0]}"
    _require_whole(shard)


def _require_whole(shard: Path) -> None:
    """A tar file ends in blocks of zeros. Cut between two members, it would read as a shorter set."""
    if shard.suffix.lower() == ".tar":
        with shard.open("rb") as file:
            file.seek(max(shard.stat().st_size - 2 * tarfile.BLOCKSIZE, 0))
            require(not any(file.read()), f"{shard} is cut short. Get another copy.")


def _read_parquet(shard: Path, columns: dict[tuple[str, ...], str]) -> Iterator[_Sample]:
    """The images are a column of bytes or, as Hugging Face has them, of `bytes` and `path`."""
    from pyarrow.parquet import ParquetFile

    with ParquetFile(shard) as file:
        schema = file.schema_arrow
        images = [field.name for field in schema if "binary" in str(field.type)]
        require(len(images) == 1, f"{shard} must have one column of images' bytes, and has {len(images)}.")
        file_names = [name for name in schema.names if name.lower() in _FILE_NAMES][:1]
        heading = _label_among(shard, tuple(name for name in schema.names if name not in images + file_names), columns)
        names = _class_names(schema.metadata, heading)

        batches = file.iter_batches(_ROWS_AT_ONCE, columns=[*images, heading, *file_names])
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image = row[images[0]] if isinstance(row[images[0]], dict) else {"bytes": row[images[0]]}
            name = (row[file_names[0]] if file_names else image.get("path")) or f"{shard.name}#{number}"
            label = names.get(row[heading], row[heading]) if names else row[heading]
            yield image.get("bytes") or b"", label, str(name)


def _class_names(metadata: dict[bytes, bytes] | None, heading: str) -> dict[Any, str]:
    """By number, if Hugging Face's `datasets` wrote the column as a ClassLabel."""
    features = json.loads((metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return dict(enumerate(features.get(heading, {}).get("names", ())))
