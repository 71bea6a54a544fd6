"""The processes that a keeper starts itself, and how they ended."""

import os
import subprocess
import time
from functools import partial
from typing import Any

from gangrun.keeper import spool
from gangrun.keeper.forks import Forks
from gangrun.keeper.output import ITSELF, Spool, Stream, Tail
from gangrun.keeper.tagged import TaggedStream

OOM_SAMPLE_S = 5.0


class OomWatch:
    """The kernel only counts its out-of-memory kills. A SIGKILL is one if the count rose just before."""

    def __init__(self) -> None:
        self._earlier = self._latest = self._count()
        self._sampled_at = time.monotonic()

    def sample(self) -> None:
        if time.monotonic() - self._sampled_at >= OOM_SAMPLE_S:
            self._earlier, self._latest, self._sampled_at = self._latest, self._count(), time.monotonic()

    def struck_lately(self) -> bool:
        return self._count() > self._earlier

    @staticmethod
    def _count() -> int:
        try:
            with open("/proc/vmstat", "rb", buffering=0) as file:
                return int(file.read().partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)
        except OSError:
            return 0


class Child:
    def __init__(self, plan: dict[str, Any], sink: Spool, forks: Forks | None = None) -> None:
        self.name: str = plan["name"]
        self.rank: int = plan["rank"]
        self.ranks: int = plan["ranks"]
        self.pid: int | None = None
        self._quiet: bool = plan.get("quiet", False)
        self.ending: dict[str, Any] | None = None
        self._tails: dict[int, Tail] = {}
        self.streams: dict[int, Stream | TaggedStream] = {}
        """By the descriptor to read from."""
        write_ends = []
        for kind in (spool.STDOUT, spool.STDERR):
            read_end, write_end = os.pipe()
            os.set_blocking(read_end, False)
            stream_of = partial(Stream, None if self._quiet else sink, kind, self.rank, self._tails)
            self.streams[read_end] = (
                TaggedStream(self.ranks, stream_of) if self.ranks > 1 else stream_of(ITSELF)
            )
            write_ends.append(write_end)
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self.pid = forks.start(plan, write_ends) if forks else None
            self.warm = self.pid is not None
            if self.warm:
                return
            # Kept, or its finalizer would reap the child behind the keeper's back.
            self._process = subprocess.Popen(
                plan["argv"],
                env=plan["env"],
                cwd=plan["cwd"],
                stdin=plan.get("stdin", subprocess.DEVNULL),
                stdout=write_ends[0],
                stderr=write_ends[1],
                start_new_session=True,
            )
            self.pid = self._process.pid
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            os.write(write_ends[1], os.fsencode(f"Cannot run {plan['argv'][0]}: {reason}\n"))
        finally:
            for write_end in write_ends:
                os.close(write_end)
            if "stdin" in plan:
                os.close(plan["stdin"])

    def record_end(self, code: int, *, by_keeper: bool, oom: OomWatch) -> None:
        """`code` is negative for a signal."""
        for stream in self.streams.values():
            stream.flush()
        if self._process is not None:
            self._process.returncode = code
        tails = {
            str(local_rank): {"text": tail.text.decode(errors="replace"), "traceback_at": tail.traceback_at}
            for local_rank, tail in self._tails.items()
        }
        self.ending = {
            "rank": self.rank,
            "ranks": self.ranks,
            "code": code,
            "at": time.monotonic(),
            "by_keeper": by_keeper,
            "oom": code != 0 and oom.struck_lately(),  # any status: a launcher hides its worker's
            "tails": tails if code or self._quiet else {},
        }
