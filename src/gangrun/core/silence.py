"""When a gang stops waiting for a node that has gone quiet."""

from gangrun.core.cluster import Cluster
from gangrun.core.gang import Gang
from gangrun.model.job import JobState, Phase

RECONNECT_S = 10.0
"""Once one agent is back in touch, the others need this long to follow."""


def fell_silent(gang: Gang, node: str, now: float) -> None:
    gang.silent.setdefault(node, now)


def came_back(gang: Gang, node: str, now: float) -> None:
    if _wholly_silent(gang):
        gang.contact_at = now
    gang.silent.pop(node, None)


def deadlines(cluster: Cluster, gang: Gang) -> dict[str, float]:
    """For each silent node that the gang still needs to hear from."""
    attempt, timeouts = gang.attempt, cluster.policy.timeouts
    done = gang.delivered if attempt.phase is Phase.ENDED else gang.exited
    awaited = {
        name: since for name, since in gang.silent.items() if name not in done and name not in attempt.lost
    }
    if not awaited:
        return {}
    if attempt.phase is Phase.ENDED:
        patience = timeouts.node_lost_s
    elif attempt.started_at is None:
        patience = min(RECONNECT_S, timeouts.node_lost_s)
    elif gang.failures:
        patience = 0.0
    elif _wholly_silent(gang) and not attempt.lost and gang.job.outcome is not JobState.CANCELLED:
        return dict.fromkeys(awaited, max(gang.silent.values()) + timeouts.gang_lost_s)
    else:
        patience = timeouts.node_lost_s
    not_before = 0.0 if gang.contact_at is None else gang.contact_at + max(patience, RECONNECT_S)
    return {name: max(since + patience, not_before) for name, since in awaited.items()}


def _wholly_silent(gang: Gang) -> bool:
    return len(gang.silent) == gang.size
