"""Loading without slowing the training, in ways that can be undone: ranks inherit the parent's priority."""

from __future__ import annotations

import os
import resource
import select
import socket
import time

_LOWEST = 19
_SLICE_S = 0.01
_REST_FACTOR = 3


class Background:
    """Ends early when the agent says anything: a restart is waiting, or the agent has gone."""

    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._usual = os.getpriority(os.PRIO_PROCESS, 0)
        self._niced = _may_return_to(self._usual)
        self._ended = False
        self._mark = self._usage()
        if self._niced:
            os.setpriority(os.PRIO_PROCESS, 0, _LOWEST)
        _set_session_nice(_LOWEST)

    def pause(self) -> None:
        """Where `nice` would be for good, it rests instead whenever something else has wanted its core."""
        ran_s, displaced = (now - then for now, then in zip(self._usage(), self._mark))
        if ran_s < _SLICE_S:
            return
        rest_s = _REST_FACTOR * ran_s if displaced and not (self._niced or self._ended) else 0
        waiting = select.poll()
        waiting.register(self._agent, select.POLLIN)
        if waiting.poll(1000 * rest_s):
            if not self._agent.recv(1024):
                os._exit(0)
            self.end()
        self._mark = self._usage()

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            os.setpriority(os.PRIO_PROCESS, 0, self._usual)
            _set_session_nice(0)

    @staticmethod
    def _usage() -> tuple[float, int]:
        return time.thread_time(), resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw


def _may_return_to(nice: int) -> bool:
    limit = resource.getrlimit(resource.RLIMIT_NICE)[0]
    if limit == resource.RLIM_INFINITY or 20 - limit <= nice:
        return True
    # Being root says nothing in a container, so it is tried.
    try:
        os.setpriority(os.PRIO_PROCESS, 0, nice - 1)
    except PermissionError:
        return False
    return nice > -20


def _set_session_nice(nice: int) -> None:
    """Where Linux shares CPUs among sessions, only this counts. Each rank begins a session of its own."""
    for _ in range(10):
        try:
            with open("/proc/self/autogroup", "wb", buffering=0) as file:
                file.write(b"%d" % nice)
            return
        except BlockingIOError:  # accounts other than root share ten changes a second
            time.sleep(0.1)
        except OSError:
            return
