"""Finding and signalling a job's processes, and no others."""

import os
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

STACK_SIGNAL = getattr(signal, "SIGRTMIN", 34) + 11

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "csh", "tcsh"}
_PASS_THROUGH = {"env", "time", "timeout", "nice", "stdbuf", "sudo", "make", "uv", "xargs", "flock", "script"}
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate.commands.launch", "deepspeed", "deepspeed.launcher.launch"),
    *("conda", "mamba", "micromamba", "poetry", "pdm", "hatch", "pixi"),
    *("accelerate-launch", "gang-mpi", "gang-sbatch", "trl"),
}
_MPIRUNS = {"orterun", "prterun", "prte", "mpiexec.hydra"}
"""Never sent the stop signal below an MPI rank wrapper: they would kill the ranks with no grace period."""
_STUB, _STUB_SERVER = "warm:", "gang stubs"
"""Process names. A stub's ends with the pid of its warm process, which is the stub server's child."""


class Process(NamedTuple):
    """A process, as /proc showed it at one moment."""

    pid: int
    parent: int
    state: str
    born: int
    """The start time. Together with the pid, it identifies the process even after the pid is reused."""
    name: str = ""

    @property
    def is_stub(self) -> bool:
        return self.name.startswith(_STUB)

    @property
    def is_frozen(self) -> bool:
        """Stopped by a signal or a debugger."""
        return self.state in "Tt"

    def inner_pid(self) -> int | None:
        """The pid inside the process's own container."""
        pids = re.search(rb"NSpid:(.*)", self.read("status"))
        return int(pids[1].split()[-1]) if pids else None

    def read(self, name: str) -> bytes:
        try:
            with open(f"/proc/{self.pid}/{name}", "rb") as file:
                return file.read()
        except OSError:
            return b""

    def variable(self, name: str) -> str | None:
        _, found, rest = (b"\0" + self.read("environ")).partition(f"\0{name}=".encode())
        return os.fsdecode(rest.partition(b"\0")[0]) if found else None

    def claimed_rank(self) -> str:
        """A job with no rank variables has only `GANG_RANK`."""
        return self.variable("RANK") or self.variable("GANG_RANK") or ""

    def catches(self, signum: int) -> bool:
        mask = re.search(rb"SigCgt:\s*([0-9a-f]+)", self.read("status"))
        return mask is not None and bool(int(mask[1], 16) >> (signum - 1) & 1)

    def alive(self) -> bool:
        now = look_up(self.pid)
        return now is not None and now.born == self.born and now.state != "Z"

    def send(self, signum: int) -> bool:
        """Signals this process, and never a later one that has the same pid."""
        try:
            descriptor = os.pidfd_open(self.pid)
        except ProcessLookupError:
            return False
        except (OSError, AttributeError):
            descriptor = None  # an old kernel, a sandbox, or a Python built without it
        try:
            now = look_up(self.pid)
            if now is None or now.born != self.born:
                return False
            if descriptor is None:
                os.kill(self.pid, signum)
            else:
                signal.pidfd_send_signal(descriptor, signum)
            return True
        except (ProcessLookupError, PermissionError):
            return False
        finally:
            if descriptor is not None:
                os.close(descriptor)


def look_up(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b")")
        fields, name = tail.split(), os.fsdecode(head.partition(b"(")[2])
        return Process(pid, int(fields[1]), fields[0].decode(), int(fields[19]), name)
    except (OSError, IndexError):
        return None


def look_up_child(pid: int | None) -> Process | None:
    """None unless the pid still belongs to a child of this process."""
    process = look_up(pid) if pid else None
    return process if process and process.parent == os.getpid() else None


def child_can_run(pid: int | None) -> bool:
    """Whether a child of this process has neither ended nor been frozen."""
    process = look_up_child(pid)
    return process is not None and process.state != "Z" and not process.is_frozen


def everyone() -> Iterator[Process]:
    for name in os.listdir("/proc"):
        if name.isdigit() and (process := look_up(int(name))):
            yield process


class ProcessTree:
    """The process tree at one moment. A warm process counts as its stub's child too."""

    def __init__(self) -> None:
        self._by_pid = {process.pid: process for process in everyone()}
        self._children: dict[int, list[Process]] = {}
        for process in self._by_pid.values():
            self._children.setdefault(process.parent, []).append(process)

    def descendants(self, pid: int) -> list[Process]:
        found, seen = [], {pid}
        waiting = self._below(pid)
        for process in waiting:
            if process.pid not in seen:
                seen.add(process.pid)
                found.append(process)
                waiting += self._below(process.pid)
        return found

    def _below(self, pid: int) -> list[Process]:
        children, stub = list(self._children.get(pid, ())), self._by_pid.get(pid)
        if stub is None or not stub.is_stub or (run := stub.variable("GANG_RUN_DIR")) is None:
            return children
        servers = (p for p in self._by_pid.values() if p.name == _STUB_SERVER)
        return children + [
            warm
            for server in servers
            if server.variable("GANG_RUN_DIR") == run
            for warm in self._children.get(server.pid, ())
            if warm.born >= stub.born and stub.name == f"{_STUB}{warm.inner_pid() or warm.pid}"
        ]

    def trainers(self, root: int) -> list[Process]:
        """The processes that do a rank's work: below any shells and launchers, above any data loaders.

        If Python is among them, only Python, so that a `tee` or a shell's later steps are left alone.
        """
        line = [self._by_pid[root]] if root in self._by_pid else []
        under_mpi = any(process.variable("GANG_MPI_DIR") for process in line)
        for process in line:
            if _wraps(process):
                below = [child for child in self._below(process.pid) if child not in line]
                line += [child for child in below if not (under_mpi and program_of(child) in _MPIRUNS)]
        return [process for process in line if _is_python(process) and not _wraps(process)] or line


def is_trainer(process: Process, root: int) -> bool:
    """Whether the process is `root` or below it, with nothing but shells and launchers between."""
    if _wraps(process):
        return False
    pid = process.pid
    while process.pid != root:
        parent = look_up(process.parent)
        if parent is not None and parent.name == _STUB_SERVER:
            return any(trainer.pid == pid for trainer in ProcessTree().trainers(root))
        if parent is None or not _wraps(parent):
            return False
        process = parent
    return True


def pids_from(roots: Iterable[int]) -> set[int]:
    """The roots and their descendants. Cheaper than `ProcessTree`, but misses children of other threads."""
    found = list(roots)
    for pid in found:
        with suppress(OSError), open(f"/proc/{pid}/task/{pid}/children", "rb") as file:
            found += map(int, file.read().split())
    return set(found)


def folder_is_deleted(pid: int) -> bool:
    """Checks the process's working folder. Network file systems can show either sign alone by mistake."""
    link = f"/proc/{pid}/cwd"
    try:
        return os.stat(link).st_nlink == 0 and os.readlink(link).endswith(" (deleted)")
    except OSError:
        return False


def program_of(process: Process) -> str:
    with suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe"))
    return ""


def _is_python(process: Process) -> bool:
    return program_of(process).startswith(("python", "pypy"))


def _wraps(process: Process) -> bool:
    if process.is_stub:
        return True
    words = [os.fsdecode(word) for word in process.read("cmdline").split(b"\0")]
    if _is_python(process):
        target = next((word for word in words[1:] if not word.startswith("-")), "")
        return os.path.basename(target) in _LAUNCHERS
    names = {program_of(process), os.path.basename(words[0]).lstrip("-")}
    return not names.isdisjoint(_SHELLS | _PASS_THROUGH | _LAUNCHERS)
