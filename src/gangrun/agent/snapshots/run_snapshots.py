"""Everything that one run does with snapshots, behind the few calls that `agent.run` makes."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from gangrun.agent.blocking import cancellation_check, in_thread
from gangrun.agent.files.job_files import JobFiles
from gangrun.agent.files.peer_protocol import Request, SnapshotRequest
from gangrun.agent.snapshots import transfer
from gangrun.agent.snapshots.job_snapshots import close
from gangrun.agent.snapshots.rank_links import RankLinks, RankStatus
from gangrun.model.agent_protocol import Prepare, TakeSnapshots
from gangrun.model.errors import GangError
from gangrun.model.snapshots import Intervals, SnapshotChoice, SnapshotId, SnapshotPart, SnapshotStatus
from gangrun.model.tiers import Holder
from gangrun.worker.shared_counters import MEMORY_GRANTED, SharedCounters
from gangrun.worker.snapshots import slot_file
from gangrun.worker.snapshots.agent_link import RESUME_FILE

log = logging.getLogger(__name__)
_SHARE_OF_MEMORY = 1 / 6
"""For copies of a peer's snapshots: of the job's `--mem`, and of the memory that is free."""
_RETRY_S = 0.5
_LONGEST_RETRY_S = 30.0
_FETCH_TRIES = 3
_SEND_S = 30.0


class RunSnapshots:
    """Gives the ranks the snapshot that they resume from, holds their new ones, and copies a peer's."""

    def __init__(
        self,
        files: JobFiles,
        order: Prepare,
        folder: Path,
        changed: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self._files, self._job, self._order, self._folder = files, files.snapshots, order, folder
        self._changed, self._say = changed, say
        self._ranks = range(order.first_rank, order.first_rank + order.grant.procs)
        self._links: RankLinks | None = None
        self._statuses: dict[int, RankStatus] = {}
        self._status = SnapshotStatus()
        self._plan: TakeSnapshots | None = None
        self._resumed: SnapshotId | None = None
        self._first_for_peer = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._fetching: asyncio.Task[None] | None = None
        self._copying: asyncio.Task[None] | None = None
        self._on_disk = False
        self._job.keep()

    def report(self) -> SnapshotStatus:
        return self._status

    def offer(self) -> None:
        """Call this when the job's earlier runs on this node have exited."""
        self._status = SnapshotStatus(parts=list(self._job.parts()))
        if self._status.parts and self._order.spec.max_nodes > 1:
            self._files.serve()

    def launch(self, choice: SnapshotChoice | None, counters: SharedCounters) -> None:
        """The ranks start at once, and wait for missing parts only when they reach `gangrun.steps`."""
        counters.header[MEMORY_GRANTED] = self._order.grant.mem_bytes
        self._job.begin_attempt(self._order.run.attempt, choice.id if choice else None)
        self._status = SnapshotStatus()
        if choice:
            self._resumed = choice.id
            (self._folder / RESUME_FILE).write_text(str(choice.id.step))
            self._fetching = self._spawn(self._fetch(choice))
        self._links = RankLinks(self._folder, self._ranks, self._received)

    def adopt(self) -> None:
        """The ranks of an earlier agent send their slots again."""
        self._job.begin_attempt(self._order.run.attempt, None)
        self._links = RankLinks(self._folder, self._ranks, self._received)

    def handle(self, plan: TakeSnapshots) -> None:
        if self._links is None:
            return
        earlier, self._plan = self._plan, plan
        self._tell_ranks()
        if plan.peer and (earlier is None or earlier.peer != plan.peer):
            if self._copying:
                self._copying.cancel()
            self._copying = self._spawn(self._copy(plan.peer))

    def close(self) -> None:
        """Call this when the ranks have exited, or the agent does."""
        links, self._links = self._links, None
        if links:
            links.close()
        self._job.end_attempt(self._order.run.attempt)
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _received(self, status: RankStatus, slots: list[int]) -> None:
        if status.resume:
            for link in self._links.take_resuming() if self._links else ():
                self._spawn(self._resume(link, status.rank))
            return
        earlier, self._statuses[status.rank] = self._statuses.get(status.rank), status
        if earlier and earlier.slots == status.slots:
            for slot in slots:
                os.close(slot)
        else:
            self._job.set_live(status.rank, slots)
        if self._links is None or len(self._statuses) < len(self._ranks):
            return
        statuses = self._statuses.values()
        for_peer = min(each.for_peer for each in statuses)
        self._first_for_peer = self._first_for_peer or for_peer
        # A rank has taken two snapshots only if all ranks have taken one.
        if all(each.whole > 1 for each in statuses):
            self._job.drop_earlier(lambda header: header.for_peer and 0 < for_peer == self._first_for_peer)
        with self._job.changed:
            self._job.changed.notify_all()
        self._tell_ranks()
        if all(proposals := [each.proposed for each in statuses]):
            snapshot, copy, save = map(max, zip(*filter(None, proposals), strict=True))
            self._propose((snapshot, copy, save), max(each.from_step for each in statuses))

    def _propose(self, intervals: Intervals, from_step: int) -> None:
        earlier = self._status.proposed
        self._status = msgspec.structs.replace(self._status, proposed=intervals, from_step=from_step)
        if intervals != earlier:
            if self._order.grant.procs < self._order.world_size:
                self._files.serve()
            self._changed()

    def _tell_ranks(self) -> None:
        intervals, from_step = (self._plan.intervals, self._plan.from_step) if self._plan else (None, 0)
        if self._links:
            self._links.tell({"intervals": intervals, "from_step": from_step, "copy_s": self._job.sending_s})

    async def _resume(self, link: socket.socket, rank: int) -> None:
        with link:
            if self._fetching:
                await asyncio.wait([self._fetching])
            if self._status.fetch_failed:
                return
            with self._job.changed:
                parts = {part: slots for part, slots in self._job.parts().items() if part.id == self._resumed}
                needed = [
                    part for part in parts if part.is_needed_by(range(rank, rank + 1), self._order.world_size)
                ]
                slots = [os.dup(slot) for part in needed for slot in parts[part]]
            await in_thread(_send_slots, link.dup(), slots)

    async def _fetch(self, choice: SnapshotChoice) -> None:
        here = self._job.parts()
        try:
            for holder in choice.holders:
                part = SnapshotPart(choice.id, holder.first_rank, holder.ranks)
                if part not in here and part.is_needed_by(self._ranks, self._order.world_size):
                    await self._fetch_part(holder, part)
        except (GangError, OSError) as error:
            self._say(
                f"Could not get the snapshot at step {choice.id.step} from {holder.server.node}: {error}"
            )
            self._status = msgspec.structs.replace(self._status, fetch_failed=True)
            self._changed()

    async def _fetch_part(self, holder: Holder, part: SnapshotPart) -> None:
        receive = partial(in_thread, self._receive, holder, SnapshotRequest(part, follow=False))
        for _ in range(_FETCH_TRIES - 1):
            with suppress(GangError, OSError):
                return await receive()
            await asyncio.sleep(_RETRY_S)
        return await receive()

    async def _copy(self, peer: Holder) -> None:
        first = SnapshotId(0, self._order.run.attempt, self._order.world_size)
        request, pause_s = (
            SnapshotRequest(SnapshotPart(first, peer.first_rank, peer.ranks), follow=True),
            _RETRY_S,
        )
        while True:
            try:
                await in_thread(self._receive, peer, request)
            except (GangError, OSError) as error:
                if pause_s < _LONGEST_RETRY_S <= 2 * pause_s:
                    self._say(
                        f"Warning: {self._order.grant.node} cannot copy the snapshots of {peer.server.node} "
                        f"({error}). If that node is lost, the job resumes from its last checkpoint."
                    )
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_RETRY_S)

    def _receive(self, holder: Holder, request: SnapshotRequest) -> None:
        """Blocking. If it follows the peer's snapshots, it ends only with an error."""
        attempt, check_cancelled = self._order.run.attempt, cancellation_check()
        reusable = partial(self._job.take_oldest_copy, attempt) if request.follow else list[int]
        allocate = partial(self._allocate, request.part.ranks)
        with self._files.peer(holder.server).ask(Request([], wait=False, snapshot=request)) as reader:
            while True:
                if slots := transfer.receive(reader, request.part, reusable, allocate, check_cancelled):
                    self._job.add_received(attempt, slots, is_copy=request.follow)
                if not request.follow:
                    break
        if not slots:
            raise GangError("That node no longer has it.")

    def _allocate(self, ranks: int, size: int) -> int:
        memory = min(slot_file.free_memory(), self._order.grant.mem_bytes or float("inf"))
        if 2 * ranks * size <= memory * _SHARE_OF_MEMORY:
            with suppress(OSError):
                return slot_file.allocate(slot_file.SHARED_MEMORY, size)
        if not self._on_disk:
            self._on_disk = True
            log.info(
                "Job %s: a peer's snapshots do not fit in memory, so they go to files.", self._order.run.job
            )
        return slot_file.allocate(self._folder, size)


def _send_slots(link: socket.socket, slots: list[int]) -> None:
    """Blocking. With no slots the rank gets no answer, and raises."""
    with link, suppress(OSError):
        link.settimeout(_SEND_S)
        try:
            for slot in slots:
                socket.send_fds(link, [msgspec.json.encode({"slots": len(slots)})], [slot])
        finally:
            close(slots)
