"""The agent's side of a supervisor."""

import asyncio
import base64
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

import gangrun
from gangrun.agent.blocking import in_thread
from gangrun.agent.isolation import impersonation
from gangrun.agent.process.fork_server_client import ForkServerClient
from gangrun.agent.websocket import short_path
from gangrun.model.errors import GangError
from gangrun.supervisor import process_tree
from gangrun.supervisor.log_capture import ITSELF
from gangrun.supervisor.protocol import Command, ExitNote, StacksReply, Status, Tail
from gangrun.supervisor.protocol import ProcessSpec as ProcessSpec
from gangrun.supervisor.shared_memory import CLEANER_GRACE_S, is_cleaner

log = logging.getLogger(__name__)
MARKER = "GANG_RUN_DIR"
"""Every process of a run inherits this variable, so they can be found even if the supervisor is killed."""
_BOOT = (
    "import sys; sys.path.append(sys.argv[2]); from gangrun.supervisor.{} import main; main()  # gang keeper"
)
_LONGEST_STATUS = 1 << 27
HOME = str(Path(gangrun.__file__).parent.parent)
Fork = Callable[[dict[str, object], list[int]], Awaitable[bool]]
"""Makes a zygote start a supervisor, given its listening socket and log. None in argv means the socket."""


class ProcessExit(msgspec.Struct):
    """A `protocol.Ending`, with defaults for the fields that an older supervisor does not send."""

    rank: int
    ranks: int
    code: int
    at: float
    by_keeper: bool
    oom: bool
    tails: dict[int, Tail]
    oom_is_certain: bool = False
    notes: dict[int, ExitNote] = {}

    def tail(self, local_rank: int = ITSELF) -> Tail:
        """By default, of the process itself, without the output of any ranks that it launched."""
        return self.tails.get(local_rank, {"text": "", "traceback_at": None})


class SupervisorStatus:
    """A `protocol.Status`, with defaults for the fields that the supervisor has not sent."""

    def __init__(self, status: Status) -> None:
        self.launched = status.get("launched", False)
        self.signalled = status.get("signalled", False)
        self.done = status.get("done", False)
        self.endings = {name: ProcessExit(**ending) for name, ending in status.get("endings", {}).items()}
        self.probed = status.get("probed", StacksReply(serial=0, remarks={}))
        self.warm = status.get("warm", False)
        self.unspooled = base64.b64decode(status.get("unspooled", ""))
        self.pids = status.get("pids", {})
        self.container_pid = status.get("container_pid", 0)
        self.folder_deleted = status.get("folder_deleted", False)
        self.own_pid = status.get("own_pid", 0)
        self.tethered = status.get("tethered", False)
        self.forks_ready = status.get("forks_ready", False)
        self.refused = status.get("refused", [])


def _decode(line: bytes) -> SupervisorStatus:
    return SupervisorStatus(msgspec.json.decode(line, type=Status))


def own_python(code: str) -> tuple[list[str], dict[str, str]]:
    """The argv and variables that run `code` in the agent's Python, with nothing on its path."""
    env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code], env


def account_argument(cgroups: Sequence[Path]) -> list[bytes]:
    """An argument for `supervisor.drop_privileges`, if the caller acts as an account."""
    if (account := impersonation.current()) is None:
        return []
    ids = {"uid": account.uid, "gid": account.gid, "groups": account.groups}
    return [msgspec.json.encode(ids | {"cgroups": list(map(str, cgroups))})]


def is_supervisor(process: process_tree.Process) -> bool:
    """Also true of the fork server, because its forks have the same command line."""
    return b"\0-c\0" + _BOOT.partition("{")[0].encode() in process.read("cmdline")


async def kill_all(find: Callable[[], list[process_tree.Process]]) -> None:
    """Kills until `find` returns nothing killable. Cleaners of shared memory get time to exit."""
    deadline = time.monotonic() + CLEANER_GRACE_S

    def kill() -> bool:
        alive = [process for process in find() if process.state != "Z"]
        spared = [process for process in alive if time.monotonic() < deadline and is_cleaner(process)]
        sent = [process.send(signal.SIGKILL) for process in alive if process not in spared]
        return bool(spared) or any(sent)

    while await in_thread(kill):  # noqa: ASYNC110
        await asyncio.sleep(0.05)


_fork_server = ForkServerClient(*own_python(_BOOT.format("fork_server")), HOME)


