"""Lowering a warm parent's priority, in ways that can be undone: its ranks inherit it.

The agent does both, because on busy CPUs the parent would hardly get to run again.
"""

import asyncio
import os
import resource
from contextlib import suppress

from gangrun.agent.acting import acting
from gangrun.worker.warm.pacing import LOWEST_PRIORITY

_PATIENCE_S = 20.0
_RETRY_S = 0.1


class LowPriority:
    """Lasts until `end`, or until the patience is spent. `close` must come before the process is reaped."""

    def __init__(self, pid: int) -> None:
        self._pid, self._usual = pid, os.getpriority(os.PRIO_PROCESS, 0)
        self._ended = False
        self._retry: asyncio.TimerHandle | None = None
        self._deadline = asyncio.get_running_loop().call_later(_PATIENCE_S, self.end)
        with suppress(OSError):
            if 20 - self._usual > resource.getrlimit(resource.RLIMIT_NICE)[0] >= 0:
                # Being root says nothing in a container, so the way back is tried first.
                os.setpriority(os.PRIO_PROCESS, pid, self._usual - 1)
            os.setpriority(os.PRIO_PROCESS, pid, LOWEST_PRIORITY)
        self._set_session(LOWEST_PRIORITY)

    def end(self) -> None:
        if not self._ended:
            self.close()
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._pid, self._usual)
            self._set_session(0)

    def close(self) -> None:
        self._ended = True
        self._deadline.cancel()
        if self._retry:
            self._retry.cancel()

    def _set_session(self, nice: int) -> None:
        """Where Linux shares CPUs among sessions, only this counts. Each rank begins a session of its own."""
        try:
            with acting(None), open(f"/proc/{self._pid}/autogroup", "wb", buffering=0) as file:
                file.write(b"%d" % nice)
        except BlockingIOError:  # accounts other than root share ten changes a second
            self._retry = asyncio.get_running_loop().call_later(_RETRY_S, self._set_session, nice)
        except OSError:
            pass
