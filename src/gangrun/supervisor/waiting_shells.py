"""Shells that wait in the next attempt's container to become its ranks.

A runtime's `exec` takes longer than all the rest of a warm start, so it runs during the attempt before.
A shell waits on a FIFO and not on its input, because Podman's `exec --interactive` can lose output.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from gangrun.supervisor.children import Started, start
from gangrun.supervisor.process_tree import look_up
from gangrun.supervisor.protocol import ProcessSpec

_WAIT = 'read -r _ < "$1.go" && . "$1"'


class WaitingShells:
    """Each shell runs its script when it reads a line, and exits if its FIFO closes with none."""

    def __init__(self, from_outside: Callable[[str], str]) -> None:
        """`from_outside` gives the path by which the supervisor reaches a file of the container."""
        self._from_outside = from_outside
        self._clients: dict[str, Started] = {}
        """By the path of the shell's script."""

    def add(self, client: ProcessSpec, script: str) -> None:
        """`client` is the runtime's command, up to the container's name."""
        with suppress(OSError):  # The rank then starts in the usual way.
            os.mkfifo(self._from_outside(f"{script}.go"), 0o600)
            argv = [*client["argv"], "sh", "-c", _WAIT, "sh", script]
            self._clients[script] = start({**client, "argv": argv}, None)

    def use(self, write_script: Callable[[str], bool]) -> Started | None:
        """Returns the client of the shell that runs the script. None if no shell is ready."""
        for script, client in self._clients.items():
            with suppress(OSError), open(self._open_fifo(script), "wb", buffering=0) as fifo:
                if _can_run(client) and write_script(script):
                    fifo.write(b"\n")
                    return self._clients.pop(script)
        return None

    def close(self) -> None:
        """Makes the unused shells exit. One that is not ready ends with the container."""
        while self._clients:
            script, client = self._clients.popitem()
            with suppress(OSError):
                os.close(self._open_fifo(script))
            for descriptor in client.outputs:
                os.close(descriptor)

    def _open_fifo(self, script: str) -> int:
        """Raises unless the shell is waiting, and so if it was killed, is frozen or has not started yet."""
        path = self._from_outside(f"{script}.go")
        descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        with suppress(OSError):
            os.unlink(path)
        return descriptor


def _can_run(client: Started) -> bool:
    process = look_up(client.pid) if client.pid else None
    return process is not None and process.parent == os.getpid() and process.state not in "TtZ"
