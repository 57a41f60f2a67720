"""What `align` has done so far: a line of JSON for each chunk, and an index of those lines on disk."""

import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from facenoise.data.formats.text import printable
from facenoise.errors import UserError, require
from facenoise.files import FORMAT, check_format, is_unused, staged

NAME = ".align.jsonl"


class Entry(NamedTuple):
    source: str  # relative to the source folder
    size: int  # bytes
    crop: str  # relative to the destination; reserved even if there is a problem
    problem: str | None
    landmarks: list[float] | None
    score: float | None
    others: int | None


class Journal:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        self.path, self.index = folder / NAME, sqlite3.connect("")
        self.index.execute("CREATE TABLE done (source TEXT PRIMARY KEY, size INTEGER) WITHOUT ROWID")
        self.index.execute("CREATE TABLE taken (crop TEXT PRIMARY KEY) WITHOUT ROWID")
        if not self.path.exists():
            require(is_unused(folder), f"{folder} exists, and is not the output of `align`. Choose a new folder.")
            with staged(self.path) as scratch:
                scratch.write_text(json.dumps({"format": FORMAT, "options": options}) + "\n")
        with self.path.open("rb+") as file:
            header = self._parse(file.readline())
            check_format(header, self.path)
            require(
                header["options"] == options,
                f"{folder} was aligned with {header['options']}, not {options}. Choose a new folder.",
            )
            # A kill may have cut the last line short.
            file.truncate(file.tell() + sum(len(line) for line in file if line.endswith(b"\n")))
        for entry in self.entries():
            self.index.execute("INSERT INTO done VALUES (?, ?)", (ascii(entry.source), entry.size))
            self._take(entry.crop)

    def _parse(self, line: bytes) -> Any:
        try:
            return json.loads(line)
        except ValueError:
            raise UserError(f"{self.path} is damaged. Align into a new folder.") from None

    def entries(self) -> Iterator[Entry]:
        with self.path.open("rb") as file:
            file.readline()
            for line in file:
                yield from map(Entry._make, self._parse(line))

    def add(self, entries: list[Entry]) -> None:
        with self.path.open("a", newline="\n") as file:
            file.write(json.dumps(entries) + "\n")

    def size_when_done(self, source: str) -> int | None:
        row = self.index.execute("SELECT size FROM done WHERE source = ?", (ascii(source),)).fetchone()
        return row and row[0]

    def _take(self, crop: str) -> bool:
        # Without case, as on macOS and Windows, where the crops may be copied to.
        return bool(self.index.execute("INSERT OR IGNORE INTO taken VALUES (?)", (crop.casefold(),)).rowcount)

    def name_crop(self, root: Path, source: str, suffix: str) -> str:
        """a.png becomes a.jpg; or, if that is another photo's or a folder's name, a.png.jpg, a.png.2.jpg and so on."""
        name = printable(source)
        plain = str(PurePosixPath(name).with_suffix(suffix))
        if (plain == name or not (root / plain).exists() or _same_file(root, plain, source)) and self._take(plain):
            return plain
        crop, copy = name + suffix, 1
        while (root / crop).exists() or not self._take(crop):
            crop = f"{name}.{(copy := copy + 1)}{suffix}"
        return crop


def _same_file(root: Path, first: str, second: str) -> bool:
    """As a.JPG and a.jpg are, on a file system that ignores case."""
    return (root / second).exists() and (root / first).samefile(root / second)
