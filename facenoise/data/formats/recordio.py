"""Reads and writes single records in MXNet's RecordIO format, which docs/data.md describes."""

import re
import struct
from collections.abc import Sequence
from typing import BinaryIO

MAGIC = 0xCED7230A
MAGIC_BYTES = struct.pack("<I", MAGIC)
LENGTH_BITS = 29
LENGTH_MASK = (1 << LENGTH_BITS) - 1
WHOLE, FIRST, MIDDLE, LAST = range(4)  # A continuation code says which part of its record a part is.

PART = struct.Struct("<II")  # The magic number, and the continuation code with the length.
HEADER = struct.Struct("<IfQQ")  # The number of vector labels, the scalar label, and two ids.
_START = struct.Struct("<IIIf16x")  # `PART` followed by `HEADER`, without the ids.


class BrokenRecord(Exception):
    """A record cannot be read. The message is the reason, worded to follow "the record"."""


NO_MAGIC = "does not start with the RecordIO magic number"
CUT = "runs past the end of the file"
TOO_SHORT = "is too short for its header"


def read_record(file: BinaryIO, offset: int) -> tuple[float, bytes]:
    """Return the first label and the payload of the record at a byte offset. Leave `file` at the record's end.

    Raises:
        BrokenRecord: If there is no complete record at that offset.
    """
    file.seek(offset)
    start = file.read(_START.size)
    if len(start) == _START.size:
        magic, length, vector_length, label = _START.unpack(start)
        # This fast path covers nearly every record: one part, with a scalar label.
        if magic == MAGIC and HEADER.size <= length <= LENGTH_MASK and not vector_length:
            size = length - HEADER.size
            return label, _read_exactly(file, size + -size % 4)[:size]

    file.seek(offset)
    record = MAGIC_BYTES.join(_read_parts(file))
    vector_length = int.from_bytes(record[:4], "little")
    payload_start = HEADER.size + 4 * vector_length
    if len(record) < payload_start:
        raise BrokenRecord(TOO_SHORT)
    label_start = HEADER.size if vector_length else 4
    (label,) = struct.unpack_from("<f", record, label_start)
    return label, record[payload_start:]


def _read_parts(file: BinaryIO) -> list[bytes]:
    parts: list[bytes] = []
    while True:
        magic, code_and_length = PART.unpack(_read_exactly(file, PART.size))
        code = code_and_length >> LENGTH_BITS
        length = code_and_length & LENGTH_MASK
        expected_codes = (MIDDLE, LAST) if parts else (WHOLE, FIRST)
        if magic != MAGIC or code not in expected_codes:
            raise BrokenRecord(NO_MAGIC)
        padding = -length % 4
        parts.append(_read_exactly(file, length + padding)[:length])
        if code in (WHOLE, LAST):
            return parts


def _read_exactly(file: BinaryIO, size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise BrokenRecord(CUT)
    return data


def frame_record(key: int, label: float | Sequence[float], payload: bytes = b"") -> bytes:
    """Return one record's bytes for a .rec file. `payload` is an encoded image, or empty for an index record."""
    if isinstance(label, Sequence):
        record = HEADER.pack(len(label), 0, key, 0) + struct.pack(f"<{len(label)}f", *label) + payload
    else:
        record = HEADER.pack(0, label, key, 0) + payload
    parts = _split_at_magic(record)
    codes = [WHOLE] if len(parts) == 1 else [FIRST, *[MIDDLE] * (len(parts) - 2), LAST]
    framed = []
    for code, part in zip(codes, parts, strict=True):
        padding = bytes(-len(part) % 4)
        framed += [PART.pack(MAGIC, code << LENGTH_BITS | len(part)), part, padding]
    return b"".join(framed)


def _split_at_magic(record: bytes) -> list[bytes]:
    """Split a record at each aligned magic number, so that readers that search for it never find it in a record."""
    aligned = [found for found in re.finditer(re.escape(MAGIC_BYTES), record) if found.start() % 4 == 0]
    starts = [0, *(found.end() for found in aligned)]
    ends = [*(found.start() for found in aligned), len(record)]
    return [record[start:end] for start, end in zip(starts, ends, strict=True)]
