"""The journal of what `align` has done. It has a JSON header, and then one line of JSON for each chunk of photos."""

import json
import os
import sqlite3
from collections.abc import Container, Iterator
from itertools import chain, count, takewhile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from facenoise.alignment.locator import Locator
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
        folder: The destination of `align`, checked by `require_own`. In a new folder, an empty journal is started.
        locator: The source of landmarks, which must be the same as in earlier runs.
        suffix: The crops' format, which must be the same as in earlier runs.

    Raises:
        UserError: If the folder was aligned with other options, or has a damaged journal.
    """

    def __init__(self, folder: Path, locator: Locator, suffix: str) -> None:
        self.path = folder / NAME
        options = {"faces": locator.identity, "suffix": suffix}
        self._header = json.dumps({"format": FORMAT, "options": options}).encode() + b"\n"
        if not self.path.exists():
            with staged(self.path) as scratch:
                scratch.write_bytes(self._header)
        self.index = sqlite3.connect("")  # The index is a temporary file, because there may be millions of photos.
        self.index.execute("CREATE TABLE done (source TEXT PRIMARY KEY, size INTEGER) WITHOUT ROWID")
        self.index.execute("CREATE TABLE taken (crop TEXT PRIMARY KEY) WITHOUT ROWID")
        self._reopen(options, locator)

    def entries(self) -> Iterator[Entry]:
        """Yield the entry of every processed photo, in order."""
        with self.path.open("rb") as file:
            file.readline()  # Skip the header.
            for line in file:
                yield from map(Entry._make, self._parse(line))

    def add(self, chunks: list[list[Entry]]) -> None:
        """Record chunks of photos as processed, and wait until the record is on the disk."""
        with self.path.open("a", newline="\n") as file:
            file.writelines(json.dumps(entries) + "\n" for entries in chunks)
            file.flush()
            os.fsync(file.fileno())

    def forget(self, sources: Container[str]) -> None:
        """Remove the entries of these photos, so that they are aligned again if they are found again."""
        with staged(self.path) as scratch, scratch.open("wb") as new, self.path.open("rb") as old:
            old.readline()
            new.write(self._header)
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
        longer_names = chain([name + suffix], (f"{name}.{copy}{suffix}" for copy in count(2)))
        return next(crop for crop in longer_names if not (root / crop).exists() and self._reserve(crop))

    def _fill_index(self) -> None:
        self.index.execute("DELETE FROM done")
        self.index.execute("DELETE FROM taken")
        for entry in self.entries():
            self.index.execute("INSERT INTO done VALUES (?, ?)", (ascii(entry.source), entry.size))
            self._reserve(entry.crop)

    def _reopen(self, options: dict[str, Any], locator: Locator) -> None:
        """Check and upgrade the header, and drop the end of the journal if a kill or a power cut has damaged it."""
        with self.path.open("rb+") as file:
            header = self._parse(file.readline())
            check_format(header, self.path)
            require(
                locator.upgrade(header["options"]) == options,
                f"{self.path.parent} was aligned with {header['options']}, not {options}. Choose a new folder.",
            )
            header_bytes = file.tell()
            # A kill can leave a line unfinished. A power cut can leave zeros, which JSON never contains.
            whole_lines = takewhile(lambda line: line.endswith(b"\n") and b"\0" not in line, file)
            file.truncate(header_bytes + sum(map(len, whole_lines)))
        if header["options"] == options:
            self._fill_index()
        else:
            self.forget(())  # This writes the journal again with the current header.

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


def _same_file(root: Path, first: str, second: str) -> bool:
    """Return whether two names lead to the same file, as a.JPG and a.jpg do on a file system that ignores case."""
    return (root / second).exists() and (root / first).samefile(root / second)
