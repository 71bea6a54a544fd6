"""Lets later jobs go ahead of earlier ones, with no help from users. A queue's `pass_limit` bounds both ways.

The constants were chosen by replaying traces: see docs/how-to/simulation.md.
"""

import math

from gangrun.core.scheduling.inventory import Pool
from gangrun.core.scheduling.pending_queue import age_of
from gangrun.core.scheduling.placement_context import PlacementContext, Reservation
from gangrun.core.scheduling.requirements import JobRequirements
from gangrun.core.scheduling.state import SchedulerState
from gangrun.model.job import JobRecord

_IN_ORDER_S = 1800.0
"""While no job has waited longer than this, new jobs join the queue at its end."""
_SMALL_GANG = 0.5
"""Where a small gang joins the queue: 0 is the front, and 1 the end."""
_MARGIN = 2.0
"""The idle time must be this multiple of a job's mean time. With less, short jobs keep each other going."""
_SOONEST_RENEWAL_S = 1.0


def head_start(state: SchedulerState, job: JobRecord, first: JobRecord | None) -> float:
    """How much earlier than its submission a new job counts as waiting. `first` leads its queue.

    A job on part of a node delays others little. A small gang makes up for the jobs that will pass it.
    A preemptible job needs no head start, because it can borrow reserved nodes.
    """
    if first is None or job.spec.preemptible or first.spec.priority != job.spec.priority:
        return 0.0
    cluster, reqs = state.cluster, JobRequirements.of(job)
    backlog_s = cluster.now - age_of(first)[0] - _IN_ORDER_S
    if backlog_s <= 0 or cluster.policy.scheduling != "default":
        return 0.0
    pool = state.inventory.pool(reqs.shape)
    if reqs.min_nodes == 1:
        place = share_of_node(reqs, pool)
    else:
        place = min(1.0, _SMALL_GANG + 2 * reqs.min_nodes / max(1, len(pool.machines)))
    return min((1 - place) * backlog_s, cluster.policy.queue(reqs.shape.queue).pass_limit_s)


def share_of_node(reqs: JobRequirements, pool: Pool) -> float:
    """The largest share of any resource that the job takes, on the pool's most common size of node."""
    if not pool.sizes:
        return 1.0
    size = max(pool.sizes, key=pool.sizes.__getitem__)
    shares = (need / have for need, have in zip(reqs.shape.need(size), size, strict=False) if have)
    return min(1.0, max(shares, default=1.0))


def open_until(ctx: PlacementContext) -> float:
    """Until when predictions may be used against the job, which is first in its queue."""
    if not ctx.may_preempt:
        return -math.inf
    return (ctx.now if ctx.job.reserved_at is None else ctx.job.reserved_at) + ctx.queue.pass_limit_s


def update(ctx: PlacementContext, reservation: Reservation) -> None:
    """Sets how short a job must be to use the reserved nodes, and when to predict again."""
    if ctx.now >= reservation.open_until:
        reservation.passing_s, reservation.renew_at = 0.0, math.inf
        return
    idle_s = max(0.0, max(reservation.scores[name][1] for name in reservation.slots) - ctx.now)
    has_room = any(machine.bucket is not None for machine, _ in reservation.slots.values())
    reservation.passing_s = idle_s / _MARGIN if has_room and idle_s < math.inf else 0.0
    renew_at = ctx.now + max(_SOONEST_RENEWAL_S, idle_s / 4 if idle_s < math.inf else 0.0)
    reservation.renew_at = min(reservation.renew_at if reservation.renew_at > ctx.now else math.inf, renew_at)
