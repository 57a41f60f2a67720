"""Reads the samples of one tar shard or Parquet file, in bounded memory."""

import json
import sqlite3
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

from facenoise.data.formats.folders import is_hidden
from facenoise.data.formats.labels import LabelColumn
from facenoise.data.formats.text import is_image_path, printable, refuse_lfs_pointer
from facenoise.errors import UserError, first_line, require

TARS = (".tar", ".tar.gz", ".tgz")
PARQUET = ".parquet"
# A file with such a suffix is preferred to any field of a .json file.
_ONLY_FOR_LABELS = ("cls", "class", "label", "identity")
LABEL_FILES = (*_ONLY_FOR_LABELS, "id", "json", "txt")  # The suffixes of the files that may hold a sample's label.
_FILE_NAMES = ("path", "file", "file_name", "filename", "image_path")
_ROWS_AT_ONCE = 256
_READ_BYTES = 1 << 20

Sample = tuple[bytes, object, str]  # The encoded image, its stored label, and its name.
# This function takes a shard's headings and the likely label headings. It returns the same column for all shards of a
# set.
ChooseColumn = Callable[[Sequence[str], Sequence[str]], LabelColumn]


@contextmanager
def reading(shard: Path) -> Iterator[None]:
    """Turn the errors of a damaged shard into `UserError`. Other errors, such as a lack of permission, pass through."""
    refuse_lfs_pointer(shard)
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # The errors of gzip and pyarrow have no errno.
            raise
        raise UserError(f"{shard} is cut or damaged ({first_line(error)}). Get another copy.") from None
    except NotImplementedError as error:
        raise UserError(f"{shard} needs a feature that is missing ({first_line(error)}). Upgrade pyarrow.") from None


def read_tar(shard: Path, choose_column: ChooseColumn, scratch: Path) -> Iterator[Sample]:
    """Yield a tar shard's samples in the order of their images.

    A sample's files share a name, and may be anywhere in the shard. They are therefore first copied to a temporary
    database in the folder `scratch`, where they can be found by name.
    """
    database = scratch / "members.sqlite"
    try:
        with closing(sqlite3.connect(database)) as members:
            members.executescript(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
                "CREATE TABLE files (key TEXT, suffix TEXT, is_image INT, content BLOB, UNIQUE (key, suffix))"
            )
            _copy_members(shard, members)
            yield from _samples(shard, members, choose_column)
    except sqlite3.OperationalError as error:
        raise UserError(
            f"Cannot copy {shard} into the cache ({error}). Free some space, or set FACENOISE_CACHE."
        ) from None
    finally:
        database.unlink(missing_ok=True)


def _copy_members(shard: Path, members: sqlite3.Connection) -> None:
    with reading(shard), tarfile.open(shard) as archive:
        while member := archive.next():
            # tarfile would otherwise keep an object for every member.
            archive.members.clear()  # type: ignore[attr-defined]
            key, suffix = _key_and_suffix(member.name)
            is_image = is_image_path(member.name)
            if member.isdir() or _is_litter(member.name) or not (is_image or suffix in LABEL_FILES):
                continue
            try:
                members.execute(
                    "INSERT INTO files VALUES (?, ?, ?, ?)",
                    (key, suffix, is_image, _content(shard, archive, member, members)),
                )
            except sqlite3.IntegrityError:
                raise UserError(f"{shard} holds {member.name} twice. Give each sample a name of its own.") from None
        _require_end(shard, archive)


def _is_litter(name: str) -> bool:
    """Return whether a system added this member, as macOS adds ._1.jpg. A folder such as ../ is the user's."""
    path = PurePosixPath(name)
    return is_hidden(path.name) or any(is_hidden(part) and not part.startswith(".") for part in path.parts)


def _key_and_suffix(name: str) -> tuple[str, str]:
    key, _, suffix = printable(name).rpartition(".")
    return key, suffix.lower()


def _content(shard: Path, archive: tarfile.TarFile, member: tarfile.TarInfo, members: sqlite3.Connection) -> bytes:
    if member.isfile() and (file := archive.extractfile(member)):
        return file.read()
    # A hard link repeats an earlier member.
    query = "SELECT content FROM files WHERE key = ? AND suffix = ?"
    earlier = members.execute(query, _key_and_suffix(member.linkname)).fetchone() if member.islnk() else None
    if not earlier:
        raise UserError(f"{shard}: {member.name} is only a link. Pack the shard again with `tar --dereference`.")
    return bytes(earlier[0])


