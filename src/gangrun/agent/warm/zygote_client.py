"""The agent's side of a zygote. See `gangrun.worker.warm`."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gangrun.agent.blocking import in_thread, reap_later
from gangrun.agent.isolation.impersonation import impersonate
from gangrun.agent.process.supervisor_client import HOME, MARKER, account_argument, own_python
from gangrun.agent.warm.priority import LowPriority
from gangrun.agent.warm.recipe import Recipe, shareable
from gangrun.supervisor.protocol import ProcessSpec
from gangrun.worker.warm import env_tracking, recorder

ROOM_BYTES = 1 << 30
"""The free memory that a zygote needs; it uses up to half. Some engines kill a job that runs out."""
_BOOT = "import sys; sys.path.append(sys.argv[1]); from gangrun.supervisor.start_zygote import main; main()"
_NAMED = (
    *recorder.KNOWN,
    *("torch._dynamo", "transformers", "accelerate", "lightning", "pytorch_lightning", "deepspeed"),
)
"""The job's log names these, if they are loaded."""
_MOST_LOADS = 8
_ANSWER_S = 20.0
_SPARE_ROOM = 16384
_LONGEST_WORD = 120_000


class Launch(msgspec.Struct, frozen=True):
    """How the agent starts a job's first rank on this node, without what a zygote must not have."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    job_folder: str
    patched: list[str]
    room: int
    """How many bytes the rank's other variables take."""

    @classmethod
    def of(cls, plan: ProcessSpec, secrets: Collection[str], job_folder: Path) -> "Launch":
        env = shareable(plan["env"], secrets)
        room = sum(len(name + value) + 2 for name, value in plan["env"].items() if name not in env)
        patched = [key.partition(":")[0] for key in plan["env"].get("GANG_PATCHES", "").split(",")]
        return cls(plan["argv"], env, plan["cwd"], str(job_folder), patched, room)


class ZygoteMessage(msgspec.Struct):
    """One packet from the zygote. An empty one stands for its end."""

    loading: bool = False
    loaded: list[str] = []
    forked: bool = False
    checked: bool = False
    unfit: str | None = None
    module: str = "torch"
    stale: bool = False


