"""The scheduler of engine queues. It orders jobs and applies quotas, and leaves placing to the engine."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from gangrun.core import attempts, events
from gangrun.core.allocating import gathering, losses, news, requests
from gangrun.core.allocating.books import Books
from gangrun.core.allocating.holding import Holding, demand
from gangrun.core.allocation import LiveAllocation
from gangrun.core.cluster import Cluster
from gangrun.core.scheduling.asks import Ask
from gangrun.core.scheduling.quotas import allows
from gangrun.core.scheduling.scheduler import Scheduler
from gangrun.core.scheduling.tenants import Tenant
from gangrun.core.scheduling.waitlist import Waitlist
from gangrun.core.timers import Timer
from gangrun.model.allocation import Traits
from gangrun.model.job import Job, JobState, StopKind
from gangrun.model.policy import EnginePolicy
from gangrun.model.window import parse_window


@dataclass(slots=True)
class EngineQueue:
    waitlist: Waitlist = field(default_factory=Waitlist)
    """Jobs that have asked for nothing."""
    pending: dict[str, None] = field(default_factory=dict)
    """Jobs that wait in the engine's own queue for nodes that they need."""
    elastic: dict[str, Holding] = field(default_factory=dict)
    problem: str | None = None
    """Why the engine cannot be used."""


