"""The processes that a supervisor starts itself, and how they ended."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gangrun.supervisor import log_format
from gangrun.supervisor.log_capture import ITSELF, Spool, Stream, TailBuffer
from gangrun.supervisor.log_demux import TaggedStream
from gangrun.supervisor.oom import Evidence, OomWatch
from gangrun.supervisor.preforked import PreforkedRanks
from gangrun.supervisor.protocol import Ending, ExitNote, ProcessSpec, Tail, ranks_of

CANNOT_RUN = 127
_KILLED_PID = re.compile(rb"\b(\d+) Killed\b|exitcode\s*: -9\)? (?:local_rank: \d+ )?\(pid: (\d+)\)")
"""Matches the messages of bash and torchrun about a child that got SIGKILL."""


def start_process(
    plan: ProcessSpec, stdin: int, out: int, err: int, *, before: Callable[[], None] | None = None
) -> subprocess.Popen[bytes] | None:
    """If the program cannot start, writes the reason to `err` and returns None."""
    argv, env, cwd = plan["argv"], plan["env"], plan["cwd"]
    try:
        return subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=stdin,
            stdout=out,
            stderr=err,
            start_new_session=True,
            preexec_fn=before,
        )
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        os.write(err, os.fsencode(f"Cannot run {argv[0][:500]}: {reason}\n"))
        return None


class Started(NamedTuple):
    """A process whose output goes to pipes."""

    pid: int | None
    """None if it could not start."""
    outputs: list[int]
    """The descriptors from which to read its standard output and error."""
    process: subprocess.Popen[bytes] | None
    """Keep it, or its finalizer could reap the child before the supervisor does. None for a fork."""


def start(plan: ProcessSpec, stdin: int | None, forks: PreforkedRanks | None = None) -> Started:
    """Uses one of the `forks` if it can. Closes `stdin`."""
    (out, out_writing), (err, err_writing) = os.pipe(), os.pipe()
    try:
        if pid := forks.start(plan, [out_writing, err_writing]) if forks else None:
            return Started(pid, [out, err], None)
        process = start_process(
            plan, subprocess.DEVNULL if stdin is None else stdin, out_writing, err_writing
        )
        return Started(process.pid if process else None, [out, err], process)
    finally:
        os.close(out_writing)
        os.close(err_writing)
        if stdin is not None:
            os.close(stdin)


class Child:
    """A process that the supervisor started, with its output streams."""

    def __init__(self, plan: ProcessSpec, spool: Spool, started: Started) -> None:
        self.name = plan["name"]
        self.rank, self.ranks = ranks_of(plan).start, len(ranks_of(plan))
        self._quiet = plan.get("quiet", False)
        self.pid, self._process = started.pid, started.process
        self.warm = started.pid is not None and started.process is None
        self.ending: Ending | None = None
        self.has_stubs = False
        self._tails: dict[int, TailBuffer] = {}
        self.streams: dict[int, Stream | TaggedStream] = {}
        """The output streams, by the descriptor to read from."""
        for kind, descriptor in zip((log_format.STDOUT, log_format.STDERR), started.outputs, strict=True):
            os.set_blocking(descriptor, False)
            stream_of = partial(Stream, None if self._quiet else spool, kind, self.rank, self._tails)
            self.streams[descriptor] = (
                TaggedStream(self.ranks, stream_of) if self.ranks > 1 else stream_of(ITSELF)
            )

    def record_end(
        self, code: int, *, by_keeper: bool, oom: OomWatch, pids: set[int], notes: dict[int, ExitNote]
    ) -> None:
        """`code` is negative for a signal. `pids` are the job's recent processes."""
        for stream in self.streams.values():
            stream.flush()
        if self._process is not None:
            self._process.returncode = code
        tails = {
            local_rank: Tail(
                text=tail.text.decode(errors="replace"), traceback_at=tail.traceback_at, went_on=tail.went_on
            )
            for local_rank, tail in self._tails.items()
            if code or self._quiet or (self.ranks and tail.ends_near_traceback) or notes
        }
        # Check after any failure, because a launcher or a shell hides its child's status.
        evidence = self._oom_evidence(code, oom, pids) if code else "none"
        self.ending = {
            "rank": self.rank,
            "ranks": self.ranks,
            "code": code,
            "at": time.monotonic(),
            "by_keeper": by_keeper,
            "oom": evidence != "none",
            "oom_is_certain": evidence == "job",
            "tails": tails,
            "notes": notes,
        }

    def _oom_evidence(self, code: int, oom: OomWatch, pids: set[int]) -> Evidence:
        if self.has_stubs:  # The pids that are known here are the stubs', and not the killed process's.
            return oom.evidence(pids, complete=False)
        printed = self._tails.get(ITSELF, TailBuffer()).text
        named = {int(shell or launcher) for shell, launcher in _KILLED_PID.findall(printed)}
        if code == -signal.SIGKILL and self.pid:
            return oom.evidence({self.pid}, complete=True)
        return oom.evidence(named or pids, complete=bool(named))
