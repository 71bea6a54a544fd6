"""Whether a broken job starts again, which nodes it avoids, and which nodes are to blame."""

import re

from gangrun.core.cluster import Cluster
from gangrun.core.gang import Gang
from gangrun.core.scheduling.scheduler import Scheduler
from gangrun.model.job import Attempt, Budget, Cause, CauseKind, Job

PROGRESS_S = 600.0
"""Running this long counts as progress, like a checkpoint."""
MOST_INTERRUPTIONS = 50
STRIKES_TO_QUARANTINE = 2

_NEVER_PASSES = {"SyntaxError", "IndentationError", "TabError", "NameError", "UnboundLocalError"}
_NEVER_PASSES |= {"LaunchError"}
_NODE_MAY_BE_AT_FAULT = re.compile(
    r"ImportError|ModuleNotFoundError|OSError|PermissionError|FileNotFoundError|CUDA|cuDNN|ECC|SIGILL|SIGBUS"
)
_MAY_PASS_NEXT_TIME = re.compile(
    r"OSError|Connection|BrokenPipe|Time[dD]? ?[oO]ut|timed out|HTTP|URLError|Memory"
    r"|CUDA|NCCL|Dist\w*Error|gloo"
)


def made_progress(cluster: Cluster, job: Job, attempt: Attempt) -> None:
    """The job works. Nodes where it failed and that it has since left get the blame."""
    job.budget = Budget()
    for name in job.suspects:
        node = cluster.nodes.get(name)
        if node is None or name in attempt.nodes or job.id in node.record.strikes:
            continue
        record = node.record
        record.strikes.append(job.id)
        if len(record.strikes) >= STRIKES_TO_QUARANTINE and record.quarantined is None:
            errors = [past.cause.message for past in job.attempts if past.cause and past.cause.node == name]
            last = f" (last: {errors[-1]})" if errors else ""
            record.quarantined = f"jobs {', '.join(record.strikes)} failed here and passed elsewhere{last}"
        cluster.save_node(node)
    job.suspects = {}


def credit_running_time(cluster: Cluster, gang: Gang) -> None:
    """At the end of an attempt. Time spent hanging, dying or waiting for a dead node is no progress."""
    job, attempt = gang.job, gang.attempt
    if attempt.started_at is None:
        return
    until = min([cluster.now, *(failure.at for failure in gang.failures), *gang.lost_at.values()])
    if attempt.cause and attempt.cause.kind is CauseKind.HANG:
        until -= job.spec.hang_timeout_s or 0.0
    if until - attempt.started_at >= PROGRESS_S:
        last_error = job.budget.last_error
        made_progress(cluster, job, attempt)
        # Its checkpoints show that it went over the same steps again, so the same error is the same bug.
        if job.resume_point and attempt.checkpointed_at is None:
            job.budget.last_error = last_error


def succeeded(cluster: Cluster, job: Job, attempt: Attempt) -> None:
    made_progress(cluster, job, attempt)
    for grant in attempt.grants:
        node = cluster.nodes.get(grant.node)
        if node and node.record.strikes and not node.record.quarantined:
            node.record.strikes = []
            cluster.save_node(node)


def charge_interruption(job: Job) -> str | None:
    """For lost nodes and preemptions. Returns the reason if the job is to be given up."""
    job.budget.interruptions += 1
    if job.budget.interruptions > MOST_INTERRUPTIONS:
        return f"It was interrupted {job.budget.interruptions} times with no progress between"
    return None


def charge_failure(scheduler: Scheduler, job: Job, attempt: Attempt, cause: Cause) -> str | None:
    """Returns the reason if the job is to be given up."""
    if cause.kind is CauseKind.NODE:
        _avoid_if_it_cannot_prepare(scheduler, job, cause)
        return charge_interruption(job)
    if cause.kind is CauseKind.CHECKPOINT:
        return "A retry would do the same"
    if cause.kind is CauseKind.NETWORK and all(past.started_at is None for past in job.attempts):
        return "Nothing was started"
    if cause.exception in _NEVER_PASSES and len(job.attempts) == 1:
        return "That is a bug in the script, so it is not retried"

    budget = job.budget
    budget.failures += 1
    signature = _signature(cause)
    repeated, budget.last_error = signature is not None and signature == budget.last_error, signature
    failed_elsewhere = any(name != cause.node for name in job.suspects)
    moved = _suspect(scheduler, job, attempt, cause, may_move=not (repeated and failed_elsewhere))
    if budget.failures > job.spec.retries:
        if job.spec.retries == 0:
            return "It has no retries"
        return f"It failed {budget.failures} times with no progress between (--retries {job.spec.retries})"
    if repeated and not moved:
        return "The same error came again with no progress between, so it is not retried"
    return None


def _avoid_if_it_cannot_prepare(scheduler: Scheduler, job: Job, cause: Cause) -> None:
    """A node that answers, yet fails before every start, would use up the job's interruptions in seconds."""
    node, recent = cause.node, job.attempts[-2:]
    again = [past for past in recent if past.started_at is None and past.cause and past.cause.node == node]
    if node is None or len(again) < 2 or node in job.avoid:
        return
    if scheduler.has_room_without(job, [*job.avoid, node]):
        job.avoid.append(node)


def _signature(cause: Cause) -> str | None:
    """The same for two failures only if the second shows that trying again is pointless."""
    if cause.kind is CauseKind.SETUP:
        return f"setup: {cause.message}"
    if cause.exception is None or _MAY_PASS_NEXT_TIME.search(cause.message):
        return None
    places = re.findall(r'File "(?:[^"]*/)?([^"/]*)", line (\d+)', cause.detail)
    return f"{cause.exception} at {':'.join(places[-1]) if places else '?'}"


def _suspect(scheduler: Scheduler, job: Job, attempt: Attempt, cause: Cause, *, may_move: bool) -> bool:
    """Notes where the job failed. Returns whether the next attempt will now avoid that node."""
    node = cause.node
    # A private cluster's nodes are all one machine.
    if node is None or job.spec.base_env is not None:
        return False
    on_node = attempt.grants[attempt.nodes.index(node)].procs
    if len(cause.also_failed) >= on_node:
        return False
    job.suspects[node] = job.suspects.get(node, 0) + 1
    environmental = cause.kind is CauseKind.SETUP or _NODE_MAY_BE_AT_FAULT.search(cause.message)
    if not may_move or node in job.avoid or not (environmental or job.suspects[node] > 1):
        return False
    if not scheduler.has_room_without(job, [*job.avoid, node]):
        return False
    job.avoid.append(node)
    return True
