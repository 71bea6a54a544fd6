"""Jobs that hold nodes."""

import math

from gangrun.core.scheduling.asks import Ask, time_left
from gangrun.model.job import Attempt, Job, Phase, StopKind

_RESTART_COST_S = 60.0
"""Counted as lost with every eviction, so that of two fresh victims the smaller goes."""


def weight(gpus: int, millicpus: int) -> float:
    """One measure of resources: GPUs, with 16 CPUs counting as one."""
    return max(gpus, millicpus / 16_000)


class Tenant:
    """One attempt, from its launch to its end."""

    __slots__ = ("ask", "attempt", "borrowing", "ends_at", "gpus", "job", "leaving", "millicpus", "state")

    def __init__(self, job: Job, attempt: Attempt) -> None:
        self.job = job
        self.attempt = attempt
        self.ask = Ask.of(job)
        self.gpus = sum(len(grant.gpus) for grant in attempt.grants)
        self.millicpus = sum(grant.millicpus for grant in attempt.grants)
        self.borrowing = False
        """It runs beyond a quota."""
        self.leaving = False
        """Its nodes are about to be free for others."""
        self.ends_at = math.inf
        self.state: tuple[object, ...] = ()

    def refresh(self) -> bool:
        """Catches up with the job's record, and tells whether that matters to any decision."""
        job, attempt = self.job, self.attempt
        stop = attempt.stop
        returning = stop is None or stop.kind in (StopKind.GROWING, StopKind.NODE_LEAVING)
        self.leaving = not returning or job.outcome is not None or job.pause is not None
        self.ends_at = self.since + time_left(job)
        if stop and self.leaving:
            self.ends_at = stop.deadline
        before = self.state
        self.state = (self.leaving, self.settled, self.ends_at, self.since, self.can_grow)
        return self.state != before

    @property
    def since(self) -> float:
        started_at = self.attempt.started_at
        return self.attempt.created_at if started_at is None else started_at

    @property
    def settled(self) -> bool:
        """Nothing is stopping it yet."""
        return not self.leaving and self.attempt.stop is None and self.attempt.phase is not Phase.ENDING

    @property
    def can_grow(self) -> bool:
        attempt = self.attempt
        return (
            len(attempt.grants) < self.ask.max_nodes
            and attempt.phase is Phase.RUNNING
            and self.settled
            and (attempt.cooperative or self.ask.preemptible)
        )

    @property
    def weight(self) -> float:
        return weight(self.gpus, self.millicpus)

    def work_lost(self, now: float) -> float:
        """Were it stopped now."""
        saved_at = max(self.since, self.attempt.checkpointed_at or -math.inf)
        return self.weight * (now - saved_at + _RESTART_COST_S)
