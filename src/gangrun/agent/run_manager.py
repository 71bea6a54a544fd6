"""All the runs and job folders on a node."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gangrun.agent import order_file
from gangrun.agent.blocking import in_thread
from gangrun.agent.checkpoints.job_checkpoints import JobCheckpoints
from gangrun.agent.containers.container_workspace import workspace_for
from gangrun.agent.context import AgentContext
from gangrun.agent.isolation import unix_users
from gangrun.agent.isolation.impersonation import impersonate
from gangrun.agent.job_dir import JobFolder, remove
from gangrun.agent.node.disk_watch import DiskWatch
from gangrun.agent.process.supervisor_client import SupervisorClient
from gangrun.agent.run import Run
from gangrun.agent.run_state import Created
from gangrun.agent.run_table import RunTable
from gangrun.agent.telemetry.log_shipper import LogShipper
from gangrun.agent.warm import spare
from gangrun.agent.warm.idle import IdleZygotes
from gangrun.agent.warm.manager import WarmStartManager
from gangrun.model.agent_protocol import Prefetch, Prepare, RunId, RunPhase

log = logging.getLogger(__name__)
_SNAPSHOTS_LINGER_S, _SNAPSHOTS_YIELD_S = 120.0, 2.0
"""How long snapshots wait for their job's next attempt: on an idle node, and once another job starts."""
_TRASH_S = 0.5
"""Deleting waits, so as not to slow the start of the next job."""


