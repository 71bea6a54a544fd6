"""Appending to jobs' logs, each node's output exactly once.

Appends run on the event loop, since they only reach the page cache; waiting for the disk does not. That
is enough for a server that is killed. After a power failure it answers a lower offset, and agents resend.
"""

import asyncio
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from gangrun.keeper import spool
from gangrun.model.errors import GangError
from gangrun.model.wire import LogAck, LogChunk
from gangrun.server.logs import records
from gangrun.server.threads import in_thread
from gangrun.server.watch import Watch
from gangrun.transport.disk import disk_errors, sync, write_file

_RECORD_BYTES = 64 << 10
_BOOKMARK_BYTES = 1 << 20
_REMEMBERED_LOGS = 8192
_log = logging.getLogger(__name__)


class _Bookmark(msgspec.Struct):
    """What the log's first `size` bytes hold, so that a restart need read only the rest."""

    size: int = 0
    offsets: dict[str, int] = {}
    """By `attempt/node`."""


class JobLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._bookmark_path = path.with_suffix(".offsets")
        self._held = _Bookmark()
        self._bookmarked = 0
        self._saving: asyncio.Future[None] | None = None
        with disk_errors(f"read the log {path}"), suppress(FileNotFoundError):
            self._recover()

    @property
    def size(self) -> int:
        return self._held.size

    def offset(self, attempt: int, node: str) -> int:
        return self._held.offsets.get(f"{attempt}/{node}", 0)

    def append(self, attempt: int, node: str, frames: bytes) -> None:
        offset = self.offset(attempt, node)
        data = bytearray()
        for piece in _pieces(frames):
            offset += len(piece)
            data += records.encode(attempt, node, offset, piece)
        with disk_errors(f"write the server's log file {self.path}"):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                written = 0
                while written < len(data):
                    written += os.pwrite(descriptor, memoryview(data)[written:], self.size + written)
            except OSError:
                os.ftruncate(descriptor, self.size)
                raise
            finally:
                os.close(descriptor)
        self._held.size += len(data)
        self._held.offsets[f"{attempt}/{node}"] = offset
        if self.size - self._bookmarked >= _BOOKMARK_BYTES and (self._saving is None or self._saving.done()):
            self._bookmarked = self.size
            self._saving = in_thread(self._save_bookmark, msgspec.json.encode(self._held))

    def make_durable(self) -> None:
        with disk_errors(f"write the server's log file {self.path}"):
            sync(self.path)
            sync(self.path.parent)

    def _save_bookmark(self, bookmark: bytes) -> None:
        with suppress(OSError):  # It only saves time.
            sync(self.path)
            write_file(self._bookmark_path, bookmark)

    def _recover(self) -> None:
        with self.path.open("r+b") as file:
            length = os.fstat(file.fileno()).st_size
            with suppress(FileNotFoundError, ValueError):
                bookmark = msgspec.json.decode(self._bookmark_path.read_bytes(), type=_Bookmark)
                if bookmark.size <= length:
                    self._held, self._bookmarked = bookmark, bookmark.size
                else:
                    self._bookmark_path.unlink()
            try:
                for record in records.forwards(file, self.size, length):
                    self._held.offsets[f"{record.attempt}/{record.node}"] = record.spool_end
                    self._held.size = record.end
            except records.BrokenRecordError:
                _log.warning("Cut %d bytes of an unfinished write from %s.", length - self.size, self.path)
                file.truncate(self.size)


class Logs:
    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, exist_ok=True)
        self.watch = Watch()
        """By job: woken when its log grows, and when it ends."""
        self._root = root
        self._recent: OrderedDict[tuple[str, str], JobLog] = OrderedDict()

    def of(self, job: str, uid: str) -> JobLog:
        """Do not append to it after an `await`: by then it may have been forgotten and opened afresh."""
        if (job, uid) not in self._recent:
            self._recent[job, uid] = JobLog(self._root / f"{job}-{uid}.log")
            if len(self._recent) > _REMEMBERED_LOGS:
                self._recent.popitem(last=False)
        self._recent.move_to_end((job, uid))
        return self._recent[job, uid]

    async def take(self, chunk: LogChunk) -> LogAck:
        run, offset = chunk.run, chunk.offset
        try:
            log = self.of(run.job, run.uid)
            offset = log.offset(run.attempt, chunk.node)
            if chunk.offset == offset and (whole := spool.whole_length(chunk.frames)):
                log.append(run.attempt, chunk.node, chunk.frames[:whole])
                offset += whole
                self.watch.wake(run.job)
            if chunk.last and offset:
                await in_thread(log.make_durable)
        except GangError as error:
            return LogAck(run, offset, str(error))
        return LogAck(run, offset)

    def note(self, job: str, uid: str, attempt: int, text: str) -> None:
        frame = spool.frame(time.time(), spool.NO_RANK, spool.NOTE, f"{text}\n".encode(errors="replace"))
        try:
            self.of(job, uid).append(attempt, "", frame)
        except GangError as error:
            _log.warning("%s Job %s's log lacks the note %r.", error, job, text)
        self.watch.wake(job)


def _pieces(frames: bytes) -> Iterator[bytes]:
    """Cuts between frames, because a page of the log is made of whole records."""
    start = end = 0
    while len(frames) - start > _RECORD_BYTES:
        while end - start < _RECORD_BYTES:
            end += spool.HEADER.size + spool.HEADER.unpack_from(frames, end)[0]
        yield frames[start:end]
        start = end
    if start < len(frames):
        yield frames[start:]
