"""The next attempt's folder and supervisor, made while the present attempt runs."""

import asyncio
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from gangrun.agent.job_dir import JobFolder, remove
from gangrun.agent.process.supervisor_client import Fork, SupervisorClient, is_supervisor
from gangrun.agent.warm.run_files import RunFiles
from gangrun.agent.warm.zygote_client import ZygoteClient
from gangrun.model.agent_protocol import Prepare, RunId
from gangrun.supervisor.process_tree import Process, everyone, look_up

_ANSWER_S = 5.0
"""A restart waits this long for the supervisor's answer. Then it kills it, and forks another."""


class NextSupervisor:
    """Until a run claims it, it ends when the agent disconnects."""

    def __init__(self, job: JobFolder, order: Prepare) -> None:
        """`order` is the present attempt's."""
        self.order = replace(order, run=RunId(order.run.job, order.run.uid, order.run.attempt + 1))
        self.folder = job.attempt(self.order.run.attempt)
        self.client = SupervisorClient(self.folder)
        self.claimed = False

    def suits(self, order: Prepare) -> bool:
        ours, theirs = ((o.run, o.spec, o.grant, o.containers, o.submitter) for o in (self.order, order))
        return not (self.claimed or self.client.gone or self._frozen()) and ours == theirs

    def kill_if_frozen(self) -> None:
        """A frozen supervisor would not notice that it is no longer needed."""
        if process := self._frozen():
            process.send(signal.SIGKILL)

    async def start(self, cgroups: Sequence[Path], fork: Fork | None = None) -> None:
        remove(self.folder)
        self.folder.mkdir()
        try:
            await self.client.start(cgroups, fork)
        except asyncio.CancelledError:
            # The supervisor runs already. Unless it is tethered, it waits for an agent for ever.
            if self.client.gone:
                await self.client.attach()
            await self._tether()
            raise
        await self._tether()

    async def claim(self, supervisor: SupervisorClient) -> None:
        """Connects the run's `supervisor`. From now on, the run is responsible for ending it."""
        self.claimed = True
        await self._untether()
        self.client.detach()
        await supervisor.attach()
        await supervisor.until(lambda: supervisor.has_status)

    def _frozen(self) -> Process | None:
        """The pid is still the supervisor's, because the supervisor is still connected."""
        process = None if self.client.gone else look_up(self.client.status.own_pid)
        return process if process and process.is_frozen else None

    async def _tether(self) -> None:
        self.client.send({"do": "tether"})
        await self.client.until(lambda: self.client.status.tethered)

    async def _untether(self) -> None:
        if self.client.status.tethered:
            self.client.send({"do": "tether", "off": True})
            await self.client.until(lambda: not self.client.status.tethered)


class NextForks(NextSupervisor):
    """A next supervisor that a zygote has forked, with ranks or a stub server. It ends with the zygote."""

    def __init__(
        self,
        job: JobFolder,
        order: Prepare,
        zygote: ZygoteClient,
        cgroups: Sequence[Path],
        earlier: "NextForks | None",
    ) -> None:
        super().__init__(job, order)
        self._zygote, self._imports = zygote, len(zygote.recipe.imports)
        self._started = asyncio.Event()
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._keep(cgroups, earlier))

    def is_from(self, zygote: ZygoteClient | None, order: Prepare) -> bool:
        """Whether it was made during that order's attempt, with all that the zygote has loaded by now."""
        return self.order.run.attempt == order.run.attempt + 1 and self._has_all_of(zygote)

    async def end_unless_usable(self, zygote: ZygoteClient | None, order: Prepare) -> bool:
        """Returns whether it stays. Otherwise its folder is gone."""
        deadline = asyncio.get_running_loop().call_later(_ANSWER_S, self._kill)
        try:
            await self._started.wait()
            if self.suits(order) and self._has_all_of(zygote):
                await self._untether()  # The answer has the present state of the forks.
                if self.client.status.forks_ready and not (self.client.gone or self._closed.done()):
                    return True
            await self._end()
            return False
        finally:
            deadline.cancel()

    async def claim(self, supervisor: SupervisorClient) -> None:
        self.close()
        await super().claim(supervisor)

    def close(self) -> None:
        """The task is not cancelled, because the zygote's answers would then reach the wrong request."""
        if not self._closed.done():
            self._closed.set_result(None)

    def _has_all_of(self, zygote: ZygoteClient | None) -> bool:
        return zygote is self._zygote and zygote.ready and len(zygote.recipe.imports) == self._imports

    async def _end(self) -> None:
        self.close()
        await asyncio.wait([self._task])

    async def _keep(self, cgroups: Sequence[Path], earlier: "NextForks | None") -> None:
        if earlier:
            await earlier._end()  # It may have the same folder.
        try:
            with suppress(OSError):  # as on a full disk: the next attempt then forks for itself
                await self.start(cgroups, self._fork)
        finally:
            self._started.set()
        await asyncio.wait([self._closed, self._zygote.ended], return_when=asyncio.FIRST_COMPLETED)
        self.close()
        if not self.claimed:
            self.kill_if_frozen()
            self.client.send({"do": "end", "patience_s": 0})
            await self.client.finish()
            remove(self.folder)

    async def _fork(self, request: dict[str, object], descriptors: list[int]) -> bool:
        RunFiles(self.folder).path.mkdir()
        await self.client.attach()
        self.client.send({"do": "tether"})  # before the fork, because the agent may be killed at any moment
        return await self._zygote.fork_supervisor(request, descriptors, self.order.grant.procs)

    def _kill(self) -> None:
        self.close()
        for process in filter(is_supervisor, everyone()):
            with suppress(OSError):
                if os.path.samefile(f"/proc/{process.pid}/cwd", self.folder):
                    process.send(signal.SIGKILL)
