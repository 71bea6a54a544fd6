"""The agent's side of a warm parent. See `gangrun.worker.warm`."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gangrun.agent.keeper_link import HOME, MARKER, Plan, own_python, whom_to_become
from gangrun.agent.threads import in_thread, reap_later
from gangrun.agent.warm_priority import LowPriority
from gangrun.worker.warm import variables

_BOOT = "import sys; sys.path.append(sys.argv[1]); from gangrun.keeper.warming import main; main()"
_MOST_LOADS = 6
_ANSWER_S = 20.0
_SPARE_ROOM = 8192
_LONGEST_VARIABLE = 120_000


class _News(msgspec.Struct):
    loading: bool = False
    loaded: list[str] = []
    forked: bool = False
    unfit: str | None = None
    module: str = "torch"


class WarmParent:
    def __init__(self, plan: Plan, folder: Path, cgroups: Sequence[Path]) -> None:
        self.plan, self._folder, self._cgroups = plan, folder, cgroups
        self._link: socket.socket | None = None
        self._priority: LowPriority | None = None
        self._hurried = False
        self._answer: asyncio.Future[bool] | None = None
        self.settled = asyncio.Event()
        """It has loaded, or never will."""
        self.loaded: list[str] = []
        self.left_out: dict[str, str] = {}
        """Modules that each rank imports for itself, and why."""
        self.last_word: str | None = None
        """Why it gave up. None if it was killed."""
        self._living = asyncio.create_task(self._live())

    @property
    def alive(self) -> bool:
        return not (self._living.done() or self._living.cancelling())

    def close(self) -> None:
        if self.alive:
            self._living.cancel()
        self.settled.set()

    def hurry(self) -> None:
        """A restart waits for it, so it loads the rest at the usual priority."""
        self._hurried = True
        self._end_low_priority()
        if self._link is not None:
            with suppress(OSError):
                self._link.send(b"hurry")

    async def fork_keeper(self, request: dict[str, object], descriptors: list[int]) -> bool:
        if self._link is None or not self.alive or self._answer is not None:
            return False
        self._answer = asyncio.get_running_loop().create_future()
        try:
            socket.send_fds(self._link, [msgspec.json.encode(request)], descriptors)
            async with asyncio.timeout(_ANSWER_S):
                return await self._answer
        except OSError:
            with suppress(OSError):
                self._link.shutdown(socket.SHUT_RDWR)  # so that no keeper comes of it later
            self.close()
            return False
        finally:
            self._answer = None

    def _end_low_priority(self) -> None:
        if self._priority is not None:
            self._priority.end()

    async def _live(self) -> None:
        try:
            for _ in range(_MOST_LOADS):
                news = await self._run()
                if news.unfit is None or news.module == "torch":
                    break
                self.left_out[news.module] = news.unfit
            self.last_word = news.unfit
        except OSError as error:
            self.last_word = f"the warm parent could not be started: {error}"
        finally:
            self.settled.set()
            if self._answer is not None and not self._answer.done():
                self._answer.set_result(False)

    async def _run(self) -> _News:
        """Returns the process's last word."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours:
            with theirs, (self._folder / "parent.log").open("ab") as log:
                plan = replace(self.plan, env=self._variables(theirs.fileno()))
                argv, env = own_python(_BOOT)
                process = subprocess.Popen(  # noqa: ASYNC220 (uvloop's own would pass on stray descriptors)
                    [*argv, HOME, *whom_to_become(self._cgroups)],
                    cwd=self._folder,
                    env=env,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            try:
                await in_thread(_hand_over, plan, process)
                ours.setblocking(False)
                self._link = ours
                if self._hurried:
                    self.hurry()
                return await self._listen(ours, process.pid)
            finally:
                self._link = None
                if self._priority is not None:
                    self._priority.close()
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)  # with whatever an import has started
                reap_later(process)

    async def _listen(self, link: socket.socket, pid: int) -> _News:
        with suppress(OSError, msgspec.DecodeError):
            while packet := await asyncio.get_running_loop().sock_recv(link, 1 << 16):
                news = msgspec.json.decode(packet, type=_News)
                if news.unfit is not None:
                    return news
                if news.loading:
                    self._priority = None if self._hurried else LowPriority(pid)
                elif news.loaded:
                    self._end_low_priority()
                    self.loaded = news.loaded
                    self.settled.set()
                elif self._answer is not None and not self._answer.done():
                    self._answer.set_result(news.forked)
        return _News()

    def _variables(self, link: int) -> dict[str, str]:
        """In the order that `appearance` needs: what a rank replaces comes last, from the marker on."""
        given = self.plan.env
        shared = {name: value for name, value in given.items() if not variables.is_own(name)}
        own = {name: value for name, value in given.items() if name not in shared and name != MARKER}
        orders = msgspec.json.encode({"socket": link, "skipped": list(self.left_out)}).decode()
        room = " " * min(_SPARE_ROOM + sum(map(len, own.values())), _LONGEST_VARIABLE)
        return {**shared, MARKER: str(self._folder), **own, variables.PARENT: orders, variables.ROOM: room}


def _hand_over(plan: Plan, process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin is not None
    with suppress(BrokenPipeError), process.stdin as pipe:
        pipe.write(msgspec.json.encode(plan))
