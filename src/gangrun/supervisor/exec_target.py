"""Where a supervisor's commands run: on the node itself, or in the run's container."""

import os
import re
import shlex
import signal
from contextlib import suppress

from gangrun.supervisor import children
from gangrun.supervisor.preforked import PreforkedRanks
from gangrun.supervisor.process_tree import Process, ProcessTree, everyone
from gangrun.supervisor.protocol import Contain, ProcessSpec, ranks_of
from gangrun.supervisor.shared_memory import CLEANER_GRACE_S, is_cleaner
from gangrun.supervisor.waiting_shells import WaitingShells

UNSEEN = -1
"""Used as the pid of a container whose processes the supervisor cannot see or signal."""
RUNTIME_TIMEOUT_S = 60.0
_TERMINAL_OPTIONS = ["--tty", "--detach-keys=ctrl-@,ctrl-^"]
"""The runtimes' usual keys would hold back Ctrl-P, and Docker cannot have none."""
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# A subshell reads, because the first process must reap orphans meanwhile.
INIT_SCRIPT = "trap '' TERM INT HUP QUIT USR1 USR2; echo > \"$1\"; (read -r _); :"
"""The script of a container's first process. It creates the file "$1", and exits when its input closes."""


class ExecTarget:
    """Runs commands on the node itself."""

    container_pid = 0
    starting = False
    """A process has been started, but its pid is not known yet, so it cannot be signalled."""
    is_being_removed = False
    """Only the container's own client is left. The next attempt need not wait while it deletes files."""

    def wrap(
        self, plan: ProcessSpec, *, with_input: bool = False, with_terminal: bool = False
    ) -> ProcessSpec:
        return plan

    def start(self, plan: ProcessSpec, forks: PreforkedRanks | None) -> children.Started:
        return children.start(plan, None, forks)

    def exec_ahead(self, processes: int) -> None:
        """Does the slow part of starting that many processes for ranks."""

    def close_waiting(self) -> None:
        """Ends what `exec_ahead` started and no rank has used."""

    def poll(self) -> bool:
        """Looks for the pids of processes that are starting. Returns whether one was found."""
        return False

    def ended(self, name: str) -> None:
        pass

    def pid_of(self, name: str, pid: int | None) -> int | None:
        """The pid of the job's own process, given the pid of the supervisor's child."""
        return pid

    def processes(self, tree: ProcessTree) -> list[Process]:
        """The job's processes."""
        return tree.descendants(os.getpid())

    def kill_remaining(self, overdue_s: float) -> None:
        """Called until the supervisor has no children. `overdue_s` is negative before the time to kill."""
        for process in self.processes(ProcessTree()) if overdue_s >= 0 else ():
            if not (overdue_s < CLEANER_GRACE_S and self.spares(process)):
                process.send(signal.SIGKILL)

    def spares(self, process: Process) -> bool:
        """Whether the process gets time to end by itself, after the others."""
        return is_cleaner(process)

    def is_empty(self) -> bool:
        """Whether no process of the job is left. Called once no other child of the supervisor is left."""
        return True


