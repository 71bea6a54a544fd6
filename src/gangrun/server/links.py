"""An agent's control connection, as the writer sees it."""

import asyncio
import logging

import msgspec

from gangrun.model.wire import SILENCE_S, ToAgent

_MAX_BACKLOG = 64 << 20
_WATCH_S = 1.0
_log = logging.getLogger(__name__)


def encode(message: ToAgent) -> bytes:
    return msgspec.msgpack.encode(message)


class Link:
    """Sending only queues, so a slow agent holds up nobody else."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.name = "an unnamed agent"
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._backlog = 0
        self._quiet_s = 0.0
        self._timer = self._loop.call_later(_WATCH_S, self._watch)

    def send(self, data: bytes) -> None:
        if self.closed.done():
            return
        if self._backlog > _MAX_BACKLOG:
            _log.warning("Dropped the connection of %s, which does not read its orders.", self.name)
            self.close()
            return
        self._backlog += len(data)
        self._outbox.put_nowait(data)

    async def next_message(self) -> bytes:
        data = await self._outbox.get()
        self._backlog -= len(data)
        return data

    def heard(self) -> None:
        self._quiet_s = 0.0

    def close(self) -> None:
        self._timer.cancel()
        if not self.closed.done():
            self.closed.set_result(None)

    def _watch(self) -> None:
        # Counts wake-ups, not the clock: however long this process stalls, the agent is charged for one.
        self._quiet_s += _WATCH_S
        if self._quiet_s > SILENCE_S:
            _log.warning("Dropped the connection of %s, silent for %gs.", self.name, SILENCE_S)
            self.close()
        else:
            self._timer = self._loop.call_later(_WATCH_S, self._watch)
