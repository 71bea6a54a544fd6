"""Decides whether a job's next start on this node can be warm, and keeps a zygote ready for it."""

import asyncio
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from gangrun.agent.blocking import in_thread
from gangrun.agent.context import AgentContext
from gangrun.agent.job_dir import JobFolder
from gangrun.agent.node.capacity import spare_memory
from gangrun.agent.process.supervisor_client import MARKER, SupervisorClient
from gangrun.agent.setup.inject_runtime import compile_runtime
from gangrun.agent.setup.workspace import Workspace
from gangrun.agent.warm import spare
from gangrun.agent.warm.container import ContainerZygote
from gangrun.agent.warm.idle import RESERVED_S, IdleZygotes
from gangrun.agent.warm.next_supervisor import NextForks
from gangrun.agent.warm.recipe import Recipe, shareable
from gangrun.agent.warm.run_files import RunFiles, UnfitError
from gangrun.agent.warm.zygote_client import ROOM_BYTES, Launch, ZygoteClient
from gangrun.model.agent_protocol import Prepare
from gangrun.model.spec import JobSpec
from gangrun.supervisor import process_tree
from gangrun.supervisor.protocol import ProcessSpec, ranks_of
from gangrun.worker.warm import env_tracking, recorder

_POLL_S = 0.25
_SLOW_POLL_S = 2.0
_WATCH_CLOSELY_S = 60.0
_QUIET_S = 1.0
"""The ranks have finished their imports once they have logged none for this long."""
_FORK_AFTER_S = 0.5
"""The next attempt's forks are made when the present ranks have started, so as not to slow them."""
_HURRY_S = 60.0
_MOST_DOUBTS = 3
_TOO_SHORT = "the attempt before had not imported torch"