class ContainerTarget(ExecTarget):
    """Runs commands on the node until the run's container is up, and from then on only in the container.

    The supervisor's children are clients of Docker or Podman, so it signals the job's processes directly.
    """

    def __init__(self, command: Contain) -> None:
        self._name, self._up_file = command["name"], command["up_file"]
        self._runtime, self._env = command["runtime"], command["env"]
        self._stdin_pipe: int | None = None
        self._container_client: str | None = None
        self._first: Process | None = None
        self._namespace = ""
        self._pending: dict[str, str] = {}
        self._pids: dict[str, int] = {}
        self._waiting = WaitingShells(self._from_outside)

    def wrap(
        self, plan: ProcessSpec, *, with_input: bool = False, with_terminal: bool = False
    ) -> ProcessSpec:
        if self.container_pid:
            script = self._write_script(plan, _new_script_path())
            options = ["--interactive"] * with_input + _TERMINAL_OPTIONS * with_terminal
            argv = [self._runtime, "exec", *options, self._name, "sh", script]
            return {**plan, "argv": argv, "env": self._env, "cwd": "/"}
        return plan

    def start(self, plan: ProcessSpec, forks: PreforkedRanks | None) -> children.Started:
        if plan.get("holds") and not self.container_pid:
            self._close_stdin_pipe()
            reading, self._stdin_pipe = os.pipe()
            self._container_client, self.starting = plan["name"], True
            return children.start(plan, reading)
        if ranks_of(plan) and (client := self._waiting.use(lambda at: self._write_script(plan, at) == at)):
            return client
        return super().start(self.wrap(plan), forks)

    def exec_ahead(self, processes: int) -> None:
        client = ProcessSpec(name="", argv=[self._runtime, "exec", self._name], env=self._env, cwd="/")
        for _ in range(processes):
            self._waiting.add(client, _new_script_path())

    def close_waiting(self) -> None:
        self._waiting.close()

    def poll(self) -> bool:
        found = False
        if self._container_client and not self.container_pid and os.path.exists(self._up_file):
            self._find_container()
            found = True
        for name, script in list(self._pending.items()):
            with suppress(OSError, ValueError), open(self._open(f"{script}.pid", os.O_RDONLY), "rb") as file:
                inner = int(file.read(20) or b"")
                self._pids.update((name, p.pid) for p in self._members() if p.inner_pid() == inner)
                self._remove_script(name)
                found = True
        self.starting = bool(self._pending or (self._container_client and not self.container_pid))
        return found

    def ended(self, name: str) -> None:
        self._remove_script(name)
        self._pids.pop(name, None)
        if name == self._container_client:
            self._container_client = None

    def pid_of(self, name: str, pid: int | None) -> int | None:
        return self._pids.get(name)

    def processes(self, tree: ProcessTree) -> list[Process]:
        if not self.container_pid:
            return [] if self._container_client else super().processes(tree)
        return [process for process in self._members() if not self._has_container_name(process)]

    def kill_remaining(self, overdue_s: float) -> None:
        if self.is_being_removed and overdue_s < RUNTIME_TIMEOUT_S:
            return
        super().kill_remaining(overdue_s)
        tree = ProcessTree()
        clients = tree.descendants(os.getpid())
        # The other clients end first, so that none loses the end of its process's output.
        alone = sum(client.parent == os.getpid() for client in clients) <= bool(self._container_client)
        unused = alone and not self.processes(tree)
        if unused or overdue_s > RUNTIME_TIMEOUT_S / 2:
            self._close_stdin_pipe()
        self.is_being_removed = unused and self._first is not None
        if overdue_s > RUNTIME_TIMEOUT_S:
            for process in (*clients, *self._members()):
                process.send(signal.SIGKILL)

    def spares(self, process: Process) -> bool:
        return False  # a container's shared memory is freed when the container ends

    def is_empty(self) -> bool:
        return self._first is None or not self._first.alive()

    def _write_script(self, plan: ProcessSpec, path: str) -> str:
        """Writes the command and its variables to a script in the container. Returns the path to run.

        Anyone can read the client's command line, and the job's variables must not affect the client.
        """
        env = {name: value for name, value in plan["env"].items() if _SHELL_NAME.fullmatch(name)}
        lines = [
            f"echo $$ > {path}.pid",
            *(f"command export {name}={shlex.quote(value)}" for name, value in env.items()),
            f"cd {shlex.quote(plan['cwd'])} || exit 127",
            f"exec {shlex.join(plan['argv'])}\n",
        ]
        try:
            with open(self._open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
                file.write(os.fsencode("\n".join(lines)))
        except OSError:
            path += ".unwritten"  # half a script must not run, and the runtime says what is wrong
        self._pending[plan["name"]], self.starting = path, True
        return path

    def _open(self, path: str, flags: int) -> int:
        return os.open(self._from_outside(path), flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)

    def _from_outside(self, path: str) -> str:
        if self.is_empty():
            raise ProcessLookupError
        return f"/proc/{self.container_pid}/root{path}"

    def _remove_script(self, name: str) -> None:
        script = self._pending.pop(name, None)
        for path in (script, f"{script}.pid") if script else ():
            with suppress(OSError):
                os.unlink(self._from_outside(path))

    def _find_container(self) -> None:
        self.container_pid = UNSEEN
        for process in everyone():
            with suppress(OSError):
                ours = os.stat(f"/proc/{process.pid}").st_uid == os.geteuid()
                if ours and self._has_container_name(process) and process.inner_pid() == 1:
                    self._namespace = os.readlink(f"/proc/{process.pid}/ns/pid")
                    self._first, self.container_pid = process, process.pid

    def _has_container_name(self, process: Process) -> bool:
        return os.fsencode(self._name) in process.read("cmdline").split(b"\0")

    def _members(self) -> list[Process]:
        found = []
        for process in everyone() if not self.is_empty() else ():
            with suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == self._namespace:
                    found.append(process)
        # Check again, because the kernel reuses the number of a namespace that has ended.
        return [] if self.is_empty() else found

    def _close_stdin_pipe(self) -> None:
        if self._stdin_pipe is not None:
            os.close(self._stdin_pipe)
            self._stdin_pipe = None


def _new_script_path() -> str:
    return f"/dev/shm/gang-{os.urandom(8).hex()}"