class SupervisorClient:
    """Starts or adopts a run's supervisor, sends it commands, and tracks its status."""

    def __init__(
        self,
        folder: Path,
        on_status: Callable[[], None] = lambda: None,
        on_output: Callable[[], None] = lambda: None,
    ) -> None:
        self._folder, self._on_status, self._on_output = folder, on_status, on_output
        self._writer: asyncio.StreamWriter | None = None
        self._listening: asyncio.Task[None] | None = None
        self._update = asyncio.Event()
        self.status = SupervisorStatus({})
        self.has_status = False
        self.gone = True
        """No supervisor is connected: none has started, or it has exited."""

    async def start(self, cgroups: Sequence[Path] = (), fork: Fork | None = None) -> None:
        """Starts a supervisor as the account that the caller impersonates. `fork` is tried first."""
        argv, env = own_python(_BOOT.format("main"))
        with socket.socket(socket.AF_UNIX) as listener, (self._folder / "keeper.log").open("ab") as output:
            with short_path(self._folder / "keeper.sock") as address:
                listener.bind(address)
            listener.listen()
            request: dict[str, object] = {"argv": [*argv, None, HOME], "env": env, "cwd": str(self._folder)}
            descriptors = [listener.fileno(), output.fileno()]
            if not (fork and await fork(request, descriptors)):
                become = b"".join(account_argument(cgroups)).decode()
                order = msgspec.json.encode({"folder": str(self._folder), "become": become})
                _fork_server.request(order, descriptors)
        if self.gone:  # `fork` may have connected
            await self.attach()

    async def attach(self) -> None:
        """Connects to the supervisor, which an earlier agent may have started. It may have exited."""
        try:
            with short_path(self._folder / "keeper.sock") as address:
                reader, self._writer = await asyncio.open_unix_connection(address, limit=_LONGEST_STATUS)
        except (FileNotFoundError, ConnectionRefusedError):
            self._read_saved_status()
            return
        self.gone = False
        self._listening = asyncio.create_task(self._listen(reader, self._writer))

    def detach(self) -> None:
        if self._listening:
            self._listening.cancel()

    def send(self, command: Command | str, **fields: Any) -> None:
        message = {"do": command, **fields} if isinstance(command, str) else command
        if self._writer is not None and not (self.gone or self._writer.is_closing()):
            self._writer.write(msgspec.json.encode(message) + b"\n")

    async def until(self, condition: Callable[[], object]) -> None:
        """Returns when the condition holds, or the supervisor is gone."""
        while not (self.gone or condition()):
            await self._update.wait()

    async def run(self, plan: ProcessSpec) -> ProcessExit:
        self.send({"do": "run", "plan": plan})
        await self.until(lambda: plan["name"] in self.status.endings)
        if plan["name"] not in self.status.endings:
            raise self.death()
        return self.status.endings[plan["name"]]

    def death(self) -> GangError:
        """An error that quotes the supervisor's last log line, because the log is deleted with the run."""
        last = ""
        with suppress(OSError):
            last = (self._folder / "keeper.log").read_text(errors="replace").strip().rpartition("\n")[2]
        return GangError(f"The job's supervisor process died: {last[-500:] or 'it was killed'}.")

    async def finish(self) -> None:
        """Returns once nothing that the run started is alive."""
        await self.until(lambda: self.status.done)
        if not self.status.done:
            folder = str(self._folder)
            await kill_all(lambda: [p for p in process_tree.everyone() if p.variable(MARKER) == folder])

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError):
                while (line := await reader.readline()).endswith(b"\n"):
                    if line == b"\n":
                        self._on_output()
                    else:
                        known = len(self.status.refused)
                        self.status, self.has_status = _decode(line), True
                        for refusal in self.status.refused[known:]:
                            log.error("%s (in %s).", refusal, self._folder)
                        self._notify()
        finally:
            writer.close()
        if not self.status.done:
            self._read_saved_status()
        self.gone = True
        self._notify()

    def _notify(self) -> None:
        update, self._update = self._update, asyncio.Event()
        update.set()
        self._on_status()

    def _read_saved_status(self) -> None:
        with suppress(OSError):
            for line in reversed((self._folder / "status").read_bytes().splitlines()):
                with suppress(msgspec.DecodeError):
                    self.status = _decode(line)
                    return
