"""Carries out the actions of a run's state machine (`agent.run_state`), and gives it the results."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from gangrun.agent import mpi_remote_shell, order_file, run_state
from gangrun.agent.checkpoints import intake
from gangrun.agent.checkpoints.job_checkpoints import JobCheckpoints
from gangrun.agent.checkpoints.run_checkpoints import RunCheckpoints
from gangrun.agent.checkpoints.store import list_store
from gangrun.agent.containers.container_workspace import workspace_for
from gangrun.agent.context import AgentContext
from gangrun.agent.idle_shell import IdleWatch
from gangrun.agent.inputs.run_inputs import RunInputs
from gangrun.agent.isolation.impersonation import impersonate
from gangrun.agent.job_dir import JobFolder
from gangrun.agent.node.disk_watch import DiskWatch
from gangrun.agent.own_files.run_files import RunFiles
from gangrun.agent.own_files.state_watch import RanksEnded
from gangrun.agent.process import breakpoints, collectives, exit_classifier, hang_detection, peer_liveness
from gangrun.agent.process.graceful_stop import StopCoordinator
from gangrun.agent.process.supervisor_client import SupervisorClient
from gangrun.agent.results.delivery import ResultDelivery, take_over_folder
from gangrun.agent.roles import RunRole
from gangrun.agent.run_state import Do, RunState, Task
from gangrun.agent.setup import connectivity_check, gang_key
from gangrun.agent.setup.builder import SetupError
from gangrun.agent.setup.kept_workspace import kept_workspace_for
from gangrun.agent.setup.run_packages import RunPackages
from gangrun.agent.setup.startup import RunPorts, set_up
from gangrun.agent.setup.workspace import Workspace
from gangrun.agent.snapshots.run_snapshots import RunSnapshots
from gangrun.agent.telemetry.log_shipper import LogShipper
from gangrun.agent.telemetry.metrics_shipper import MetricsShipper
from gangrun.agent.telemetry.resource_sampler import ResourceSampler
from gangrun.agent.warm.manager import WarmStartManager
from gangrun.model import agent_protocol
from gangrun.model.agent_protocol import Prepare, RunId, RunPhase, RunStatus
from gangrun.model.debugging import Breakpoint
from gangrun.model.errors import DamagedError, GangError
from gangrun.model.job import Cause, CauseKind
from gangrun.supervisor.secret_redaction import Redactor
from gangrun.worker.shared_counters import SharedCounters

log = logging.getLogger(__name__)
_SAMPLE_S = 0.5
_NODES_THAT_LOG_SETUP = 4
_REPORT_SOON_S = 0.05


class Run:
    """The processes, files and sockets of one node's share of one attempt."""

    def __init__(
        self,
        context: AgentContext,
        shipper: LogShipper,
        job: JobFolder,
        order: Prepare,
        warm_start: WarmStartManager,
        checkpoints: JobCheckpoints,
        disk: DiskWatch,
        changed: Callable[[RunId], None],
        conflicting: Sequence["Run"] = (),
        kept: JobFolder | None = None,
    ) -> None:
        self.kept = kept
        """For a placeholder: the folder of the ended job, in which it runs."""
        self._context, self.job, self.order, self._warm_start = context, job, order, warm_start
        self._changed, self._disk, self._conflicting = partial(changed, order.run), disk, conflicting
        self.state = RunState(order)
        self.folder = job.attempt(order.run.attempt)
        self.logs_arrived = self._leaves_zygote = False
        self._created_at = time.monotonic()
        self._log = shipper.add(order.run, job)
        self._supervisor = SupervisorClient(self.folder, self._supervisor_changed, self._log.wake)
        self.idle = IdleWatch(context, order, self._supervisor)
        self._ports = RunPorts(context, order)
        self._metrics = MetricsShipper(context, order.run, self.folder)
        self._peers = peer_liveness.PeerMonitor(order.run, order.node_rank, self._changed)
        self._collectives = collectives.CollectivesReader(self.folder, order)
        self._own_files = RunFiles(
            context, job, checkpoints.files, lambda: self.state.order, self._changed, self._log.say
        )
        self._packages = RunPackages(lambda: self.state.order, self._changed)
        self._role = RunRole(self.state, self.folder, self._changed)
        self._inputs = RunInputs(context, job, self._changed, self._log_setup)
        self._workspace: Workspace
        self._set_up_ahead: Workspace | None = None
        self._stop: StopCoordinator | None = None
        self._breakpoints: list[Breakpoint] = []
        self._checkpoints = RunCheckpoints(context, checkpoints, order, self.folder, self._changed)
        self._snapshots = RunSnapshots(checkpoints.files, order, self.folder, self._changed, self._log.say)
        self._tasks: asyncio.Queue[Task] = asyncio.Queue()
        self._background: dict[Do, asyncio.Task[None]] = {}
        self._abortable: asyncio.Timeout | None = None
        self._aborted, self._exited = asyncio.Event(), asyncio.Event()
        self._report_timer: asyncio.TimerHandle | None = None

    @property
    def phase(self) -> RunPhase:
        return self.state.phase

    @property
    def container_pid(self) -> int:
        return self._supervisor.status.container_pid

    def handle(self, event: agent_protocol.RunOrder | run_state.Event) -> None:
        with impersonate(self.job.account):
            for action in self.state.handle(event):
                self._carry_out(action)

    def fail_with(self, cause: Cause) -> None:
        self.handle(run_state.Failed(cause))

    async def work(self) -> None:
        """Does the run's tasks until its results are delivered."""
        while self.phase is not RunPhase.DELIVERED:
            task = await self._tasks.get()
            if task is Task.START_SUPERVISOR:
                await self._start_supervisor()
            else:
                with impersonate(self.job.account):
                    await self._do_task(task)
            self.handle(run_state.TaskEnded())

    async def adopt(self) -> None:
        """Connects to the supervisor that an earlier agent left. Follow with `work`."""
        await self._supervisor.attach()
        await self._supervisor.until(lambda: self._supervisor.has_status)
        self._supervisor_changed()
        status, damaged = self._supervisor.status, False
        try:
            if status.launched:
                self._watch_ranks(SharedCounters(str(self.folder)))
                self._snapshots.adopt()
                if not status.done and (first := status.pids.get(self.order.first_rank)):
                    cgroups = self._context.isolation.hold(self.job.account, self.job.path, self.order.grant)
                    self._warm_start.adopt(self.order, self.folder, cgroups, first[0])
        except (OSError, ValueError):  # A power failure can leave files empty or missing.
            self._stop, damaged = None, True
        self.handle(run_state.Adopted(status.launched, damaged))

    def detach(self) -> None:
        """Call this when the agent exits. The supervisor keeps running."""
        self.release()
        self._checkpoints.cancel_after(0)
        self._ports.stop_listening()
        self._warm_start.close()
        self._metrics.detach()
        self._supervisor.detach()

    def release(self) -> None:
        """Call this when the attempt has ended on every node."""
        for task in self._background.values():
            task.cancel()
        self._own_files.cancel()
        self._cancel_report_timer()
        self._peers.close()
        self._role.close()
        self._snapshots.close()

    def report(self, version: tuple[int, int]) -> RunStatus:
        self._cancel_report_timer()
        counters = self._stop.read() if self._stop else run_state.Counters()
        peers, (parts, tiers) = self._peers, self._checkpoints.report()
        status = self.state.status(version, counters, self._exits(), parts, peers.vanished, peers.unreachable)
        events = self._context.devices.events_since(self._created_at, self.order.grant.gpus)
        with impersonate(self.job.account):
            readings = self._collectives.report(status.exits)
        status = replace(
            self._packages.add_to(status), leaves_zygote=self._leaves_zygote, role=self._role.status
        )
        status = replace(status, input=self._inputs.progress, breakpoints=self._breakpoints)
        status = replace(status, snapshots=self._snapshots.report(), own_files=self._own_files.status)
        return replace(status, tiers=tiers, device_events=events, collectives=readings)

    async def stacks(self) -> list[agent_protocol.RankStack]:
        running = self.phase is RunPhase.RUNNING
        return await hang_detection.take_stacks(self._supervisor, self.folder / "stacks") if running else []

    def _carry_out(self, action: run_state.Action) -> None:
        match action:
            case Task():
                self._tasks.put_nowait(action)
            case Do.REPORT:
                self._changed()
            case Do.REPORT_SOON:
                loop = asyncio.get_running_loop()
                self._report_timer = self._report_timer or loop.call_later(_REPORT_SOON_S, self._changed)
            case Do.ABORT_PREPARING:
                if self._abortable and not self._aborted.is_set():
                    self._abortable.reschedule(0)
                self._aborted.set()
            case Do.WATCH_PEERS:
                assert self.state.layout is not None
                self._peers.watch(self.state.layout)
            case Do.LIST_STORE:
                self._in_background(action, self._try_to_list_store())
            case Do.TAKE_STACKS:
                self._in_background(action, self._take_stacks())
            case Do.SIGNAL_RANKS:
                breakpoints.end_waits(self.folder)
                number = int(signal.Signals[self.order.spec.stop_signal])
                self._supervisor.send({"do": "signal", "signal": number})
            case run_state.EndProcesses(patience_s):
                self._supervisor.send({"do": "end", "patience_s": patience_s})
            case run_state.CoordinateStop(order, ranks_gone):
                assert self._stop is not None
                breakpoints.end_waits(self.folder)
                self._stop.handle_order(order, ranks_gone=ranks_gone)
            case agent_protocol.CheckPeers():
                self._peers.check(action)
            case agent_protocol.TakeSnapshots():
                self._snapshots.handle(action)
            case agent_protocol.RolePeers():
                self._role.handle(action)
            case run_state.CancelUploads(after_s):
                self._checkpoints.cancel_after(after_s)
                self._own_files.hurry(after_s)
            case run_state.ForCheckpoints(order):
                self._checkpoints.handle(order)
                self._packages.order_changed()

    async def _do_task(self, task: Task) -> None:
        match task:
            case Task.SET_UP:
                await self._prepare(self._set_up)
            case Task.LIST_STORE:
                await self._prepare(self._list_store)
            case Task.RESTORE:
                await self._prepare(self._restore)
            case Task.LISTEN:
                await self._prepare(self._listen)
            case Task.PROBE:
                await self._prepare(self._probe)
            case Task.LAUNCH:
                await self._prepare(self._launch)
            case Task.SUPERVISE:
                await self._supervise()
            case Task.CLEAN_UP:
                await self._clean_up()
            case Task.FLUSH_UPLOADS:
                if error := await self._checkpoints.flush():
                    self._fail(CauseKind.CHECKPOINT, error)
                await self._finish_own_files()
            case Task.DELIVER:
                await self._deliver()

    async def _start_supervisor(self) -> None:
        job, order, isolation = self.job, self.order, self._context.isolation
        try:
            job.account = await isolation.admit(order.submitter, job.path)
            with impersonate(job.account):
                cgroups = isolation.hold(job.account, job.path, order.grant)
                await self._warm_start.begin(order, self.folder, cgroups)
                self._create_folder()
                fork = partial(self._warm_start.fork_supervisor, self._aborted)
                self._set_up_ahead = await self._warm_start.claim_container(
                    self._supervisor, self._log_setup, self._aborted
                )
                if self._set_up_ahead is None and not await self._warm_start.claim_forks(self._supervisor):
                    await self._supervisor.start(cgroups, fork)
                if self._context.settings.tethered:
                    self._supervisor.send({"do": "tether"})
        except GangError as error:
            self._fail(CauseKind.SETUP, str(error))
        except OSError as error:
            self._fail(CauseKind.NODE, f"node {order.grant.node} could not set up the job's folder: {error}")

    def _create_folder(self) -> None:
        self.job.output.mkdir(parents=True, exist_ok=True)
        self.job.undelivered.touch()
        self.folder.mkdir(exist_ok=True)
        (self.folder / "stacks").mkdir()
        (self.folder / collectives.FOLDER).mkdir()
        intake.make_folders(self.folder)
        self._metrics.make_file()
        order_file.save(self.order, self.folder)

    async def _prepare(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Does one task of the first phase. Any error fails the run, and not the agent."""
        if self._aborted.is_set():
            return
        self._abortable = scope = asyncio.timeout(None)
        try:
            async with scope:
                await work()
        except (GangError, OSError) as error:
            if not scope.expired():
                self._fail(CauseKind.SETUP, str(error), error.output if isinstance(error, SetupError) else "")
        except Exception as error:
            log.exception("Could not prepare job %s", self.order.run.job)
            self._fail(CauseKind.SETUP, f"the agent could not prepare the job: {error!r}")
        finally:
            self._abortable = None

    async def _set_up(self) -> None:
        conflicting, self._conflicting = self._conflicting, ()
        for other in conflicting:
            await other._exited.wait()
        self._snapshots.offer()
        await take_over_folder(self.job, self.order)
        self._workspace = self._set_up_ahead or (kept_workspace_for if self.kept else workspace_for)(
            self._context,
            self.order.spec,
            self.kept or self.job,
            self.folder,
            self._supervisor,
            self._log_setup,
        )
        self._packages.watch(self._workspace)
        if self.order.spec.inputs:  # Before the set-up, which may use them.
            await self._workspace.fetch_code()
            await self._inputs.place(self.state.order)
        await set_up(self._context, self.state.order, self._workspace)
        await gang_key.write_key(self._context, self.order, self.folder)
        await self._own_files.restore()
        await self._inputs.put_back(self.state.order)

    async def _list_store(self) -> None:
        if listing := await list_store(self._context, self.state.order):
            self.handle(run_state.Listed(listing))

    async def _try_to_list_store(self) -> None:
        """If the store cannot be read now, the next attempt lists it."""
        try:
            await self._list_store()
        except GangError as error:
            message = Redactor(self.state.order.spec.secrets.values()).apply_to_text(str(error))
            log.warning("Could not list the checkpoints of job %s. %s", self.order.run.job, message)

    async def _restore(self) -> None:
        order, damage = self.state.order, None
        try:
            if not await self._checkpoints.restore.run(order):
                return
        except DamagedError as error:
            damage = str(error).rstrip(".")
        self.handle(run_state.Restored(order.resume.id if order.resume else None, damage))

    async def _listen(self) -> None:
        self.handle(run_state.Listening(await self._ports.listen()))

    async def _probe(self) -> None:
        assert self.state.probe is not None
        results = await connectivity_check.dial_all(self.order.run, self.state.probe.peers)
        self.handle(run_state.Probed(results))

    async def _launch(self) -> None:
        order, layout = self.order, self.state.layout
        assert layout is not None
        self._ports.stop_listening()
        counters = SharedCounters.create(str(self.folder), order.first_rank, order.grant.procs)
        self._snapshots.launch(self.state.snapshot, counters)
        resume_args = self._own_files.resume_args(has_snapshot=self.state.snapshot is not None)
        plans = self._workspace.plans(order, layout, resume_args)
        self._role.add_variables(plans, layout)
        why_cold = self._warm_start.why_cold(plans)
        self._supervisor.send(
            {
                "do": "launch",
                "plans": plans,
                "log_bytes_per_s": order.log_bytes_per_s,
                "warm": why_cold is None,
                "stubs": self._warm_start.uses_stubs,
                "beacon": peer_liveness.liveness_address(order.run, layout, order.node_rank),
            }
        )
        self._watch_ranks(counters)
        self.handle(run_state.Launched(why_cold))

    def _watch_ranks(self, counters: SharedCounters) -> None:
        self._stop = StopCoordinator(counters.header, counters.rows)
        self._checkpoints.ranks_started(counters, self._log.say, partial(self._fail, CauseKind.CHECKPOINT))
        self._own_files.start(lambda: not any(self._exit_codes()))
        self._metrics.start(ResourceSampler(self._context.gpus, self.order, self.folder, self._supervisor))

    async def _supervise(self) -> None:
        self._ports.stop_listening()
        helpers = [
            asyncio.create_task(self._sample()),
            asyncio.create_task(self.idle.run(self._log_on_first_node)),
            asyncio.create_task(self._role.watch()),
            asyncio.create_task(mpi_remote_shell.serve(self._context, self.order.run, self.folder)),
            asyncio.create_task(self._warm_start.keep_ready(self._log_on_first_node)),
        ]
        try:
            await self._supervisor.until(lambda: self._supervisor.status.done)
        finally:
            self._breakpoints = []
            for helper in helpers:
                helper.cancel()

    async def _sample(self) -> None:
        detector = hang_detection.StallDetector(self.order.spec.hang_timeout_s)
        while self._stop is not None:
            self._checkpoints.sample()
            if (waiting := breakpoints.find(self.folder, self.order)) != self._breakpoints:
                self._breakpoints = waiting
                self._changed()
            if self.order.spec.idle_s is None:  # A shell's ranks only hold its nodes.
                detector.observe(self._activity(), paused=bool(waiting))
            why_cold = self._warm_start.cold_reason() if self.state.warm else None
            counters, recipe = self._stop.read(), self._warm_start.spare_recipe
            self.handle(run_state.Sampled(time.monotonic(), counters, detector.stall, why_cold, recipe))
            if self._collectives.has_news():
                self._changed()
            await asyncio.sleep(_SAMPLE_S)

    async def _take_stacks(self) -> None:
        stacks = None
        try:
            stacks = await hang_detection.take_stacks(self._supervisor, self.folder / "stacks")
        except OSError as error:
            log.warning("Could not read the stacks of job %s: %s", self.order.run.job, error)
        self._collectives.ask()
        self.handle(run_state.StacksTaken(stacks))

    async def _clean_up(self) -> None:
        await self._supervisor.finish()
        if self.container_pid > 0 and not self._warm_start.has_next_container:
            await self._supervisor.until(lambda: self._supervisor.gone)  # and with it the container
        self._snapshots.close()
        self._log.overflow += self._supervisor.status.unspooled
        self._metrics.finish()
        self._ports.release()
        failed = any(ending.code for ending in self._supervisor.status.endings.values())
        self._leaves_zygote = await self._warm_start.run_ended(self.folder, may_restart=failed)
        if cause := await self._disk.explain(self.job.path, self._exits()):
            self.fail_with(cause)
        if failures := [one.message for one in self._exits() if one.kind is not agent_protocol.ExitKind.OK]:
            with impersonate(None):
                await self._context.devices.after_failure(self._created_at, self.order.grant.gpus, failures)

    async def _finish_own_files(self) -> None:
        status = self._supervisor.status
        ended = RanksEnded.of(self._exit_codes(), signalled=status.signalled, all_ended=status.done)
        await self._own_files.finish(ended, stop_seen=self._stop is not None and self._stop.read().stop_seen)

    async def _deliver(self) -> None:
        self._exited.set()
        await ResultDelivery(self._context, self.job, self.order, self._log.say).deliver()
        if problem := await self._metrics.delivered():
            self._log.say(f"Warning: the last metrics were not delivered. {problem}")
        self.logs_arrived = await self._log.close()

    def _supervisor_changed(self) -> None:
        status = self._supervisor.status
        summary = run_state.SupervisorChanged(
            signalled=status.signalled,
            warm=status.warm,
            ended=len(status.endings),
            rank_ended=any(ending.ranks for ending in status.endings.values()),
            failed=any(ending.code for ending in status.endings.values()),
            done=status.done,
            folder_deleted=status.folder_deleted,
        )
        self.handle(summary)

    def _exits(self) -> list[agent_protocol.RankExit]:
        endings, now = self._supervisor.status.endings.values(), time.monotonic()
        return [one for ending in endings if ending.ranks for one in exit_classifier.examine(ending, now)]

    def _exit_codes(self) -> list[int]:
        return [ending.code for ending in self._supervisor.status.endings.values() if ending.ranks]

    def _activity(self) -> tuple[int, int]:
        return self._stop.activity if self._stop else 0, self._log.size()

    def _in_background(self, action: Do, work: Coroutine[Any, Any, None]) -> None:
        """Replaces the earlier work for the same action."""
        if earlier := self._background.get(action):
            earlier.cancel()
        self._background[action] = asyncio.create_task(work)

    def _cancel_report_timer(self) -> None:
        if self._report_timer:
            self._report_timer.cancel()
            self._report_timer = None

    def _log_setup(self, text: str) -> None:
        """Only a few nodes log their set-up, because all of them would say the same."""
        if self.order.node_rank < (_NODES_THAT_LOG_SETUP if self.order.run.attempt == 1 else 1):
            self._log.say(text)

    def _log_on_first_node(self, text: str) -> None:
        if self.order.node_rank == 0:
            self._log.say(text)

    def _fail(self, kind: CauseKind, message: str, detail: str = "") -> None:
        self.fail_with(Cause(kind=kind, node=self.order.grant.node, message=message, detail=detail))
