"""Opens WebDataset's tar shards, and Parquet files of images and labels.

Both formats are designed to be read from start to end. For random access, they are copied once into records in the
cache.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from facenoise.caching import derived_folder, digest_of_ends
from facenoise.data.dataset import Dataset
from facenoise.data.formats.labels import LabelColumn, number_labels, parse_label
from facenoise.data.formats.records import LABEL_MAP, RECORD_FILES, open_records, write_flat_records
from facenoise.data.formats.shard_readers import PARQUET, read_parquet, read_tar
from facenoise.data.formats.shard_sets import missing_shards
from facenoise.data.images import TEXT
from facenoise.errors import UserError, require
from facenoise.files import LOCK, remove, staged
from facenoise.progress import log, track

_COPIED_FILES = (*RECORD_FILES, LABEL_MAP)
_STAMP = "stamp"  # This file holds a digest of the copy, which shows whether the copy has been damaged since.


def open_shards(source: Path, shards: list[Path], named_column: str | None = None) -> Dataset:
    """Open the data set in the `shards` that were found at `source`.

    Args:
        source: The path that the user gave, which is a folder or a single shard.
        shards: The files of one set, in order.
        named_column: The column or the file suffix that has the labels, if the user gave it.

    Raises:
        UserError: If pyarrow is needed and not installed, a shard is damaged, or a sample lacks its image or label.
    """
    faults = missing_shards(shards) if source.is_dir() else ()
    entry = derived_folder("shards", f"{source.resolve()}\n{named_column}", shards)
    copy = entry / "records"
    with FileLock(entry / LOCK):  # One process of a job makes the copy, and the others wait for it.
        if not _is_intact(copy):
            log.info("Copying %s into records in the cache.", source)
            remove(copy)
            with staged(copy) as scratch:
                write_flat_records(scratch, _checked_samples(source, shards, named_column, scratch))
                (scratch / _STAMP).write_text(_stamp(scratch))
        data = open_records(copy / "train.rec", index_folder=copy)
    examples = np.array(data.images.source_names(np.unique(data.labels, return_index=True)[1]), TEXT)
    label_of_class, classes = number_labels(source, data.classes, examples)
    return replace(data, labels=label_of_class[data.labels], classes=classes, faults=faults)


def _stamp(copy: Path) -> str:
    return digest_of_ends([copy / name for name in _COPIED_FILES])


def _is_intact(copy: Path) -> bool:
    with suppress(FileNotFoundError):
        return (copy / _STAMP).read_bytes() == _stamp(copy).encode()
    return False


def _checked_samples(
    source: Path, shards: list[Path], named_column: str | None, scratch: Path
) -> Iterator[tuple[bytes, str, str]]:
    """Yield the samples for `write_flat_records`. The first sample decides the label column of the whole set."""
    column: LabelColumn | None = None

    def choose_column(headings: Sequence[str], likely: Sequence[str]) -> LabelColumn:
        nonlocal column
        column = column or LabelColumn(source, headings, named_column, likely)
        return column

    classes = set()
    for shard in track(shards, len(shards), "Reading shards"):
        is_parquet = shard.suffix.lower() == PARQUET
        samples = read_parquet(shard, choose_column) if is_parquet else read_tar(shard, choose_column, scratch)
        for encoded, stored_label, name in samples:
            require(encoded, f"{shard}: {name} has no image in the file. Save the set with its images' bytes.")
            is_plain = isinstance(stored_label, str | int | float | None)
            require(is_plain, f"{shard}: the label of {name} is neither a name nor a number.")
            try:
                label = parse_label("" if stored_label is None else str(stored_label).strip())
            except ValueError as error:
                raise UserError(f"{shard}: for {name}, {error}.") from None
            classes.add(label)
            yield encoded, label, name
    if column:
        column.check(len(classes))