class ZygoteClient:
    """Starts a zygote, tells it what to load, and asks it to fork a supervisor with its ranks."""

    def __init__(
        self, launch: Launch, recipe: Recipe, left_out: dict[str, str], cgroups: Sequence[Path]
    ) -> None:
        self.launch, self.recipe, self._cgroups = launch, recipe, cgroups
        self.left_out = left_out
        """Modules that each rank imports for itself, and why."""
        self.load_finished = asyncio.Event()
        """Set when the zygote has loaded its modules, or has failed."""
        self.loaded: list[str] = []
        self.failure: str | None = None
        """Why the zygote gave up. None if it was killed."""
        self.stale = False
        """It gave up because a file has changed."""
        self._link: socket.socket | None = None
        self._pid: int | None = None
        self._priority: LowPriority | None = None
        self._hurried = False
        self._imports_sent = 0
        self._labels: dict[str, str] = {}
        self._answers: asyncio.Queue[ZygoteMessage] = asyncio.Queue()
        self._asking = asyncio.Lock()
        self.ended = asyncio.create_task(self._start_with_retries())

    @property
    def alive(self) -> bool:
        return not (self.ended.done() or self.ended.cancelling())

    @property
    def ready(self) -> bool:
        return self.alive and self.load_finished.is_set()

    @property
    def is_direct(self) -> bool:
        """Whether the job's command is the program itself, with no shell or launcher before it."""
        launch, command = self.launch, recorder.split_command(self.launch.argv)
        same_program = command is not None and recorder.program_name(command[1]) == self.recipe.program
        return same_program and self.recipe.runs(launch.argv, launch.cwd, launch.env)

    @property
    def has_own_python(self) -> bool:
        """Whether its Python is in the job's folder, which no other job or node has."""
        return self.recipe.python.startswith(f"{self.launch.job_folder}/")

    def close(self) -> None:
        if self.alive:
            self.ended.cancel()
        self.load_finished.set()

    def extend(self, recipe: Recipe) -> None:
        """`recipe` begins with the imports of the present one."""
        self.recipe = recipe
        if self.ready and len(recipe.imports) > self._imports_sent:
            self._hurried = False
            self._load()

    def label(self, labels: dict[str, str]) -> None:
        """Sets the variables by which /proc shows whose zygote this is."""
        changed, self._labels = labels != self._labels, labels
        if changed:
            self._send({"do": "label", "labels": labels})

    def move(self, job_folder: Path, cgroups: Sequence[Path]) -> None:
        """Gives the zygote to the job that has this folder."""
        if str(job_folder) != self.launch.job_folder:
            self.recipe = self.recipe.moved({self.launch.job_folder: str(job_folder)})
            cwd = self.launch.cwd.replace(self.launch.job_folder, str(job_folder))
            self.launch = replace(self.launch, cwd=cwd, job_folder=str(job_folder))
        self._cgroups = cgroups

    def hurry(self) -> None:
        """A restart is waiting, so the zygote must load the rest at the normal priority."""
        self._hurried = True
        self._end_low_priority()
        self._send({"do": "hurry"})

    async def fork_supervisor(self, request: dict[str, object], descriptors: list[int], procs: int) -> bool:
        """Whether a supervisor has started. Its ranks may be warm only if the zygote is still `ready`."""
        forked = checked = False
        try:
            with impersonate(None):
                for group in self._cgroups:
                    (group / "cgroup.procs").write_text(str(self._pid))
            async with self._asking, asyncio.timeout(_ANSWER_S):
                if not self.ready:
                    return False
                self._send({"do": "fork", **request, "ranks": procs if self.is_direct else 0}, descriptors)
                while not (forked and checked) and (answer := await self._answers.get()) != ZygoteMessage():
                    forked, checked = forked or answer.forked, checked or answer.checked
        except OSError:
            if self._link is not None:
                with suppress(OSError):
                    self._link.shutdown(socket.SHUT_RDWR)  # so that the zygote starts no supervisor later
        if not (forked and checked):
            self.close()
        return forked

    async def check_files(self) -> bool:
        """Whether its forks are still usable. The zygote ends if a file that it loaded has changed."""
        return await self._confirm({"do": "check"})

    async def _confirm(self, request: dict[str, object]) -> bool:
        checked = False
        with suppress(TimeoutError):
            async with self._asking, asyncio.timeout(_ANSWER_S):
                self._send(request)
                checked = self.alive and (await self._answers.get()).checked
        if not checked:
            self.close()
        return self.ready

    def _send(self, request: dict[str, object], descriptors: Sequence[int] = ()) -> None:
        """If the zygote has gone, `_listen` sees that."""
        if self._link is not None:
            with suppress(OSError):
                socket.send_fds(self._link, [msgspec.json.encode(request)], descriptors)

    def _load(self) -> None:
        self.load_finished.clear()
        self._imports_sent = len(self.recipe.imports)
        orders = {"skipped": list(self.left_out), "named": _NAMED, "patched": self.launch.patched}
        with open(os.memfd_create("recipe"), "w+b") as file:  # It may be too long for a packet.
            file.write(msgspec.json.encode({"recipe": self.recipe, **orders}))
            file.seek(0)
            self._send({"do": "load"}, [file.fileno()])
        if self._hurried:
            self._send({"do": "hurry"})

    def _end_low_priority(self) -> None:
        if self._priority is not None:
            self._priority.end()

    async def _start_with_retries(self) -> None:
        try:
            for _ in range(_MOST_LOADS):
                message = await self._run()
                if message.unfit is None or message.module == "torch":
                    break
                self.left_out[message.module] = message.unfit
            self.failure, self.stale = message.unfit, message.stale
        except OSError as error:
            self.failure, self.stale = f"the warm parent could not be started: {error}", True
        finally:
            self.load_finished.set()
            self._answers.put_nowait(ZygoteMessage())

    async def _run(self) -> ZygoteMessage:
        """Runs one zygote process, and returns its last message."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                plan, (argv, env) = self._plan(str(theirs.fileno())), own_python(_BOOT)
                process = subprocess.Popen(  # noqa: ASYNC220 (uvloop's own would pass on stray descriptors)
                    [*argv, HOME, *account_argument([group for group in self._cgroups if group.exists()])],
                    cwd="/",
                    env=env,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            try:
                await in_thread(_send_plan, plan, process)
                self._pid = process.pid
                return await self._listen(ours)
            finally:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)  # with whatever an import has started
                reap_later(process)

    async def _listen(self, link: socket.socket) -> ZygoteMessage:
        link.setblocking(False)
        self._link, last = link, ZygoteMessage()
        try:
            self._send({"do": "label", "labels": self._labels})
            self._load()
            while packet := await asyncio.get_running_loop().sock_recv(link, 1 << 16):
                message = msgspec.json.decode(packet, type=ZygoteMessage)
                if message.stale:  # Its fork may still report a supervisor.
                    last = message
                elif message.unfit is not None:
                    return message
                elif message.loading:
                    self._priority = None if self._hurried or not self._pid else LowPriority(self._pid)
                elif message.loaded:
                    self._finish_load(message.loaded)
                else:
                    self._answers.put_nowait(message)
        except (OSError, msgspec.DecodeError):
            pass
        finally:
            self._link = None
            if self._priority is not None:
                self._priority.close()
        return last

    def _finish_load(self, loaded: list[str]) -> None:
        self._end_low_priority()
        self.loaded = loaded
        if len(self.recipe.imports) > self._imports_sent:
            self._load()
        else:
            self.load_finished.set()

    def _plan(self, link: str) -> ProcessSpec:
        """`proc_title` needs the padding. `link` is a descriptor, or a socket in the run's folder."""
        launch, recipe = self.launch, self.recipe
        shared = {
            name: value for name, value in {**launch.env, **recipe.changes}.items() if value is not None
        }
        own = {MARKER: "", env_tracking.PARENT: link, env_tracking.ROOM: _padding(launch.room)}
        argv = [recipe.python, *recipe.options, "-m", "gangrun-zygote", _padding(len(" ".join(launch.argv)))]
        return ProcessSpec(name="zygote", argv=argv, env={**shared, **own}, cwd=launch.cwd)


def _padding(needed: int) -> str:
    return " " * min(_SPARE_ROOM + needed, _LONGEST_WORD)


def _send_plan(plan: ProcessSpec, process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin is not None
    with suppress(BrokenPipeError), process.stdin as pipe:
        pipe.write(msgspec.json.encode(plan))
