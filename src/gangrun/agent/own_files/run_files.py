"""One run's own files: restored before its ranks start, watched while they run, and sent when they end."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from gangrun.agent.blocking import in_thread, wait_for_event
from gangrun.agent.checkpoints.store import store_for
from gangrun.agent.context import AgentContext
from gangrun.agent.files.job_files import JobFiles
from gangrun.agent.job_dir import JobFolder
from gangrun.agent.own_files import last_changes, messages
from gangrun.agent.own_files import record as records
from gangrun.agent.own_files.fetch import HOLD, fetch
from gangrun.agent.own_files.in_place import SavesInPlace
from gangrun.agent.own_files.last_changes import LastChanges, choose_newest
from gangrun.agent.own_files.restore import Restore
from gangrun.agent.own_files.scan import FileChangedError, WorkingFolder
from gangrun.agent.own_files.sender import Sender, route_of
from gangrun.agent.own_files.state_watch import RanksEnded, StateWatch
from gangrun.model.agent_protocol import Prepare
from gangrun.model.errors import DamagedError, GangError, UnreachableError
from gangrun.model.files import Manifest
from gangrun.model.own_files import (
    FOLLOW_BYTES,
    FOLLOW_FILES,
    NodeFiles,
    OwnFilesStatus,
    is_log,
    show_paths,
)
from gangrun.model.units import format_size
from gangrun.storage.checkpoints import CheckpointStore
from gangrun.supervisor.secret_redaction import Redactor
from gangrun.transport import blob_client

T = TypeVar("T")
log = logging.getLogger(__name__)
_POLL_S = 0.2
_POLL_IN_PLACE_S = 2.0
_POLL_SHARE = 0.05
"""Looking for changes takes at most this share of the time."""
_RETRY_S = 2.0
_LEAST_TIME_S = 40.0
"""Sending gets at least this long after the order to kill. The server waits 60 s beyond the grace period."""


class RunFiles:
    """The own files of one run."""

    def __init__(
        self,
        context: AgentContext,
        job: JobFolder,
        cached: JobFiles,
        order: Callable[[], Prepare],
        changed: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        """`order` returns the latest order: a restarted agent gets the secrets again later."""
        self._context, self._job, self._order, self._changed, self._say = context, job, order, changed, say
        self._cached, self._holds_files = cached, False
        self._releasing: asyncio.Task[None] | None = None
        spec, self._node = order().spec, order().grant.node
        self._in_place = spec.workdir is not None
        self._folder = WorkingFolder(Path(spec.workdir or job.work), spec.state, spec.exclude_results)
        self.status = OwnFilesStatus()
        self._resumable = False
        self._saves_in_place = SavesInPlace(self._folder)
        self._sender: Sender | None = None
        self._watch: StateWatch | None = None
        self._store: CheckpointStore | None = None
        self._task: asyncio.Task[None] | None = None
        self._sending: asyncio.Task[None] | None = None
        self._launched = self._ended = False
        self._wake = asyncio.Event()
        self._deadline: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._retry_at = 0.0

    @property
    def _watches_state(self) -> bool:
        order = self._order()
        return bool(order.own_files and order.spec.state) and not (self._in_place and order.node_rank)

    def resume_args(self, *, has_snapshot: bool) -> list[str]:
        """The words to append to the command."""
        order = self._order()
        args = order.spec.resume_args if self._resumable or order.resume or has_snapshot else []
        if order.spec.resume_args and order.node_rank == 0 and (args or order.run.attempt > 1):
            self._say(
                "Appending --resume-args to the command."
                if args
                else "There is nothing to resume from, so --resume-args is not used."
            )
        return args

    async def restore(self) -> None:
        """Call it after the set-up, whose files do not follow the job."""
        order, context = self._order(), self._context
        if (wanted := order.own_files) is None:
            return
        self._resumable = wanted.resumable
        if self._in_place:
            if self._watches_state:
                await in_thread(self._saves_in_place.look)
            return
        share = NodeFiles()
        if wanted.fetch:
            route, params = route_of(order)
            ask = partial(context.connection.call, "GET", route, params=params, into=NodeFiles, timeout=300)
            share = await self._retry(ask)
        elif order.run.attempt == 1 and not order.spec.setup:
            return
        restore = await in_thread(Restore, self._job, self._folder, order, share)
        files = await self._retry(lambda: restore.missing(self._code(restore)))
        try:
            if needed := [file for file in files if not file.link]:
                self._holds_files = True
                await fetch(context, self._cached, order, needed, share.start.other_store, self._report_moved)
            await in_thread(restore.apply, files, self._cached.cache.folder)
        except DamagedError as error:
            advice = f"`gang pull {order.run.job}` gets its results."
            raise DamagedError(f"The job's own files cannot be restored. {error} {advice}") from None
        self._resumable = share.resumable or (wanted.nodes == 1 and restore.keeps_work)
        self.status = OwnFilesStatus(stored=bool(share.start.files or share.start.deleted))
        for topic, text in share.start.warnings.items():
            self._warn(topic, text)
        if restore.outdated:
            self._warn(*messages.outdated(self._node, restore.outdated))
        if (received := share.start.files) and order.node_rank == 0:
            newest = [
                file.path
                for file in sorted(received, key=lambda file: (is_log(file.path), -file.modified_ns))
            ]
            size = format_size(sum(file.size for file in received))
            self._say(f"The job's own files follow it: {show_paths(newest)} ({size}).")

    def start(self, is_healthy: Callable[[], bool]) -> None:
        """Call it when the ranks have started, or were adopted. `is_healthy` says that none has failed."""
        self._launched = True
        if self._holds_files:  # Every node has its files now.
            self._releasing = asyncio.create_task(self._release_cache())
        if self._watches_state:
            self._task = asyncio.create_task(
                self._keep_watching(lambda: self._deadline is None and is_healthy())
            )

    def hurry(self, after_s: float) -> None:
        """The run was told to end. Limits the time for sending."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + max(after_s, _LEAST_TIME_S)
        if self._deadline is None or deadline < self._deadline:
            self._deadline = deadline
            if self._launched:
                if self._timer:
                    self._timer.cancel()
                self._timer = loop.call_at(deadline, self.cancel)

    def cancel(self) -> None:
        """The timer too, because it would keep the ended run and its open files in memory."""
        for pending in (self._task, self._sending, self._timer):
            if pending:
                pending.cancel()

    async def finish(self, ended: RanksEnded, *, stop_seen: bool) -> None:
        """Call it when no process is left. Problems become warnings."""
        order = self._order()
        if not (self._launched and order.own_files) or (self._in_place and not self._watches_state):
            return
        # An engine can signal the ranks itself, and then a clean exit does not mean success.
        was_stopped = stop_seen or self._deadline is not None or self._context.settings.one_job
        if not (ended.early or was_stopped or order.spec.state or order.own_files.nodes > 1):
            return  # The job has succeeded.
        self._ended = True
        self._wake.set()
        if self._task:
            await asyncio.wait([self._task])
        try:
            if self._in_place:
                await in_thread(self._saves_in_place.look)
            elif last := await in_thread(self._find_last_changes, ended):
                await self._send_in_time(last)
        except (GangError, OSError) as error:
            self._warn_if_restarted(*messages.not_sent(self._node, str(error)))
        except Exception as error:  # One job's odd files must not end the agent.
            log.exception("Could not send the own files of job %s", order.run.job)
            self._warn_if_restarted(*messages.not_sent(self._node, f"{error!r}."))
        self._count_saves()

    def _report_moved(self, size: int) -> None:
        self.status = replace(self.status, moved=size)
        self._changed()

    async def _release_cache(self) -> None:
        with suppress(OSError):
            await in_thread(self._cached.cache.release, lambda name: name == HOLD)

    def _code(self, restore: Restore) -> Manifest:
        snapshot, context = self._order().spec.snapshot, self._context
        if snapshot and restore.code_to_put_back:
            return blob_client.get_manifest(context.connection, snapshot, context.blob_cache)
        return Manifest()

    async def _keep_watching(self, is_healthy: Callable[[], bool]) -> None:
        while not self._ended:
            pause_s = _POLL_IN_PLACE_S if self._in_place else _POLL_S
            try:
                if self._in_place:
                    began = time.monotonic()
                    await in_thread(self._saves_in_place.look)
                    took_s = time.monotonic() - began
                else:
                    took_s = await in_thread(self._step, is_healthy)
                pause_s = max(pause_s, took_s / _POLL_SHARE)
            except Exception as error:  # Whatever it is, the job trains on, and the next save may work.
                self._retry_at = time.monotonic() + _RETRY_S
                if not isinstance(error, UnreachableError) or self._context.online.is_set():
                    self._warn(*messages.not_stored(self._node, error))
            if self._watch and self._watch.stuck:
                self._warn(*messages.not_copied(self._node, self._watch.stuck))
            self._count_saves()
            await wait_for_event(self._wake, pause_s)

    def _step(self, is_healthy: Callable[[], bool]) -> float:
        """Returns how long it took to look for changes."""
        (sender, watch), began = self._load(), time.thread_time()
        view = watch.poll() if is_healthy() else None
        took_s = time.thread_time() - began
        if view is not None and is_healthy():
            with suppress(FileChangedError):
                sender.copy(view)
                watch.record_save(view)
        if sender.is_behind and time.monotonic() >= self._retry_at:
            sender.store_save()
            sender.send_list()
        return took_s

    def _load(self) -> tuple[Sender, StateWatch]:
        if self._sender is None or self._watch is None:
            job = self._job
            record = records.load(job.path) or records.of_code(job.unpacked())
            self._sender = Sender(
                self._context.connection, self._open_store, job, self._folder, self._order(), record
            )
            of_others = record.received.keys() - record.to_deliver
            self._watch = StateWatch(self._folder, self._sender.stamps_of_last_save(), of_others)
        return self._sender, self._watch

    def _open_store(self) -> CheckpointStore:
        spec = self._order().spec
        if not all(spec.secrets.values()) and spec.checkpoint_store != "server":
            raise UnreachableError("The server has not yet sent the job's secrets again.")
        self._store = self._store or store_for(self._context, spec, spec.checkpoint_store)
        return self._store

    def _find_last_changes(self, ended: RanksEnded) -> LastChanges | None:
        """The folder's record is written before anything is sent, because sending can fail."""
        sender, watch = self._load()
        record = sender.record
        if (last := last_changes.find(self._folder, record, watch, ended)) is None:
            return None
        stored = sender.stamps_of_last_save()
        state = {
            path
            for path in last.finished_state
            if sender.is_behind or last.state.get(path) != stored.get(path)
        }
        record.ran, record.written = self._order().run.attempt, last.written
        record.unsent = {*last.others, *last.deleted, *state}
        record.left_behind = (
            last.others.keys() - choose_newest(last.others, FOLLOW_BYTES, FOLLOW_FILES).keys()
        )
        records.save(self._job.path, record)
        return last

    async def _send_in_time(self, last: LastChanges) -> None:
        if last.unfinished:
            in_state = all(map(self._folder.in_state, last.unfinished))
            self._warn_if_restarted(*messages.unfinished(self._node, last.unfinished, in_state=in_state))
        self._sending = asyncio.create_task(self._send(last))
        if self._deadline is not None and asyncio.get_running_loop().time() >= self._deadline:
            self._sending.cancel()
        await asyncio.wait([self._sending])
        if self._sending.cancelled():
            raise GangError("The time ran out: a longer --grace gives more.")
        self._sending.result()

    async def _send(self, last: LastChanges) -> None:
        sender, _ = self._load()
        record, in_state = sender.record, self._folder.in_state
        complete = not any(map(in_state, last.unfinished))

        def send_state() -> None:
            sender.copy(last.state, ranks_ended=True)
            sender.store_save()

        def send_others() -> None:
            chosen = choose_newest(last.others, *sender.limit()) if last.others else {}
            record.left_behind = last.others.keys() - chosen.keys()
            sender.store_others(chosen, last.deleted)

        unsent: set[str] = set()
        for send, is_state in ((send_state, True), (send_others, False)):
            try:
                await self._retry(send)
            except (GangError, OSError) as error:
                self._warn_if_restarted(*messages.not_sent(self._node, str(error)))
                unsent |= {path for path in record.unsent if in_state(path) == is_state}
                complete = complete and not is_state
        record.serial += 1
        await self._retry(partial(sender.send_list, complete=complete))
        record.unsent, self.status = unsent, replace(self.status, stored=True)
        await in_thread(records.save, self._job.path, record)
        if left := {path: last.others[path] for path in sorted(record.left_behind)}:
            self._warn_if_restarted(*messages.left_behind(self._node, left))

    async def _retry(self, work: Callable[[], T]) -> T:
        return await self._context.retry_while_offline(lambda: in_thread(work))

    def _count_saves(self) -> None:
        saves = self._sender.reported_saves if self._sender else self._saves_in_place.count
        if saves > self.status.saves:
            self.status = replace(self.status, saves=saves, stored=not self._in_place)
            self._changed()

    def _warn_if_restarted(self, topic: str, text: str) -> None:
        self.status = replace(
            self.status, if_restarted=self.status.if_restarted | {topic: self._redact(text)}
        )

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self.status.warnings:
            self.status = replace(self.status, warnings=self.status.warnings | {topic: self._redact(text)})
            self._changed()

    def _redact(self, text: str) -> str:
        return Redactor(self._order().spec.secrets.values()).apply_to_text(text)
