"""Receives the exit notes of the ranks' interpreters, and kills a failed rank whose process stays alive.

`worker.exiting` connects to a socket in the run's folder, and sends `EVENT RANK STATUS`, a newline and a
traceback. A socket keeps unmasked secrets off the disk, and tells the sender's pid even from a container.
"""

import os
import selectors
import signal
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from gangrun.supervisor.log_capture import Spool
from gangrun.supervisor.process_tree import Process, ProcessTree, is_trainer, look_up, pids_from, program_of
from gangrun.supervisor.protocol import ExitNote
from gangrun.supervisor.shared_memory import is_cleaner

SOCKET = "exits.sock"
NOTED = "exit-noted"
"""Once this file exists, each new Python reports its start. `worker.sitecustomize` has the same name."""
WAIT_VARIABLE = "GANG_EXIT_WAIT_S"
DEFAULT_WAIT_S = 15.0
_LONGEST_WAIT_S = 86400.0
_BUSY_BYTES = 4 << 20
_MOST_WAITS = 20
"""A process that wrote `_BUSY_BYTES` during its wait is probably saving, and gets another wait."""
_CREDENTIALS = struct.Struct("iII")
_MOST_SENDERS = 256
_LONGEST_MESSAGE = 8 << 20
_LONGEST_LINE = 600
_LONGEST_TEXT = 64 << 10


class _Note:
    def __init__(self, process: Process, rank: int, status: int, uncaught: bool, text: str) -> None:
        self.process, self.rank, self.status, self.uncaught, self.text = process, rank, status, uncaught, text
        self.at = time.monotonic()
        self.gone_at: float | None = None
        self.killed = False
        self.program, self.waits, self.written = program_of(process), 1, _bytes_written(process)

    def report(self) -> ExitNote:
        return ExitNote(
            status=self.status,
            uncaught=self.uncaught,
            text=self.text,
            at=self.at,
            gone_at=self.gone_at or time.monotonic(),
            killed=self.killed,
        )

    def is_busy(self) -> bool:
        before, self.written = self.written, _bytes_written(self.process)
        return self.written - before >= _BUSY_BYTES


def _bytes_written(root: Process) -> int:
    """By the process and its descendants, to files, pipes and (for some programs) sockets."""
    counters = (process.read("io").split() for pid in pids_from([root.pid]) if (process := look_up(pid)))
    return sum(int(words[words.index(b"wchar:") + 1]) for words in counters if words)


