"""For a job with an image: the next attempt's container, started ahead with a zygote in it.

So each attempt still has a new container, and a warm rank finds nothing that an earlier rank left there.
"""

import asyncio
import socket
import struct
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

from gangrun.agent.containers.container_workspace import ContainerWorkspace
from gangrun.agent.context import AgentContext
from gangrun.agent.job_dir import JobFolder
from gangrun.agent.process.supervisor_client import MARKER, SupervisorClient
from gangrun.agent.warm.next_supervisor import NextSupervisor
from gangrun.agent.warm.recipe import Recipe
from gangrun.agent.warm.zygote_client import Launch, ZygoteClient, ZygoteMessage
from gangrun.agent.websocket import short_path
from gangrun.model.agent_protocol import Prepare
from gangrun.model.errors import GangError

_SOCKET = "zygote.sock"
_CONNECT_S = 60.0
_CREDENTIALS = struct.Struct("iII")


class ContainerZygote(ZygoteClient):
    """Owns the next attempt's folder, supervisor and container, until that attempt claims them."""

    def __init__(
        self,
        context: AgentContext,
        job: JobFolder,
        order: Prepare,
        launch: Launch,
        recipe: Recipe,
        left_out: dict[str, str],
        cgroups: Sequence[Path],
    ) -> None:
        self._next = NextSupervisor(job, order)
        self._folder, self._supervisor = self._next.folder, self._next.client
        self._context, self._job = context, job
        self._container_is_up = False
        self._starts = count()
        super().__init__(launch, recipe, left_out, cgroups)

    @property
    def is_direct(self) -> bool:
        return False

    def suits(self, order: Prepare) -> bool:
        """Whether the run would start the same container."""
        return self._container_is_up and self.alive and self._next.suits(order)

    async def claim(self, supervisor: SupervisorClient, say: Callable[[str], None]) -> ContainerWorkspace:
        await self._next.claim(supervisor)
        self._workspace.pass_to(supervisor, say)
        return self._workspace

    async def serve(self) -> bool:
        """Makes the zygote serve the run's stubs. False if it cannot."""
        return await self._confirm({"do": "serve", "cwd": str(self._folder)})

    async def _start_with_retries(self) -> None:
        try:
            await super()._start_with_retries()
        finally:
            if not self._next.claimed:
                self._next.kill_if_frozen()
                self._supervisor.detach()  # which ends the container

    async def _start_container(self) -> None:
        await self._next.start(self._cgroups)
        order = self._next.order
        self._workspace = ContainerWorkspace(
            self._context, order.spec, self._job, self._folder, self._supervisor, lambda _: None
        )
        await self._workspace.set_up(order)
        processes = 1 if self.recipe.launchers else order.grant.procs
        self._supervisor.send({"do": "exec_ahead", "processes": processes})
        self._container_is_up = True

    async def _run(self) -> ZygoteMessage:
        if not self._container_is_up:
            try:
                await self._start_container()
            except GangError as error:
                raise OSError(str(error)) from None
        (self._folder / _SOCKET).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            with short_path(self._folder / _SOCKET) as address:
                listener.bind(address)
            listener.listen()
            listener.setblocking(False)
            plan = self._plan(_SOCKET)
            plan["env"][MARKER] = str(self._folder)
            self._supervisor.send(
                {"do": "run", "plan": {**plan, "name": f"zygote {next(self._starts)}", "quiet": True}}
            )
            async with asyncio.timeout(_CONNECT_S):
                link, _ = await asyncio.get_running_loop().sock_accept(listener)
        with link:
            credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            self._pid = _CREDENTIALS.unpack(credentials)[0]
            return await self._listen(link)
