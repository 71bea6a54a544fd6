"""The format of a job's log: records in order of arrival, which can be walked in either direction.

A record is a header, the node's name, spool frames, and the record's whole length.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_CHECKSUM = struct.Struct("<I")
"""CRC-32 of the rest of the record."""
_FIELDS = struct.Struct("<IQIB")
"""Length of the frames, where they end in the node's spool, attempt, length of the name."""
_TRAILER = struct.Struct("<I")
_HEADER_SIZE = _CHECKSUM.size + _FIELDS.size
_MAX_FRAMES = 64 << 20
"""No message is larger; a greater length is damage."""


class Record(NamedTuple):
    attempt: int
    node: str
    """Empty for the server's notes."""
    spool_end: int
    frames: bytes
    start: int
    end: int


class BrokenRecordError(Exception):
    """No whole record starts, or ends, at that position."""


def encode(attempt: int, node: str, spool_end: int, frames: bytes) -> bytes:
    name = node.encode()
    length = _HEADER_SIZE + len(name) + len(frames) + _TRAILER.size
    rest = _FIELDS.pack(len(frames), spool_end, attempt, len(name)) + name + frames + _TRAILER.pack(length)
    return _CHECKSUM.pack(zlib.crc32(rest)) + rest


def forwards(file: BinaryIO, start: int, end: int) -> Iterator[Record]:
    while start < end:
        record = _read(file, start, end)
        yield record
        start = record.end


def backwards(file: BinaryIO, end: int) -> Iterator[Record]:
    while end > 0:
        file.seek(max(0, end - _TRAILER.size))
        record = _read(file, end - int.from_bytes(file.read(_TRAILER.size), "little"), end)
        yield record
        end = record.start


def _read(file: BinaryIO, start: int, limit: int) -> Record:
    file.seek(max(0, start))
    header = file.read(_HEADER_SIZE)
    if start < 0 or len(header) < _HEADER_SIZE:
        raise BrokenRecordError(start)
    length, spool_end, attempt, named = _FIELDS.unpack_from(header, _CHECKSUM.size)
    end = start + _HEADER_SIZE + named + length + _TRAILER.size
    if end > limit or length > _MAX_FRAMES:
        raise BrokenRecordError(start)
    body = file.read(named + length + _TRAILER.size)
    if zlib.crc32(body, zlib.crc32(header[_CHECKSUM.size :])) != _CHECKSUM.unpack_from(header)[0]:
        raise BrokenRecordError(start)
    return Record(attempt, body[:named].decode(), spool_end, body[named : -_TRAILER.size], start, end)
