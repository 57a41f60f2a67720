"""The journal of what `align` has done. It has a JSON header, and then one line of JSON for each chunk of photos."""

import json
import sqlite3
from collections.abc import Container, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from facenoise.data.formats.text import printable
from facenoise.errors import UserError, require
from facenoise.files import FORMAT, check_format, is_unused, staged

NAME = ".align.jsonl"


class Entry(NamedTuple):
    """The result of aligning one photo. The journal stores the fields in this order."""

    source: str  # The photo's path, relative to the source folder.
    size: int  # The photo's size in bytes, which reveals a different photo under the same name.
    crop: str  # The crop's path, relative to the destination. It is reserved even if there is a problem.
    problem: str | None
    landmarks: list[float] | None = None  # The x and y of each of the five points.
    score: float | None = None
    others: int | None = None  # The number of other faces in the photo.


def require_own(folder: Path) -> None:
    """Raise `UserError` unless `folder` is new or is an earlier output of `align`."""
    is_own = (folder / NAME).exists() or is_unused(folder)
    require(is_own, f"{folder} exists, and is not the output of `align`. Choose a new folder.")


class Journal:
    """A record of the photos that have been processed, and of the crop names that are in use.

    Args:
        folder: The destination of `align`, past `require_own`. If it is new, an empty journal is started there.
        options: Plain values that a later run must repeat.
        former_options: What earlier versions stored for the same options. A journal with those is upgraded.

    Raises:
        UserError: If the folder was aligned with other options, or has a damaged journal.
    """

    def __init__(self, folder: Path, options: dict[str, Any], former_options: dict[str, Any]) -> None:
        self.path = folder / NAME
        if not self.path.exists():
            self._start(options)
        self._reopen(options, former_options)
        self.index = sqlite3.connect("")  # A temporary file: there may be millions of photos.
        self.index.execute("CREATE TABLE done (source TEXT PRIMARY KEY, size INTEGER) WITHOUT ROWID")
        self.index.execute("CREATE TABLE taken (crop TEXT PRIMARY KEY) WITHOUT ROWID")
        self._fill_index()

    def entries(self) -> Iterator[Entry]:
        """Yield the entry of every processed photo, in order."""
        with self.path.open("rb") as file:
            file.readline()  # Skip the header.
            for line in file:
                yield from map(Entry._make, self._parse(line))

    def add(self, entries: list[Entry]) -> None:
        """Record one chunk of photos as done."""
        with self.path.open("a", newline="\n") as file:
            file.write(json.dumps(entries) + "\n")

    def forget(self, sources: Container[str]) -> None:
        """Drop these photos' entries, so that they would be done again if they came back."""
        with self.path.open("rb") as old, staged(self.path) as scratch, scratch.open("wb") as new:
            new.write(old.readline())
            for line in old:
                kept = [entry for entry in self._parse(line) if Entry(*entry).source not in sources]
                new.write(json.dumps(kept).encode() + b"\n")
        self._fill_index()

    def size_when_done(self, source: str) -> int | None:
        """Return the size in bytes that the photo had when an earlier run processed it, or None if no run has."""
        row = self.index.execute("SELECT size FROM done WHERE source = ?", (ascii(source),)).fetchone()
        return row[0] if row else None

    def name_crop(self, root: Path, source: str, suffix: str) -> str:
        """Reserve and return the path of the crop of `source`, a photo in the folder `root`.

        The crop of a.png is a.jpg. If another photo or a folder has that name, it is a.png.jpg, then a.png.2.jpg, and
        so on.
        """
        name = printable(source)
        plain = str(PurePosixPath(name).with_suffix(suffix))
        is_anothers = plain != name and (root / plain).exists() and not _same_file(root, plain, source)
        if not is_anothers and self._reserve(plain):
            return plain
        crop = name + suffix
        copy = 1
        while (root / crop).exists() or not self._reserve(crop):
            copy += 1
            crop = f"{name}.{copy}{suffix}"
        return crop

    def _fill_index(self) -> None:
        self.index.execute("DELETE FROM done")
        self.index.execute("DELETE FROM taken")
        for entry in self.entries():
            self.index.execute("INSERT INTO done VALUES (?, ?)", (ascii(entry.source), entry.size))
            self._reserve(entry.crop)

    def _start(self, options: dict[str, Any]) -> None:
        with staged(self.path) as scratch:
            scratch.write_bytes(_header(options))

    def _reopen(self, options: dict[str, Any], former_options: dict[str, Any]) -> None:
        """Check the header, and drop a last line that a kill cut short."""
        with self.path.open("rb+") as file:
            header = self._parse(file.readline())
            check_format(header, self.path)
            require(
                header["options"] in (options, former_options),
                f"{self.path.parent} was aligned with {header['options']}, not {options}. Choose a new folder.",
            )
            header_bytes = file.tell()
            whole_line_bytes = sum(len(line) for line in file if line.endswith(b"\n"))
            file.truncate(header_bytes + whole_line_bytes)
        if header["options"] != options:
            with staged(self.path) as scratch, scratch.open("wb") as new, self.path.open("rb") as old:
                old.readline()
                new.write(_header(options))
                new.writelines(old)

    def _parse(self, line: bytes) -> Any:
        try:
            return json.loads(line)
        except ValueError:
            raise UserError(f"{self.path} is damaged. Align into a new folder.") from None

    def _reserve(self, crop: str) -> bool:
        """Reserve a crop's name, and return False if it is already in use.

        Letter case is ignored, because the crops may be copied to macOS or Windows.
        """
        inserted = self.index.execute("INSERT OR IGNORE INTO taken VALUES (?)", (crop.casefold(),))
        return inserted.rowcount > 0


def _header(options: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, "options": options}).encode() + b"\n"


def _same_file(root: Path, first: str, second: str) -> bool:
    """Return whether two names lead to the same file, as a.JPG and a.jpg do on a file system that ignores case."""
    return (root / second).exists() and (root / first).samefile(root / second)