def _require_end(shard: Path, archive: tarfile.TarFile) -> None:
    """Raise `UserError` unless only zeros follow the last member. tarfile stops silently at a cut or a bad header."""
    has_end_mark = False
    while rest := archive.fileobj.read(_READ_BYTES):
        has_end_mark = True
        require(
            not rest.strip(b"\0"),
            f"{shard} has data after its last readable file. If it was joined from several shards, give those "
            "instead. Otherwise it is damaged: get another copy.",
        )
    require(has_end_mark, f"{shard} is cut short. Get another copy.")


def _samples(shard: Path, members: sqlite3.Connection, choose_column: ChooseColumn) -> Iterator[Sample]:
    for key, suffix, image in members.execute("SELECT key, suffix, content FROM files WHERE is_image ORDER BY rowid"):
        query = "SELECT suffix, content FROM files WHERE key = ? AND suffix != ?"
        files = dict(members.execute(query, (key, suffix)))
        require(set(files) <= set(LABEL_FILES), f"{shard}: the sample {key} has several images. It must have one.")
        fields = _fields(shard, key, files)
        require(fields, f"{shard}: the sample {key} has no label. It needs a file such as {key}.cls.")
        column = choose_column(list(fields), [name for name in files if name in _ONLY_FOR_LABELS])
        require(column.heading in fields, f"{shard}: the sample {key} has no '{column.heading}', which has the labels.")
        column.observe(fields)
        yield image, fields[column.heading], f"{key}.{suffix}"

    # A stray .txt or .json file may describe the whole set, but a stray label means that an image is lost.
    query = "SELECT key FROM files GROUP BY key HAVING NOT MAX(is_image) AND MAX(suffix NOT IN ('txt', 'json'))"
    if orphan := members.execute(query).fetchone():
        raise UserError(
            f"{shard}: the sample {orphan[0]} has a label but no image. Keep a sample's files in one shard."
        )


def _fields(shard: Path, key: str, files: dict[str, bytes]) -> dict[str, Any]:
    """Return a sample's fields: the text of each label file by its suffix, and the fields of its .json file."""
    # A caption in another encoding is harmless. `parse_label` refuses a label with a replaced character.
    fields = {suffix: content.decode("utf-8-sig", "replace") for suffix, content in files.items()}
    try:
        described = json.loads(fields.pop("json", "{}"))
    except ValueError as error:
        raise UserError(f"{shard}: {key}.json is not valid JSON ({error}). Correct it.") from None
    return (described if isinstance(described, dict) else {"json": described}) | fields


def has_image_column(shard: Path) -> bool:
    """Return whether a Parquet file holds images, and not only a table about them."""
    from pyarrow.parquet import read_schema

    with reading(shard):
        return bool(_image_columns(read_schema(shard)))


def _image_columns(schema: Any) -> list[str]:
    return [field.name for field in schema if "binary" in str(field.type)]


def read_parquet(shard: Path, choose_column: ChooseColumn) -> Iterator[Sample]:
    """Yield a Parquet file's samples. The image column holds bytes, or Hugging Face's `bytes` and `path`."""
    require(find_spec("pyarrow"), f"Reading {shard} needs pyarrow: pip install pyarrow")
    from pyarrow import types
    from pyarrow.parquet import ParquetFile

    # Without these options, pyarrow loads every column chunk before it returns the first row.
    with reading(shard), ParquetFile(shard, pre_buffer=False, buffer_size=_READ_BYTES) as file:
        schema = file.schema_arrow
        images = _image_columns(schema)
        require(len(images) == 1, f"{shard} must have one column of images' bytes, and has {len(images)}.")
        file_names = [name for name in schema.names if name.lower() in _FILE_NAMES][:1]
        others = [field for field in schema if field.name not in images + file_names]
        likely = [field.name for field in others if not (types.is_boolean(field.type) or types.is_nested(field.type))]
        column = choose_column([field.name for field in others], likely)
        require(column.heading in schema.names, f"{shard} has no column '{column.heading}', as the other shards do.")
        names = _class_names(schema.metadata, column.heading)

        wanted = {*images, *file_names, column.heading, *column.rivals} & set(schema.names)
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=sorted(wanted))
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            column.observe(row)
            image = row[images[0]] if isinstance(row[images[0]], dict) else {"bytes": row[images[0]]}
            name = (row[file_names[0]] if file_names else image.get("path")) or f"{shard.name}#{number}"
            label = row[column.heading]
            yield image.get("bytes") or b"", names.get(label, label) if names else label, str(name)


def _class_names(metadata: dict[bytes, bytes] | None, heading: str) -> dict[Any, str]:
    """Return each label's name by its number, if Hugging Face's `datasets` wrote the column as a ClassLabel."""
    features = json.loads((metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return dict(enumerate(features.get(heading, {}).get("names", ())))
