"""Processes that a zygote forked for this supervisor. Each is its child, and waits for a `ProcessSpec`."""

import json
import os
import socket

from gangrun.supervisor.process_tree import child_can_run
from gangrun.supervisor.protocol import ProcessSpec

_FORKS, _STUB_SERVER = "GANG_WARM_FORKS", "GANG_WARM_STUBS"
_TIMEOUT_S = 5.0


class PreforkedRanks:
    """The forks that wait to become this run's ranks, or the one that serves its stubs."""

    def __init__(self) -> None:
        self._waiting, self._stub_servers = (
            [(pid, socket.socket(fileno=link)) for pid, link in json.loads(os.environ.get(name, "[]"))]
            for name in (_FORKS, _STUB_SERVER)
        )

    def are_ready(self) -> bool:
        """Whether there are forks, and none was killed or frozen while it waited."""
        forks = [*self._waiting, *self._stub_servers]
        return bool(forks) and all(child_can_run(pid) for pid, _ in forks)

    def start(self, plan: ProcessSpec, outputs: list[int]) -> int | None:
        """Returns the pid, or None if no live fork is left."""
        while self._waiting:
            pid, link = self._waiting.pop(0)
            data = json.dumps(plan).encode()
            with link:
                try:
                    link.settimeout(_TIMEOUT_S)
                    sent = socket.send_fds(link, [data], outputs)
                    if sent < len(data):
                        link.sendall(data[sent:])
                    return int(pid)
                except OSError:
                    continue
        return None

    def close(self) -> None:
        """Makes the unused forks exit."""
        while self._waiting:
            self._waiting.pop()[1].close()

    def stop_serving(self) -> None:
        """Makes the stub server exit once its warm processes have ended."""
        while self._stub_servers:
            self._stub_servers.pop()[1].close()