class WarmStartManager:
    """Manages one job's zygote on this node. Between the job's runs, the zygote is among the idle ones."""

    def __init__(self, context: AgentContext, job: JobFolder, idle: IdleZygotes) -> None:
        self._context, self._job, self._job_folder, self._idle = context, job, job.path, idle
        self._zygote: ZygoteClient | None = None
        self._recipe: Recipe | None = None
        self._borrowed = False
        """The zygote was made for another job."""
        self._left_out: dict[str, str] = {}
        self._doubts = 0
        self._never: str | None = None
        """Why the job always starts cold on this node."""
        self._why_cold = "the job is new to the node"
        self._files: RunFiles | None = None
        self._serving: ContainerZygote | None = None
        """The zygote in the present run's container."""
        self._next: NextForks | None = None
        self._close_timer: asyncio.TimerHandle | None = None
        self.spare_recipe: bytes | None = None
        """What a spare node needs to load the same zygote."""

    @property
    def has_next_container(self) -> bool:
        return isinstance(self._zygote, ContainerZygote)

    def has_folder_for(self, order: Prepare) -> bool:
        """Whether the run's folder was made ahead. A container that does not suit the run is ended."""
        if self._close_timer:
            self._close_timer.cancel()
        if isinstance(self._zygote, ContainerZygote) and not self._zygote.suits(order):
            self._why_cold = "its next container was not ready, or its share of the node has changed"
            self.close()
        return self.has_next_container or bool(self._next and self._next.order.run == order.run)

    async def begin(self, order: Prepare, run_folder: Path, cgroups: Sequence[Path]) -> None:
        """Call it when a run of the job begins on this node, before anything is put in its folder."""
        self._expect(order, run_folder, cgroups)
        if self._next and not await self._next.end_unless_usable(self._zygote, order):
            self._next = None

    def _expect(self, order: Prepare, run_folder: Path, cgroups: Sequence[Path]) -> None:
        self._order, self._cgroups, self._files = order, cgroups, RunFiles(run_folder)
        self._launch: Launch | None = None
        self._forked = self._warm = self._other_program = self._doubt_seen = self.uses_stubs = False
        self._read_sizes: dict[str, int] = {}
        self._said, self.spare_recipe = "", None
        wanted = not (self._zygote or self._never or _turned_off(order.spec))
        if taken := self._idle.take(order, wanted=wanted):
            self._zygote, borrowed = taken
            self._borrowed |= borrowed
            self._zygote.move(self._job_folder, cgroups)
            self._recipe, self._left_out = self._zygote.recipe, self._zygote.left_out

    async def claim_forks(self, supervisor: SupervisorClient) -> bool:
        """Connects `supervisor` to the one that was forked ahead, if there is one."""
        forks, zygote, self._next = self._next, self._zygote, None
        if forks is None or zygote is None:
            return False
        await forks.claim(supervisor)
        self._forked = await zygote.check_files()
        if not self._forked:
            self._record_failure(zygote)
        return True

    async def claim_container(
        self, supervisor: SupervisorClient, say: Callable[[str], None], unwanted: asyncio.Event
    ) -> Workspace | None:
        """Connects `supervisor` to the container that was started ahead, if there is one."""
        zygote = self._zygote
        if not isinstance(zygote, ContainerZygote) or self._files is None:
            return None
        workspace = await zygote.claim(supervisor, say)
        await _until_loaded(zygote, unwanted)
        self._files.path.mkdir(exist_ok=True)
        self._forked = zygote.ready and await zygote.serve()
        if not self._forked:
            self._record_failure(zygote)
        return workspace

    async def fork_supervisor(
        self, unwanted: asyncio.Event, request: dict[str, object], descriptors: list[int]
    ) -> bool:
        """False if the supervisor has to be started in the usual way."""
        zygote = self._zygote
        if zygote is None or self._files is None:
            return False
        await _until_loaded(zygote, unwanted)
        self._files.path.mkdir(exist_ok=True)
        forked = zygote.ready and await zygote.fork_supervisor(request, descriptors, self._order.grant.procs)
        self._forked = zygote.ready and forked
        if not self._forked:
            self._record_failure(zygote)
        return forked

    def why_cold(self, plans: list[ProcessSpec]) -> str | None:
        """Decides how the ranks start. They log their imports, if a later start could be warm."""
        ranks, files, spec = [plan for plan in plans if ranks_of(plan)], self._files, self._order.spec
        assert files is not None
        if why := _turned_off(spec) or self._never_warm(ranks[0]) or self._never:
            self.close()
            shutil.rmtree(files.path, ignore_errors=True)
            return why
        self._launch = Launch.of(ranks[0], spec.secrets, self._job_folder)
        why = _change(self._zygote, ranks, spec) if self._zygote and self._forked else self._why_cold
        try:
            files.path.mkdir(exist_ok=True)
            files.ask_for_logs(ranks[0]["env"], spec.secrets)
            if why is None and self._zygote and not self._zygote.is_direct:
                recipe = self._zygote.recipe
                files.accept(
                    name for name in (recipe.program, *recipe.launchers) if name not in self._left_out
                )
                self.uses_stubs = True
        except OSError as error:
            why = f"its folder could not be written: {error.strerror}"
        self._why_cold, self._warm = _TOO_SHORT, why is None
        if why:
            self._forget()
        elif isinstance(self._zygote, ContainerZygote):
            self._serving, self._zygote = self._zygote, None
        return why

    def adopt(self, order: Prepare, run_folder: Path, cgroups: Sequence[Path], pid: int) -> None:
        """The zygote died with the earlier agent, so take its command and variables from a live rank."""
        self._expect(order, run_folder, cgroups)
        assert self._files is not None
        self._why_cold, self._recipe = "the agent had just restarted", self._files.saved()
        rank = process_tree.look_up(pid)
        if rank and rank.variable(MARKER) == str(run_folder):
            with suppress(OSError, KeyError, UnicodeError):
                argv, env = recorder.read_proc(pid, "cmdline"), recorder.variables_of(pid)
                "".join([*argv, *env, *env.values()]).encode()
                plan = ProcessSpec(name="", argv=argv, env=env, cwd=order.spec.workdir or env["PWD"])
                self._launch = Launch.of(plan, order.spec.secrets, self._job_folder)

    async def keep_ready(self, say: Callable[[str], None]) -> None:
        """While the ranks run: gives the zygote their imports, whenever they have finished some."""
        files = self._files
        if files is None or self._launch is None:
            return
        if self._recipe:
            files.save(self._recipe)
        sizes, since = files.log_sizes(), time.monotonic()
        fork_at = since + _FORK_AFTER_S
        while files is self._files and not self._never:
            settled = time.monotonic() - since > (_SLOW_POLL_S if self._said else _WATCH_CLOSELY_S)
            await asyncio.sleep(_SLOW_POLL_S if settled else _POLL_S)
            if sizes != (sizes := files.log_sizes()):
                since = time.monotonic()
            elif time.monotonic() - since >= _QUIET_S:
                await self._update(files)
            if files is self._files and time.monotonic() >= fork_at:
                self._fork_ahead()
            if files is self._files and (forecast := self._forecast()) and forecast != self._said:
                self._said = forecast
                self.spare_recipe = self._pack()
                if not self._warm or self._order.run.attempt == 1 or self._never or self._doubt_seen:
                    say(forecast)
                await in_thread(compile_runtime, self._context.runtime_dir)

    async def run_ended(self, run_folder: Path, *, may_restart: bool) -> bool:
        """Leaves a zygote for the next run, also if this one was too short to start one. True if it does."""
        files = self._files
        if files is None or files.run_folder != run_folder:
            return False
        if self._serving:
            self._serving.close()
        if unused := self if self._is_contained else self._next:
            self._close_timer = asyncio.get_running_loop().call_later(RESERVED_S * may_restart, unused.close)
        if self._is_contained:
            return False
        if self._launch is not None and (may_restart or self._idle.for_other_jobs):
            await self._update(files)
        if files is self._files and (zygote := self._zygote):
            self._zygote, self._why_cold = None, "the job had left the node"
            self._idle.put(zygote, self._order, reserved=may_restart)
            return True
        return False

    def cold_reason(self) -> str | None:
        """Why a run that was launched warm turned out cold."""
        doubt = self._files.doubt() if self._files else None
        return doubt.why if doubt else "it ran another program" if self._other_program else None

    def close(self) -> None:
        if self._next is not None:
            self._next.close()
        if self._zygote is not None:
            self._zygote.close()
            self._zygote = None

    @property
    def _is_contained(self) -> bool:
        return bool(self._order.spec.image) and not self._context.settings.in_image

    def _never_warm(self, plan: ProcessSpec) -> str | None:
        if self._is_contained and self._order.spec.setup:
            return "its --setup runs again in each attempt's container"
        if "GANG_SBATCH_DIR" in plan["env"]:
            return "its ranks are started by srun"
        return "its ranks are started by MPI" if "GANG_MPI_DIR" in plan["env"] else None

    def _fork_ahead(self) -> None:
        zygote, earlier = self._zygote, self._next
        up_to_date = earlier and earlier.is_from(zygote, self._order)
        if zygote and zygote.ready and not (up_to_date or self._is_contained):
            self._next = NextForks(self._job, self._order, zygote, self._cgroups, earlier)

    def _pack(self) -> bytes | None:
        spec, zygote = self._order.spec, self._zygote
        wanted = self._order.node_rank == 0 and spec.max_nodes > 1 and not (spec.image or spec.setup)
        return spare.pack(zygote) if zygote and wanted else None

    def _forget(self) -> None:
        self.close()
        self._recipe = None
        if self._borrowed:
            self._borrowed, self._left_out = False, {}

    async def _update(self, files: RunFiles) -> None:
        """Acts on what the run's Pythons have written since the last call."""
        assert self._launch is not None
        self._act_on_doubt(files)
        if (sizes := files.log_sizes()) != self._read_sizes and not self._never:
            try:
                recipe = await in_thread(files.recipe, self._recipe, self._launch.cwd)
            except UnfitError as error:
                recipe, self._never = None, str(error)
            if files is not self._files:
                return
            if recipe and self._recipe and recipe.recorded_at != self._recipe.recorded_at:
                self._other_program, self._warm = self._warm, False
                self._forget()
            self._recipe, self._read_sizes = recipe, sizes
        if self._zygote and not self._zygote.alive and self._zygote.failure:
            self._record_failure(self._zygote)
        if self._never or self._recipe is None:
            self.close()
        elif self._zygote is not None:
            self._zygote.extend(self._recipe)
        elif spare_memory(self._cgroups) < ROOM_BYTES:
            self._why_cold = f"the job has less than {ROOM_BYTES >> 30} GiB of memory to spare"
        elif self._is_contained:
            self._zygote = ContainerZygote(
                self._context,
                self._job,
                self._order,
                self._launch,
                self._recipe,
                self._left_out,
                self._cgroups,
            )
        else:
            self._zygote = ZygoteClient(self._launch, self._recipe, self._left_out, self._cgroups)
        if self._zygote is not None:
            labels = {"GANG_JOB_ID": self._order.run.job, "GANG_NODE_NAME": self._order.grant.node}
            self._zygote.label({MARKER: str(files.path), **labels})

    def _act_on_doubt(self, files: RunFiles) -> None:
        if self._doubt_seen or (doubt := files.doubt()) is None:
            return
        self._doubt_seen, self._why_cold, self._read_sizes = True, doubt.why, {}
        if self._borrowed:
            self._forget()
            return
        self.close()
        self._doubts += 1
        if doubt.module == "torch" or self._doubts >= _MOST_DOUBTS:
            self._never = doubt.why
        elif doubt.module:
            self._left_out[doubt.module] = doubt.why
        else:
            self._recipe = None

    def _forecast(self) -> str | None:
        if self._never or (self._recipe and not self._zygote and self._why_cold.endswith("to spare")):
            return f"Restarts will be cold: {self._never or self._why_cold}."
        if self._zygote is None or not self._zygote.ready:
            return None
        left_out = "".join(f" Not {module}: {why}." for module, why in self._left_out.items())
        return f"Restarts will be warm, with {', '.join(self._zygote.loaded)} loaded.{left_out}"

    def _record_failure(self, zygote: ZygoteClient) -> None:
        fate = "was still loading" if zygote.alive else "was killed"
        self._why_cold = zygote.failure or f"the warm parent {fate}"
        if zygote.failure and not (zygote.stale or self._borrowed):  # another would fail in the same way
            self._never = zygote.failure
        self._forget()


def _turned_off(spec: JobSpec) -> str | None:
    return "warm restarts are turned off" if not spec.warm or spec.start_once else None


async def _until_loaded(zygote: ZygoteClient, unwanted: asyncio.Event) -> None:
    """Waiting costs nothing: each cold rank would have to load the remaining modules too."""
    if not zygote.load_finished.is_set():
        zygote.hurry()
        waits = [asyncio.create_task(event.wait()) for event in (zygote.load_finished, unwanted)]
        try:
            await asyncio.wait(waits, timeout=_HURRY_S, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()


def _change(zygote: ZygoteClient, ranks: list[ProcessSpec], spec: JobSpec) -> str | None:
    direct = zygote.is_direct
    for plan in ranks:
        if direct and not zygote.recipe.runs(plan["argv"], plan["cwd"], plan["env"]):
            return "its Python or the options of that have changed"
        if changed := env_tracking.shared_differences(
            zygote.launch.env, shareable(plan["env"], spec.secrets)
        ):
            return f"{changed[0]} has changed"
    return None