class Dispatcher:
    def __init__(self, cluster: Cluster, scheduler: Scheduler, traits: Callable[[str], Traits]) -> None:
        self.cluster, self.traits = cluster, traits
        self._scheduler = scheduler
        self.board = scheduler.board
        self.books = Books(cluster, self.board)
        self.queues: defaultdict[str, EngineQueue] = defaultdict(EngineQueue)
        self.holdings: dict[str, Holding] = {}
        self._engine_queues = self._find_engine_queues()
        self._stale: dict[str, None] = {}
        """Jobs whose holdings are to be looked at."""
        self._parting: dict[str, LiveAllocation] = {}
        """Released requests whose nodes have changed."""
        self._dirty = False
        for live in cluster.allocations.values():
            self._adopt(live)

    def job_changed(self, job: Job) -> None:
        if job.id in self.holdings:
            self.holdings[job.id].job = job
            self._stale[job.id] = None
        elif job.spec.queue in self._engine_queues:
            self._file(job)
        self._dirty = bool(self.queues)  # Even a job on another queue may have freed a quota.

    def node_changed(self, name: str) -> None:
        key, _, number = name.rpartition("-")
        if (live := self.cluster.allocations.get(key)) is None:
            return
        node = self.cluster.nodes.get(name)
        if node and node.record.allocation == key:
            live.joined.add(int(number))
            if not node.connected:
                self.cluster.stir(live)
        self._stale[live.record.job] = None
        if live.record.released:
            self._parting[key] = live

    def policy_changed(self) -> None:
        cluster, before = self.cluster, self._engine_queues
        self._engine_queues = self._find_engine_queues()
        for name in before - self._engine_queues:
            self.queues.pop(name, None)
        if switched := before ^ self._engine_queues:
            cluster.changed_jobs |= {
                job.id: job for job in cluster.jobs.values() if job.spec.queue in switched
            }
        for queue in self.queues.values():
            queue.waitlist.unpark_all()
        for holding in self.holdings.values():
            holding.forgive()
            engine = cluster.policy.queue(holding.job.spec.queue).engine
            for live in list(holding.allocations.values()):
                if live.record.handle is None and not live.joined and live.record.engine != engine:
                    requests.release(cluster, holding, live)
            self.books.enter_again(holding)
            self._stale[holding.job.id] = None
        self._dirty = True

    def hear(self, event: events.EngineNews) -> None:
        if isinstance(event, events.EngineProblem):
            self.queues[event.queue].problem = event.message
        elif live := self.cluster.allocations.get(event.key):
            news.take(
                self.cluster, live, None if live.record.released else self.holdings[live.record.job], event
            )
            self._stale[live.record.job] = None

    def wake(self, timer: Timer, subject: str) -> None:
        if timer is Timer.HOLDING:
            self._stale[subject] = None
        else:
            for queue in self.queues.values():
                queue.waitlist.unpark(("window", subject))
            self._dirty = True

    def step(self) -> bool:
        """Does what is due, and tells whether anything was. Tell it what changed, and step again."""
        while self._parting:
            requests.see_off(self.cluster, self._parting.popitem()[1])
        if self._stale:
            stale, self._stale, self._dirty = self._stale, {}, True
            for job_id in stale:
                if holding := self.holdings.get(job_id):
                    self._tend(holding)
            return True
        if not self._dirty:
            return False
        self._dirty = False
        for name, queue in list(self.queues.items()):
            if engine := self.cluster.policy.queue(name).engine:
                self._ask_in_turn(queue, engine)
                self._ask_for_extras(queue, engine)
        return True

    def problem_of(self, queue: str) -> str | None:
        return self.queues[queue].problem if queue in self.queues else None

    def most_pending(self, engine: EnginePolicy) -> int:
        return 1 if self.traits(engine.kind).one_at_a_time else engine.max_pending

    def windows(self, ask: Ask) -> list[tuple[str, bool, float]]:
        """Each that binds such a job, whether it is open, and until when."""
        return [(text, *parse_window(text).state(self.cluster.now)) for text in self.board.windows_of(ask)]

    def gate(self, ask: Ask) -> tuple[str, Hashable] | None:
        """What keeps such a job from asking at all, and from holding up others."""
        for text, is_open, _ in self.windows(ask):
            if not is_open:
                return "window", text
        if ask.array and self.books.array_slots[ask.array[0]] >= ask.array[1]:
            return "array", ask.array[0]
        return None

    def _find_engine_queues(self) -> set[str]:
        return {name for name, queue in self.cluster.policy.queues.items() if queue.engine}

    def _adopt(self, live: LiveAllocation) -> None:
        record = live.record
        live.joined = {
            index for index in range(record.nodes) if record.node_name(index) in self.cluster.nodes
        }
        if not record.released:
            job = self.cluster.jobs[record.job]
            self.holdings.setdefault(job.id, Holding(job)).allocations[record.key] = live

    def _file(self, job: Job) -> None:
        waitlist = self.queues[job.spec.queue].waitlist
        if job.schedulable:
            waitlist.put(job)
        else:
            waitlist.remove(job.id)

    def _tend(self, holding: Holding) -> None:
        cluster, job = self.cluster, holding.job
        losses.tell_gang(cluster, self._scheduler, holding)
        losses.write_off_useless(cluster, holding)
        if job.state is JobState.RUNNING:
            holding.forgive()
        windows = self.windows(Ask.of(job))
        closed = next((text for text, is_open, _ in windows if not is_open), None)
        engine = cluster.policy.queue(job.spec.queue).engine
        wakes: list[float | None] = [holding.ask_after, holding.grow_after, *(until for *_, until in windows)]
        if job.active:
            if closed and job.spec.preemptible and Tenant(job, job.active).settled:
                message = f"its window, {closed}, has closed"
                attempts.request_stop(cluster, self._scheduler, job, StopKind.WINDOW_CLOSED, message)
            elif engine and job.spec.elastic and job.active.engine:
                wakes.append(gathering.grow(cluster, self._scheduler, holding, engine))
        elif engine is None or closed or job.outcome or job.pause:
            holding.forgive()
            holding.short_since = holding.spare_since = None
            if job.id not in cluster.gangs:
                requests.release_all(cluster, holding, failed=job.outcome is JobState.FAILED)
        elif job.schedulable:
            growing = self._may_ask_for_extras(holding, engine) or holding.size > job.spec.min_nodes
            wakes.append(gathering.start(cluster, holding, engine, may_get_more=growing))
            if not job.active and holding.allocations:
                self._replace_missing(holding, engine)
        self._settle(holding, engine)
        later = [at for at in wakes if at is not None and cluster.now < at < float("inf")]
        cluster.timers.set(
            Timer.HOLDING, job.id, min(later, default=None) if job.id in self.holdings else None
        )

    def _settle(self, holding: Holding, engine: EnginePolicy | None) -> None:
        """Brings the books and indexes up to date with it."""
        job, now = holding.job, self.cluster.now
        self.books.update(holding)
        if not (holding.allocations or holding.setback or holding.weight):
            del self.holdings[job.id]
        if engine is None:
            return
        queue = self.queues[job.spec.queue]
        queue.pending.pop(job.id, None)
        queue.elastic.pop(job.id, None)
        if any(not (m.started or m.allocation.record.extra) for m in holding.members(self.cluster)):
            queue.pending[job.id] = None
        if holding.allocations and job.spec.elastic:
            queue.elastic[job.id] = holding
        if holding.allocations or now < holding.ask_after:
            queue.waitlist.remove(job.id)
        else:
            self._file(job)
        if job.array and not holding.allocations:
            queue.waitlist.unpark(("array", job.array.array))

    def _replace_missing(self, holding: Holding, engine: EnginePolicy) -> None:
        cluster, job = self.cluster, holding.job
        traits, members = self.traits(engine.kind), list(holding.members(cluster))
        missing = job.spec.min_nodes - sum(m.started or not m.allocation.record.extra for m in members)
        if missing <= 0:
            return
        # Two gangs that each hold a part, and wait for the rest, could wait for each other.
        second = traits.one_at_a_time and any(
            other != job.id for other in self.queues[job.spec.queue].pending
        )
        if second or not traits.mixes_requests or not any(member.started for member in members):
            if job.id not in cluster.gangs:
                requests.release_all(cluster, holding)
        elif cluster.now >= holding.ask_after:
            self._withdraw_extras(holding)
            requests.ask(cluster, holding, engine, missing)

    def _ask_in_turn(self, queue: EngineQueue, engine: EnginePolicy) -> None:
        waitlist, board = queue.waitlist, self.board
        over_quota: set[str] = set()
        while len(queue.pending) < self.most_pending(engine):
            firsts = [stream[0] for (_, user), stream in waitlist.streams.items() if user not in over_quota]
            if not firsts:
                return
            _, age, line = min(firsts, key=lambda place: board.rank(place[2].ask, place[1]))
            job, ask = waitlist.jobs[age[-1]], line.ask
            amount = demand(job.spec, ask.min_nodes)
            over = self.books.exceeded(ask, amount)
            if gate := self.gate(ask):
                waitlist.park(line, gate)
                for text, _, until in self.windows(ask):
                    self.cluster.timers.set(Timer.WINDOW, text, until if until < float("inf") else None)
            elif not all(allows(account.quota, amount) for account in over):
                waitlist.park(line, "a larger quota")
            elif any(account.owner == f"user {ask.user}" for account in over):
                over_quota.add(ask.user)
            elif over:
                return  # Smaller jobs behind it would use the queue's quota up for ever.
            else:
                for other in list(queue.elastic.values()):
                    self._withdraw_extras(other)
                holding = self.holdings.setdefault(job.id, Holding(job))
                requests.ask(self.cluster, holding, engine, ask.min_nodes)
                self.books.served(job.user)
                self._settle(holding, engine)

    def _ask_for_extras(self, queue: EngineQueue, engine: EnginePolicy) -> None:
        one_at_a_time = self.traits(engine.kind).one_at_a_time
        for holding in list(queue.elastic.values()):
            if queue.pending or queue.waitlist.streams:
                self._withdraw_extras(holding)
            elif self._may_ask_for_extras(holding, engine):
                job = holding.job
                if one_at_a_time and not all(member.started for member in holding.members(self.cluster)):
                    continue
                for nodes in _portions(1 if one_at_a_time else job.spec.max_nodes - holding.size):
                    if not self.books.exceeded(Ask.of(job), demand(job.spec, nodes)):
                        requests.ask(self.cluster, holding, engine, nodes, extra=True)
                        self.books.update(holding)

    def _may_ask_for_extras(self, holding: Holding, engine: EnginePolicy) -> bool:
        job, queue = holding.job, self.queues[holding.job.spec.queue]
        if (
            not job.spec.min_nodes <= holding.size < job.spec.max_nodes
            or self.cluster.now < holding.grow_after
        ):
            return False
        if queue.waitlist.streams or any(other != job.id for other in queue.pending):
            return False
        can_use = Tenant(job, job.active).can_grow if job.active else job.schedulable and not job.attempts
        within_quota = not self.books.exceeded(Ask.of(job), demand(job.spec, 1))
        return can_use and within_quota and self.traits(engine.kind).mixes_requests

    def _withdraw_extras(self, holding: Holding) -> None:
        """Those that still wait must not take nodes that a job needs."""
        for live in list(holding.allocations.values()):
            if live.record.extra and not any(map(live.has_started, range(live.record.nodes))):
                requests.release(self.cluster, holding, live)
                self._stale[holding.job.id] = None


def _portions(nodes: int) -> list[int]:
    """1, 2, 4 and so on, largest first: an engine grants a request whole or not at all."""
    portions: list[int] = []
    while nodes > 0:
        portions.append(min(nodes, 2 ** len(portions)))
        nodes -= portions[-1]
    return sorted(portions, reverse=True)