class ExitNotes:
    """The latest note of each rank's own Python. Notes from the rank's helpers are dropped."""

    def __init__(
        self, selector: selectors.BaseSelector, spool: Spool, launched: Callable[[], dict[int, range]]
    ) -> None:
        """`launched` gives the ranks of each launched process, by its pid."""
        self._selector, self._spool, self._launched = selector, spool, launched
        self._inboxes: dict[int, tuple[socket.socket, bytearray]] = {}
        self._latest: dict[int, _Note] = {}
        self._exiting: list[_Note] = []
        self._wait_s = DEFAULT_WAIT_S
        self._run_is_ending = False

    @property
    def waiting(self) -> bool:
        return bool(self._exiting)

    def open(self, env: dict[str, str]) -> None:
        self._read_wait(env.get(WAIT_VARIABLE))
        with suppress(OSError):  # on a full disk, output is the only evidence
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(SOCKET)
            os.chmod(SOCKET, 0o600)
            self._listener.listen(_MOST_SENDERS)
            self._selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def poll(self, *, may_kill: bool) -> None:
        now = time.monotonic()
        for note in self._exiting:
            if note.gone_at or not note.process.alive():
                note.gone_at = now
            elif may_kill and note.status and not note.killed and now - note.at >= note.waits * self._wait_s:
                if program_of(note.process) not in (note.program, ""):
                    self._forget(note)
                elif note.waits < _MOST_WAITS and note.is_busy():
                    note.waits += 1
                else:
                    self._kill(note)
        self._exiting = [note for note in self._exiting if note.gone_at is None]

    def run_is_ending(self) -> None:
        """The supervisor is about to signal every process, so later exit statuses are not evidence."""
        if not self._run_is_ending:
            self._run_is_ending = True
            self.poll(may_kill=False)
            for note in self._exiting:
                note.killed = bool(note.status)

    def of_ranks(self, ranks: range) -> dict[int, ExitNote]:
        """The notes of those ranks, by local rank."""
        self.poll(may_kill=False)
        return {rank - ranks.start: note.report() for rank, note in self._latest.items() if rank in ranks}

    def _read_wait(self, text: str | None) -> None:
        if text is None:
            return
        with suppress(ValueError):
            if 0 <= float(text) <= _LONGEST_WAIT_S:
                self._wait_s = float(text)
                return
        self._spool.add_note(
            f"Warning: {WAIT_VARIABLE} must be a number of seconds from 0 to {_LONGEST_WAIT_S:g}. "
            f"Using {DEFAULT_WAIT_S:g}."
        )

    def _forget(self, note: _Note) -> None:
        """The rank has gone on, in a later command of its shell script or by `exec`."""
        note.gone_at = time.monotonic()
        if self._latest.get(note.rank) is note:
            del self._latest[note.rank]

    def _kill(self, note: _Note) -> None:
        """Kills only this Python and its descendants. A shell script above it decides what follows."""
        note.killed = True
        self._spool.add_note(
            f"Rank {note.rank}'s script failed {note.waits * self._wait_s:g} s ago, but a thread, "
            "a child process or an exit hook keeps its process alive. Killing it. "
            f"To wait longer, set --env {WAIT_VARIABLE}=SECONDS."
        )
        for process in (note.process, *ProcessTree().descendants(note.process.pid)):
            if not is_cleaner(process):
                process.send(signal.SIGKILL)

    def _end_before_unloading(self, process: Process, rank: int) -> None:
        """Sends SIGTERM again, so that a restart does not wait for this Python to unload torch.

        The script's signal handler took the first SIGTERM and has been removed, as Lightning's is.
        """
        if self._run_is_ending and not process.catches(signal.SIGTERM):
            if (note := self._latest.get(rank)) and note.process.pid == process.pid:
                note.killed = True  # The note explains the failure, although the exit status differs.
            process.send(signal.SIGTERM)

    def _accept(self, _: int) -> None:
        with suppress(OSError):
            link, _address = self._listener.accept()
            if len(self._inboxes) >= _MOST_SENDERS:
                link.close()
                return
            link.setblocking(False)
            self._inboxes[link.fileno()] = link, bytearray()
            self._selector.register(link, selectors.EVENT_READ, self._read)

    def _read(self, descriptor: int) -> None:
        link, inbox = self._inboxes[descriptor]
        try:
            data = link.recv(1 << 20)
            inbox += data
            if data and len(inbox) <= _LONGEST_MESSAGE:
                return
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if sender := look_up(_CREDENTIALS.unpack(credentials)[0]):
                self._record(sender, bytes(inbox))
        except BlockingIOError:
            return
        except (OSError, ValueError):
            pass
        del self._inboxes[descriptor]
        self._selector.unregister(link)
        link.close()

    def _record(self, sender: Process, message: bytes) -> None:
        heading, _, text = message.partition(b"\n")
        event, claimed_rank, status = heading.decode().split()
        ranks = next((ranks for pid, ranks in self._launched().items() if is_trainer(sender, pid)), None)
        if ranks is None:
            return
        rank = int(claimed_rank) if int(claimed_rank) in ranks else ranks.start
        if event == "finished":
            self._end_before_unloading(sender, rank)
        elif event == "started":
            if (note := self._latest.get(rank)) and (
                note.process.pid == sender.pid or not note.process.alive()
            ):
                self._forget(note)
        elif event == "uncaught" or not self._run_is_ending:
            lines = self._spool.mask.apply(text).decode(errors="replace").split("\n")
            kept = "\n".join(line[:_LONGEST_LINE] for line in lines)[-_LONGEST_TEXT:]
            self._latest[rank] = _Note(sender, rank, int(status), event == "uncaught", kept)
            self._exiting.append(self._latest[rank])
            with open(NOTED, "wb"):
                pass
