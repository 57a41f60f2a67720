"""Reads MS-Celeb-1M's TSV files. In both variants, the identity is the first column and the image is the last."""

import base64
import binascii
import codecs
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from facenoise.alignment.aligner import Photo
from facenoise.data.formats.text import printable
from facenoise.errors import UserError

MAX_LINE = 16 << 20  # The limit in bytes keeps a file without line ends from being read into memory whole.
_PADDING = b' \t\r\n,;|"\x1a'  # Editors and spreadsheets leave these characters around a line or a field.
_CHECKED_LINES = 20  # If this many first lines are all bad, the file is not an MS-Celeb-1M file.


def read_tsv(path: Path, position: int) -> Iterator[Photo]:
    """Yield a photo for each line that is not blank, starting at the byte offset `position`.

    A photo's `target` is its identity, and a bad line gives it a `problem`. Its name includes the line's byte offset,
    so that the user can find the line quickly with `tail -c`.
    """
    with path.open("rb") as file:
        file.seek(position)
        while line := file.readline(MAX_LINE + 1):
            photo = Photo(f"byte {position}", b"")
            if len(line) > MAX_LINE:
                photo.problem = f"is a line over the limit of {MAX_LINE >> 20} MB"
                _skip_rest(file, line)
            else:
                line = line.removeprefix(codecs.BOM_UTF8).strip(_PADDING)
                if line:
                    _parse(line, photo)
            position = file.tell()
            photo.position = position
            if line:
                yield photo


def _skip_rest(file: BinaryIO, start: bytes) -> None:
    while start and not start.endswith(b"\n"):
        start = file.readline(MAX_LINE)


def _parse(line: bytes, photo: Photo) -> None:
    """Fill in the photo's identity and image, or its problem."""
    # A URL may contain any separator except a tab. The identity and the image contain none, so extra columns do no
    # harm.
    fields = line.split(b"\t") if b"\t" in line else re.split(rb"[,;|]", line)
    if b"\r" in line:
        photo.problem = "holds a carriage return: lines must end in LF or CRLF"
    elif len(fields) < 6 or (len(fields) > 7 and b"\t" in line):
        photo.problem = f"has {len(fields)} columns, not 6 or 7"
    elif fields[0].strip(_PADDING).isdigit() and fields[1].lstrip(_PADDING).startswith(b"m."):
        photo.problem = "starts with a row number, not an identity"
    else:
        photo.target = printable(fields[0].strip(_PADDING).decode(errors="backslashreplace"))
        photo.name = f"{photo.target} at {photo.name}"
        try:
            photo.source = base64.b64decode(fields[-1].strip(_PADDING), validate=True)
        except binascii.Error:
            photo.problem = "does not end in a whole base64 image"


def check_tsv(path: Path) -> None:
    """Raise `UserError` if the first lines show that `path` is another kind of file."""
    problems = [photo.problem for photo in islice(read_tsv(path, 0), _CHECKED_LINES)]
    if all(problems):
        reason = f"its first line {problems[0]}" if problems else "it is empty"
        raise UserError(f"{path} is not an MS-Celeb-1M TSV in UTF-8: {reason}.")
