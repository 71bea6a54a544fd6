"""Whether the kernel killed one of this job's processes for lack of memory."""

import os
import re
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

Evidence = Literal["none", "machine", "job"]
"""How closely a recent out-of-memory kill can be tied to the job."""
_RECENT_S = 10.0
_JOB_RECENT_S = 45.0
"""Evidence about the job is valid for longer: a launcher may take 30 s to stop its other workers."""
_FIRST_PID_NAMESPACE = "pid:[4026531836]"
"""The kernel's log gives pids as this namespace sees them."""
_VICTIM = re.compile(rb"Killed process (\d+)")
_COUNT = re.compile(rb"^oom_kill (\d+)", re.MULTILINE)
_JOBS_PARENTS = ("gangrun", "gangrun-jobs.scope")
"""`agent.isolation.cgroups` makes each job's own group below one of these."""


class _Counter:
    """A file in which the kernel counts its out-of-memory kills."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._count = self._read()
        self._rose_at: float | None = None

    @property
    def exists(self) -> bool:
        return self._count is not None

    def rose_within(self, span_s: float) -> bool:
        count = self._read()
        if count is not None and self._count is not None and count > self._count:
            self._count, self._rose_at = count, time.monotonic()
        return self._rose_at is not None and time.monotonic() - self._rose_at < span_s

    def _read(self) -> int | None:
        with suppress(OSError), open(self.path, "rb") as file:
            if found := _COUNT.search(file.read()):
                return int(found[1])
        return None


class OomWatch:
    """Finds out-of-memory kills in the job's cgroup, the kernel's log or the machine's counter, in order."""

    def __init__(self) -> None:
        self._machine = _Counter("/proc/vmstat")
        self._own_file = _counter_file("self")
        is_jobs = os.path.basename(os.path.dirname(os.path.dirname(self._own_file))) in _JOBS_PARENTS
        self._job = _Counter(self._own_file if is_jobs else "")
        self._log = _open_kernel_log()
        self._victims: deque[tuple[float, int]] = deque(maxlen=1024)

    def watch_container(self, pid: int) -> None:
        if (path := _counter_file(str(pid))) != self._own_file:
            self._job = _Counter(path)

    def forget(self) -> None:
        """Kills until now are no evidence."""
        self._job, self._machine = _Counter(self._job.path), _Counter(self._machine.path)
        self._read_log()
        self._victims.clear()

    def sample(self) -> None:
        self._job.rose_within(_RECENT_S)
        if self._machine.rose_within(_RECENT_S):
            self._read_log()

    def evidence(self, pids: Collection[int], *, complete: bool) -> Evidence:
        """`pids` are the job's recent processes; `complete`, if the one that died is surely among them."""
        if self._job.rose_within(_JOB_RECENT_S):
            return "job"
        if self._job.exists or not self._machine.rose_within(_JOB_RECENT_S):
            return "none"
        self._read_log()
        victims = {pid for at, pid in self._victims if time.monotonic() - at < _JOB_RECENT_S}
        if not victims.isdisjoint(pids):
            return "job"
        return "machine" if self._machine.rose_within(_RECENT_S) and not (victims and complete) else "none"

    def _read_log(self) -> None:
        while self._log is not None:
            try:
                record = os.read(self._log, 8192)
            except BrokenPipeError:  # the kernel has overwritten unread records
                continue
            except OSError:
                return
            if not record:
                return
            if found := _VICTIM.search(record):
                self._victims.append((time.monotonic(), int(found[1])))


def _open_kernel_log() -> int | None:
    """Most systems let only root read the kernel's log."""
    with suppress(OSError):
        if os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE:
            descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(descriptor, 0, os.SEEK_END)
            return descriptor
    return None


def _counter_file(pid: str) -> str:
    """The file with the kill counter of the process's memory cgroup, at the usual mount point."""
    try:
        with open(f"/proc/{pid}/cgroup", errors="replace") as file:
            rows = [line.rstrip("\n").split(":", 2) for line in file]
    except OSError:
        return ""
    paths = {controller: path for _, controllers, path in rows for controller in controllers.split(",")}
    if "memory" in paths:
        return f"/sys/fs/cgroup/memory{paths['memory']}/memory.oom_control"
    return f"/sys/fs/cgroup{paths['']}/memory.events" if "" in paths else ""
