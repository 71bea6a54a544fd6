"""Shells that wait in the next attempt's container to become its ranks.

A runtime's `exec` takes longer than all the rest of a warm start, so it runs during the attempt before.
A shell waits on a FIFO and not on its input, because Podman's `exec --interactive` can lose output.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from gangrun.supervisor.children import Started, start
from gangrun.supervisor.process_tree import child_can_run, look_up_child
from gangrun.supervisor.protocol import ProcessSpec

_WAIT = 'read -r _ 2> /dev/null < "$1.go" && . "$1"'
"""Silent if the FIFO is gone, because nothing reads the client's output by then."""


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
            with suppress(OSError), open(self._open_fifo(script, os.O_WRONLY), "wb", buffering=0) as fifo:
                if child_can_run(client.pid) and write_script(script):
                    fifo.write(b"\n")
                    return self._clients.pop(script)
        return None

    def close(self) -> None:
        """Makes the unused shells exit, also those that are not waiting yet."""
        while self._clients:
            script, client = self._clients.popitem()
            with suppress(OSError):
                os.close(self._open_fifo(script, os.O_RDWR))
            if process := look_up_child(client.pid):
                process.send(signal.SIGCONT)  # The run's end would wait for a frozen client.
            for descriptor in client.outputs:
                os.close(descriptor)

    def _open_fifo(self, script: str, mode: int) -> int:
        """Also deletes it. With O_WRONLY, raises if the shell was killed, is frozen or has not started."""
        path = self._from_outside(f"{script}.go")
        descriptor = os.open(path, mode | os.O_NONBLOCK | os.O_NOFOLLOW)
        with suppress(OSError):
            os.unlink(path)
        return descriptor
