"""The format of a node's output on disk, which the server stores as it is.

A spool is a sequence of frames. A frame holds whole lines from one stream, each ending in a newline.
"""

import fcntl
import os
import struct
from collections.abc import Iterator

HEADER = struct.Struct("<IdiB")
"""Length of the lines, the node's wall clock, rank, stream."""

STDOUT, STDERR, NOTE = 1, 2, 3
NO_RANK = -1


def frame(time: float, rank: int, stream: int, lines: bytes) -> bytes:
    return HEADER.pack(len(lines), time, rank, stream) + lines


def whole_length(data: bytes) -> int:
    """How many leading bytes are whole frames."""
    end = 0
    while end + HEADER.size <= len(data):
        following: int = end + HEADER.size + HEADER.unpack_from(data, end)[0]
        if following > len(data):
            break
        end = following
    return end


def frames(data: bytes) -> Iterator[tuple[float, int, int, bytes]]:
    """Time, rank, stream and lines of each frame."""
    position = 0
    while position + HEADER.size <= len(data):
        length, time, rank, stream = HEADER.unpack_from(data, position)
        position += HEADER.size + length
        yield time, rank, stream, data[position - length : position]


def append(descriptor: int, data: bytes) -> None:
    """All of it or, raising OSError, none. The keeper and the agent both write, so they take turns."""
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        try:
            view = memoryview(data)
            while view:
                view = view[os.write(descriptor, view) :]
        except OSError:
            os.ftruncate(descriptor, size)
            raise
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
