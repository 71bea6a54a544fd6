"""The server's one writer, around the production core. All that survives a crash is what it committed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from gangrun.core import events
from gangrun.core.core import Core
from gangrun.core.effects import Effects, Stored
from gangrun.model import wire
from gangrun.model.allocation import Allocation, Traits
from gangrun.model.errors import ConflictError, DeniedError, GangError
from gangrun.model.job import Job, Usage
from gangrun.model.node import Node
from gangrun.model.policy import Policy
from gangrun.sim.faults.checker import Checker
from gangrun.sim.faults.network import End, Link
from gangrun.sim.faults.stage import Action, Stage

_encode, _pack = msgspec.json.encode, msgspec.msgpack.encode
_job = msgspec.json.Decoder(Job).decode
_allocation = msgspec.json.Decoder(Allocation).decode
_from_agent = msgspec.msgpack.Decoder(wire.Hello | wire.Report | wire.Changed).decode


@dataclass(slots=True)
class _Batch:
    core: Core
    writes: Effects = field(default_factory=Effects)
    afterwards: list[Action] = field(default_factory=list)


class Server:
    def __init__(self, stage: Stage, checker: Checker, policy: Policy, traits: Traits) -> None:
        self._stage, self._checker, self._traits = stage, checker, traits
        self.on_commit: Action = lambda: None
        self.inherited: list[str] = []
        """The requests that it found when it last started."""
        self._allocations: dict[str, bytes] = {}
        self._jobs: dict[str, bytes] = {}
        self._nodes: dict[str, bytes] = {}
        self._usage: list[bytes] = []
        self._policy, self._last_serial = _encode(policy), 0
        self.core: Core | None = None
        self._sockets: dict[Link, str | None] = {}
        """For each, the one job that its token serves."""
        self._links: dict[str, Link] = {}
        self._queue: list[Callable[[_Batch], object]] = []
        self._wake_at: float | None = None

    def start(self) -> None:
        if self.core is not None:
            return
        self._stage.tell("server", "starts from what it committed")
        stored = Stored(
            jobs=[job for job in map(_job, self._jobs.values()) if not job.state.final],
            nodes=[msgspec.json.decode(self._nodes[name], type=Node) for name in sorted(self._nodes)],
            allocations=[_allocation(self._allocations[key]) for key in sorted(self._allocations)],
            policy=msgspec.json.decode(self._policy, type=Policy),
            usage=[msgspec.json.decode(used, type=Usage) for used in self._usage],
            last_serial=self._last_serial,
        )
        self.core = Core(stored, self._stage.now, lambda _: self._traits)
        self.inherited = list(self._allocations)
        self.post(events.Tick())

    def post(self, event: events.Event) -> None:
        self._post(partial(self._apply, event))

    def crash(self, how: str, down_s: float, *, quietly: bool = False) -> None:
        if self.core is None:
            return
        self._stage.tell("server", f"FAULT: {how}; back in {down_s:.1f} s")
        for link in self._sockets:
            link.hang_up(link.server, quietly=quietly)
        self.core = self._wake_at = None
        self._sockets, self._links, self._queue = {}, {}, []
        self._stage.after(down_s, self.start)

    def accept(self, name: str, agent: End, only_for: str | None) -> Link | None:
        if self.core is None:
            return None
        link = Link(self._stage, name, agent, End(self._receive, self._closed))
        self._sockets[link] = only_for
        return link

    def request(self, compose: Callable[[], events.Event], answered: Callable[[Effects], object]) -> None:
        """For users. The event is composed inside its batch, and answered only once that is committed."""

        def act(batch: _Batch) -> None:
            try:
                batch.afterwards.append(partial(answered, self._apply(compose(), batch)))
            except GangError as error:
                self._stage.tell("server", f"refuses: {error}")

        if self.core is not None:
            # In a batch of its own making, so that what it looks up in the database is current.
            self.flush()
        if self.core is not None:
            self._post(act)

    def find(self, job_id: str) -> list[Job]:
        """The job or the array's members, ended or not."""
        live = self.core.cluster.jobs if self.core else {}
        ids = [other for other in self._jobs if job_id in (other, other.partition(".")[0])]
        return [live.get(other) or _job(self._jobs[other]) for other in ids]

    def _receive(self, link: Link, data: bytes) -> None:
        message = _from_agent(data)
        if isinstance(message, wire.Hello):
            self._post(partial(self._connect, link, message))
        else:
            self._post(partial(self._hear, link, events.Heard(link.name, message)))

    def _closed(self, link: Link) -> None:
        self._sockets.pop(link, None)
        self._post(partial(self._hear, link, events.Disconnected(link.name)))

    def _connect(self, link: Link, hello: wire.Hello, batch: _Batch) -> None:
        if not link.server.open:
            return
        try:
            effects = batch.core.handle(events.Connected(hello, self._sockets[link]), self._stage.now)
        except DeniedError as error:
            link.send(link.agent, _pack(wire.Refused(str(error), final=True)))
            link.hang_up(link.server)
            return
        except ConflictError:
            link.hang_up(link.server)
            return
        if old := self._links.get(link.name):
            old.hang_up(old.server)
        self._links[link.name] = link
        batch.afterwards.append(partial(link.send, link.agent, _pack(wire.Welcome()), repeatable=False))
        self._gather(effects, batch)

    def _hear(self, link: Link, event: events.Event, batch: _Batch) -> None:
        if self._links.get(link.name) is link:
            if isinstance(event, events.Disconnected):
                self._stage.tell("server", f"has lost touch with {link.name}")
                del self._links[link.name]
            self._apply(event, batch)

    def _apply(self, event: events.Event, batch: _Batch) -> Effects:
        return self._gather(batch.core.handle(event, self._stage.now), batch)

    def _gather(self, effects: Effects, batch: _Batch) -> Effects:
        writes, stage = batch.writes, self._stage
        writes.jobs |= effects.jobs
        writes.nodes |= effects.nodes
        writes.allocations |= effects.allocations
        writes.usage += effects.usage
        writes.policy, writes.wake_at = effects.policy or writes.policy, effects.wake_at
        for send in effects.sends:
            data = _pack(send.message)
            links = (self._links[name] for name in send.nodes if name in self._links)
            batch.afterwards += [partial(link.send, link.agent, data) for link in links]
        for note in effects.notes:
            batch.afterwards.append(partial(stage.tell, "server", f"job {note.job}: {note.text}"))
        for prune in effects.prunes:
            batch.afterwards.append(
                partial(stage.after, stage.span(0.01, 30), partial(stage.store.prune, prune))
            )
        return effects

    def _post(self, action: Callable[[_Batch], object]) -> None:
        if not self._queue:
            self._stage.after(0.005, self.flush)
        self._queue.append(action)

    def flush(self) -> None:
        if self.core is None or not self._queue:
            return
        stage, batch = self._stage, _Batch(self.core, Effects(wake_at=self._wake_at))
        queue, self._queue = self._queue, []
        for action in queue:
            action(batch)
        writing = bool(batch.writes.jobs or batch.writes.nodes or batch.writes.allocations)
        if writing and stage.strikes("failed commit", 0.01):
            self.crash("a commit fails", stage.span(0.05, 2))
            return
        self._commit(batch)
        if writing and stage.strikes("crash after a commit", 0.01):
            self.crash("it crashes after a commit, before anyone hears of it", stage.span(0.1, 100))
            return
        for effect in batch.afterwards:
            effect()
        self.on_commit()
        wake_at = batch.writes.wake_at
        if wake_at is not None and wake_at != self._wake_at:
            stage.at(wake_at, partial(self._ring, batch.core, wake_at))
        self._wake_at = wake_at

    def _commit(self, batch: _Batch) -> None:
        writes = batch.writes
        documents = {job_id: _encode(job) for job_id, job in writes.jobs.items()}
        self._jobs |= documents
        for table, records in ((self._nodes, writes.nodes), (self._allocations, writes.allocations)):
            for name, record in records.items():
                if record is None:
                    table.pop(name, None)
                else:
                    table[name] = _encode(record)
        self._usage += map(_encode, writes.usage)
        self._policy = _encode(writes.policy) if writes.policy else self._policy
        self._last_serial = batch.core.cluster.last_serial
        self._checker.committed([_job(document) for document in documents.values()], batch.core.cluster.jobs)
        self._checker.recorded(
            {key: _allocation(document) for key, document in self._allocations.items()},
            {key: live.record for key, live in batch.core.cluster.allocations.items()},
        )

    def _ring(self, core: Core, at: float) -> None:
        if core is self.core and at == self._wake_at:
            self._wake_at = None
            self.post(events.Tick())