class RunManager(RunTable[Run]):
    """Creates, adopts and releases the runs on a node, and deletes the folders of jobs that have ended."""

    def __init__(
        self,
        context: AgentContext,
        shipper: LogShipper,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
        changed: Callable[[RunId], None],
    ) -> None:
        super().__init__()
        self._context, self._shipper, self._spawn, self._changed = context, shipper, spawn, changed
        data = context.settings.data
        self._jobs_path, self._ahead_path = data / "jobs", data / "ahead"
        self._trash_path = data / "jobs/.trash"
        self.folders: dict[RunId, JobFolder] = {}
        self._warm_start: dict[RunId, WarmStartManager] = {}
        self._checkpoints: dict[RunId, JobCheckpoints] = {}
        self._idle_zygotes = IdleZygotes(for_other_jobs=not context.settings.tethered)
        self._trash: list[Path] = []
        self._building_ahead = asyncio.Lock()
        self.disk = DiskWatch(context, self)

    @property
    def fetching(self) -> bool:
        """Something may be about to use the caches."""
        return self._building_ahead.locked() or any(run.phase is RunPhase.PREPARING for run in self.alive)

    async def adopt(self) -> None:
        """Takes over what an earlier agent left, before the server hears of this one."""
        await in_thread(remove, self._trash_path)
        for path in sorted(self._ahead_path.glob("*")):
            with impersonate(unix_users.owner_of(path)):
                await self._end_leftover(path)
            await in_thread(remove, path)
        for path in sorted(self._jobs_path.glob("[!.]*-*")):
            job_id, _, uid = path.name.rpartition("-")
            job = self._folder_of(RunId(job_id, uid, 0))
            job.account = unix_users.owner_of(path)
            with impersonate(job.account):
                for folder in order_file.run_folders(path):
                    await self._adopt_run(job, folder)

    async def _adopt_run(self, job: JobFolder, folder: Path) -> None:
        order = order_file.load(job, folder)
        if order is None:  # ranks that nobody adopts would keep their GPUs
            await self._end_leftover(folder)
            return
        run = self._add(job, order, [])
        await run.adopt()
        log.info("Adopted attempt %d of job %s.", order.run.attempt, order.run.job)
        self._spawn(run.work())

    def _add(self, job: JobFolder, order: Prepare, conflicting: list[Run]) -> Run:
        warm_start, checkpoints = self._warm_start[job.id], self._checkpoints[job.id]
        run = Run(
            self._context,
            self._shipper,
            job,
            order,
            warm_start,
            checkpoints,
            self.disk,
            self._changed,
            conflicting,
            self._folder_of(RunId(order.folder_of, order.run.uid, 0)) if order.folder_of else None,
        )
        self.by_id[order.run] = run
        return run

    def _report_unknown(self, run_id: RunId) -> None:
        self._changed(run_id)

    def _begin(self, order: Prepare, conflicting: list[Run]) -> None:
        order = replace(order, spec=replace(order.spec, **self._context.settings.own_fields))
        log.info("Preparing attempt %d of job %s.", order.run.attempt, order.run.job)
        job = self._folder_of(order.run)
        job.unwanted = False
        started_ahead = self._warm_start[job.id].has_folder_for(order)
        if (leftover := job.attempt(order.run.attempt)).exists() and not started_ahead:
            self._discard(leftover)
        run = self._add(job, order, conflicting)
        for idle in self.folders.keys() - {other.job.id for other in self.alive}:
            self._checkpoints[idle].files.snapshots.close_later(_SNAPSHOTS_YIELD_S)
        run.handle(Created())
        self._spawn(run.work())

    def _release(self, run: Run) -> None:
        log.info("Attempt %d of job %s has ended.", run.order.run.attempt, run.order.run.job)
        run.release()
        if not any(other.job is run.job for other in self.by_id.values()):
            self._checkpoints[run.job.id].files.snapshots.close_later(_SNAPSHOTS_LINGER_S)
        if run.logs_arrived:
            self._discard(run.folder)
        else:
            log.warning("The server lacks the end of the log in %s; the next start sends it.", run.folder)
        for job in filter(None, (run.job, run.kept)):
            self._drop_if_done(job)

    def drop_folder(self, folder_id: RunId) -> None:
        self._idle_zygotes.job_ended(folder_id)
        if job := self.folders.get(folder_id):
            job.unwanted = True
            self._drop_if_done(job)

    def drop_checkpoints(self, newer: RunId) -> None:
        job = self.folders.get(RunId(newer.job, newer.uid, 0))
        if job and not any(
            run.job is job and run.order.run.attempt >= newer.attempt for run in self.by_id.values()
        ):
            self._checkpoints[job.id].drop()

    def reconnected(self) -> None:
        super().reconnected()
        for checkpoints in self._checkpoints.values():
            checkpoints.uploader.reconnected()

    def close(self) -> None:
        """Call this when the agent exits."""
        for run in self.by_id.values():
            run.detach()
        for checkpoints in self._checkpoints.values():
            checkpoints.close()

    def discard_unused(self, path: Path) -> bool:
        """Deletes a job's folder whatever it holds, unless a run uses it. Returns whether it did."""
        if any(job and job.path == path for run in self.by_id.values() for job in (run.job, run.kept)):
            return False
        self._discard(path)
        for job in [job for job in self.folders.values() if job.path == path]:
            self.drop_folder(job.id)
        return True

    async def build_ahead(self, order: Prefetch) -> None:
        if order.spare:
            if (
                self.alive
                or self.fetching
                or not self._idle_zygotes.wants_spare(order.run, order.spare.recipe)
            ):
                return
        elif order.spec.snapshot is None and order.spec.python is not None:
            return
        async with self._building_ahead:
            job = JobFolder(self._ahead_path, order.run)
            supervisor = SupervisorClient(job.path)
            try:
                job.account = await self._context.isolation.admit(order.submitter, job.path)
                with impersonate(job.account):
                    await supervisor.start()
                    workspace = workspace_for(
                        self._context, order.spec, job, job.path, supervisor, lambda _: None
                    )
                    if order.spare:
                        cgroups = self._context.isolation.hold(job.account, job.path, order.spare.grant)
                        await spare.load(order, workspace, job.path, cgroups, self._idle_zygotes)
                    else:
                        await workspace.build_ahead(order.pins)
            except Exception as error:  # one job's odd pyproject.toml must not end the agent
                log.info(
                    "Could not build ahead for job %s, which will try for itself: %s", order.run.job, error
                )
            await self._end_and_remove(supervisor, job.path)

    async def _end_leftover(self, path: Path) -> None:
        supervisor = SupervisorClient(path)
        await supervisor.attach()
        await self._end_and_remove(supervisor, path)

    async def _end_and_remove(self, supervisor: SupervisorClient, path: Path) -> None:
        supervisor.send({"do": "end", "patience_s": 0})
        await supervisor.finish()
        await in_thread(remove, path)

    def _folder_of(self, run_id: RunId) -> JobFolder:
        folder = JobFolder(self._jobs_path, run_id)
        if folder.id not in self.folders:
            self.folders[folder.id] = folder
            self._checkpoints[folder.id] = JobCheckpoints(self._context, folder)
            self._warm_start[folder.id] = WarmStartManager(self._context, folder, self._idle_zygotes)
        return self.folders[folder.id]

    def _drop_if_done(self, job: JobFolder) -> None:
        if not job.unwanted or any(job in (run.job, run.kept) for run in self.by_id.values()):
            return
        del self.folders[job.id]
        checkpoints = self._checkpoints.pop(job.id)
        checkpoints.close()
        self._warm_start.pop(job.id).close()
        self._context.isolation.let_go([other.path for other in self.folders.values()])
        if job.undelivered.exists() or order_file.run_folders(job.path):
            log.warning("Keeping %s, as not all of it has reached the server.", job.path)
            self._discard(checkpoints.files.cache.folder)
        else:
            self._discard(job.path)

    def _discard(self, path: Path) -> None:
        """Gone from its place at once, and deleted in the background."""
        try:
            self._trash_path.mkdir(mode=0o700, exist_ok=True)
            path = path.rename(self._trash_path / uuid.uuid4().hex)
        except FileNotFoundError:
            return
        except OSError:
            remove(path)  # on a full disk even a rename may fail
        self._trash.append(path)
        if len(self._trash) == 1:
            self._spawn(self._empty_trash())

    async def _empty_trash(self) -> None:
        await asyncio.sleep(_TRASH_S)
        paths, self._trash = self._trash, []
        await in_thread(_remove_all, paths)


def _remove_all(paths: list[Path]) -> None:
    for path in paths:
        remove(path)
