"""One job's rights in one pass: which nodes it may take, and whom it may evict."""

import math
from dataclasses import dataclass, field

from gangrun.core.scheduling.asks import Amount, Ask, fits, minus, time_left
from gangrun.core.scheduling.board import Board, Spot
from gangrun.core.scheduling.inventory import Machine
from gangrun.core.scheduling.tenants import Tenant
from gangrun.core.scheduling.waitlist import age_of
from gangrun.model.job import Job

Score = tuple[float, float, float]
"""When a machine will have room; how much of that room is still taken; minus when its oldest job began."""


@dataclass(slots=True, eq=False)
class Reservation:
    job: Job
    ask: Ask
    spots: dict[str, Spot] = field(default_factory=dict)
    scores: dict[str, Score] = field(default_factory=dict)
    """Of the machines that have been considered."""
    due: float = math.inf
    """When all its machines will have room, if that is known."""
    backfill_until: float = -math.inf
    told: set[str] = field(default_factory=set)
    """Nodes that have been asked to build ahead."""


class Bid:
    def __init__(self, board: Board, job: Job, ask: Ask, reserved: dict[str, Reservation]) -> None:
        """`reserved` holds, by node, the reservations of the jobs ahead of this one."""
        self.board = board
        self.job = job
        self.ask = ask
        self.reserved = reserved
        self.now = board.cluster.now
        self.pool = board.inventory.pool(ask.shape)
        self.shunned = ask.avoid if ask.avoid and board.could_hold(ask, ask.avoid) else frozenset()
        policy = board.cluster.policy
        self.queue = policy.queue(ask.shape.queue)
        self.lending = policy.scheduling == "default"
        self.ends_at = self.now + time_left(job)
        self.priority: float = ask.priority
        self.borrowing = False
        self.work = 0
        """How many machines have been looked at."""

    def beyond_quota(self) -> None:
        self.borrowing, self.priority = True, -math.inf

    def may_pass(self, reservation: Reservation) -> bool:
        """Whether it may use that reservation's nodes: as backfill, or on loan."""
        if self.ends_at <= reservation.backfill_until:
            return True
        if not (self.lending and self.ask.preemptible):
            return False
        # Otherwise loans that are safe from eviction could overlap, one after another, for ever.
        return not self.ask.evicted_before or self.now + self.queue.min_run_s <= reservation.due

    def barred_by(self, machine: Machine, need: Amount, room: Amount) -> Reservation | None:
        """The reservation that this need would cut into."""
        reservation = self.reserved.get(machine.name)
        if reservation is None or fits(need, minus(room, reservation.spots[machine.name][1])):
            return None
        return reservation

    def may_evict(self, tenant: Tenant) -> bool:
        """Leaving aside the minimum run time."""
        theirs, mine = tenant.ask, self.ask
        if not (theirs.preemptible and self.lending):
            return False
        if tenant.borrowing != self.borrowing:
            return tenant.borrowing
        if theirs.priority != mine.priority:
            return theirs.priority < mine.priority
        passed = tenant.attempt.passed
        if not passed or self.job.submitted_at > tenant.attempt.created_at:
            return False
        if theirs.user == mine.user:
            return age_of(self.job) < age_of(tenant.job)
        return self.job.id in passed

    def safe_until(self, tenant: Tenant) -> float:
        if not tenant.ask.evicted_before:
            return -math.inf
        return tenant.since + self.board.cluster.policy.queue(tenant.ask.shape.queue).min_run_s
