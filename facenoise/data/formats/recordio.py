"""MXNet's RecordIO framing, one record at a time. docs/data.md describes the format."""

import struct
from collections.abc import Sequence
from typing import BinaryIO

MAGIC = 0xCED7230A
MAGIC_BYTES = struct.pack("<I", MAGIC)
LENGTH_BITS = 29
LENGTH_MASK = (1 << LENGTH_BITS) - 1
WHOLE, FIRST, MIDDLE, LAST = range(4)

PART = struct.Struct("<II")  # magic; continuation code and length
HEADER = struct.Struct("<IfQQ")  # number of vector labels; scalar label; two ids


class BrokenRecord(Exception):
    """The message is the reason, worded to follow "the record"."""


NO_MAGIC = "does not start with the RecordIO magic number"
CUT = "runs past the end of the file"
TOO_SHORT = "is too short for its header"


def read_record(file: BinaryIO, offset: int) -> tuple[float, bytes]:
    """The first label and the payload. Leaves the file at the end of the record."""
    file.seek(offset)
    parts: list[bytes] = []
    while True:
        magic, word = PART.unpack(_read_exactly(file, PART.size))
        code, length = word >> LENGTH_BITS, word & LENGTH_MASK
        if magic != MAGIC or code not in ((MIDDLE, LAST) if parts else (WHOLE, FIRST)):
            raise BrokenRecord(NO_MAGIC)
        parts.append(_read_exactly(file, length + -length % 4)[:length])
        if code in (WHOLE, LAST):
            break
    record = MAGIC_BYTES.join(parts)
    count = int.from_bytes(record[:4], "little")
    start = HEADER.size + 4 * count
    if len(record) < start:
        raise BrokenRecord(TOO_SHORT)
    return struct.unpack_from("<f", record, HEADER.size if count else 4)[0], record[start:]


def _read_exactly(file: BinaryIO, size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise BrokenRecord(CUT)
    return data


def frame_record(key: int, label: float | Sequence[float], payload: bytes = b"") -> bytes:
    """One record as it stands in a .rec file."""
    if isinstance(label, Sequence):
        record = HEADER.pack(len(label), 0, key, 0) + struct.pack(f"<{len(label)}f", *label) + payload
    else:
        record = HEADER.pack(0, label, key, 0) + payload
    # Readers that search for the magic number must not find it inside a record, so it is cut out.
    parts, start, at = [], 0, record.find(MAGIC_BYTES)
    while at >= 0:
        if at % 4 == 0:
            parts.append(record[start:at])
            start = at + 4
        at = record.find(MAGIC_BYTES, at + 1)
    parts.append(record[start:])
    codes = [WHOLE] if len(parts) == 1 else [FIRST, *[MIDDLE] * (len(parts) - 2), LAST]
    return b"".join(
        PART.pack(MAGIC, code << LENGTH_BITS | len(part)) + part + bytes(-len(part) % 4)
        for code, part in zip(codes, parts, strict=True)
    )
