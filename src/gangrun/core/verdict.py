"""The one true cause of a broken attempt.

When a rank dies its peers fail too, and may well exit first. So errors that only say "I lost a peer" are set
aside, and the rest are ordered by their age when reported, which needs no agreement among clocks.
"""

from msgspec.structs import replace

from gangrun.core.gang import Exited, Gang
from gangrun.model.job import Cause, CauseKind, KnockOn
from gangrun.model.wire import ExitKind

_KINDS = {
    ExitKind.ERROR: CauseKind.ERROR,
    ExitKind.SIGNAL: CauseKind.SIGNAL,
    ExitKind.OUT_OF_MEMORY: CauseKind.OUT_OF_MEMORY,
}
_CLOSE_S = 1.0
"""Failures this close together cannot be ordered by when they were noticed."""
_MOST_LISTED = 64


def has_suspect(gang: Gang) -> bool:
    """Whether anything has failed that is more than an echo."""
    own = any(failure.exit.kind is not ExitKind.LOST_PEER for failure in gang.failures)
    return own or bool(gang.attempt.lost) or gang.trouble is not None


def judge(gang: Gang) -> Cause:
    failures = sorted(gang.failures, key=_order)
    own = [failure for failure in failures if _is_own(gang, failure)]
    cause = gang.attempt.cause
    # A node that dies while its peers dial it looks, at first, just like a closed network.
    if cause is None or (cause.kind is CauseKind.NETWORK and (gang.attempt.lost or gang.trouble)):
        cause = _first_cause(gang, own, failures)
    others = [failure for failure in failures if failure.exit.rank != cause.rank]
    independent = [f for f in others if _is_own(gang, f) and cause.kind is not CauseKind.NODE][:_MOST_LISTED]
    echoes = [f for f in others[: 2 * _MOST_LISTED] if f not in independent][:_MOST_LISTED]
    return replace(
        cause,
        also_failed=sorted(f.exit.rank for f in independent),
        knock_on=[
            KnockOn(f.exit.rank, f.node, f.exit.message) for f in sorted(echoes, key=lambda f: f.exit.rank)
        ],
    )


def headline(cause: Cause) -> str:
    if cause.rank is not None and cause.kind is not CauseKind.CHECKPOINT:
        return f"rank {cause.rank} on {cause.node}: {cause.message}"
    if cause.node is not None and cause.kind is CauseKind.SETUP:
        return f"{cause.node}: {cause.message}"
    return cause.message


def _is_own(gang: Gang, failure: Exited) -> bool:
    if failure.exit.kind is ExitKind.SIGNAL and gang.reports[failure.node].stop_received:
        return False
    return failure.exit.kind is not ExitKind.LOST_PEER


def _order(failure: Exited) -> tuple[float, int]:
    # No rank is killed by a signal because a peer raised, but the reverse is common. An abort is the
    # exception: it is how NCCL's watchdog reacts to a lost peer.
    sudden = (
        failure.exit.kind in (ExitKind.SIGNAL, ExitKind.OUT_OF_MEMORY)
        and "SIGABRT" not in failure.exit.message
    )
    return failure.at - (_CLOSE_S if sudden else 0), failure.exit.rank


def _first_cause(gang: Gang, own: list[Exited], failures: list[Exited]) -> Cause:
    lost = gang.attempt.lost
    if lost:
        node = min(lost, key=lambda name: gang.lost_at.get(name, 0.0))
        # A dying machine may get a last word in, about ranks that died a moment before its agent.
        if not own or gang.lost_at.get(node, 0.0) <= own[0].at + _CLOSE_S:
            rank = gang.first_ranks[gang.node_ranks[node]]
            return Cause(
                kind=CauseKind.NODE, node=node, rank=rank, message=f"node {node} was lost: {lost[node]}"
            )
    if own:
        return _blame(own[0], _KINDS[own[0].exit.kind])
    if gang.trouble:
        return gang.trouble
    if not failures:
        return Cause(kind=CauseKind.NODE, message="the attempt's processes ended without a report of why")
    finished = [exited for exited in gang.exits.values() if exited.exit.kind is ExitKind.OK]
    if finished:
        early = min(finished, key=lambda exited: exited.at)
        message = "exited with status 0 while other ranks still needed it"
        return Cause(kind=CauseKind.ERROR, rank=early.exit.rank, node=early.node, message=message)
    return _blame(failures[0], CauseKind.ERROR)


def _blame(failure: Exited, kind: CauseKind) -> Cause:
    report = failure.exit
    return Cause(
        kind=kind,
        rank=report.rank,
        node=failure.node,
        message=report.message,
        detail=report.detail,
        exception=report.exception,
        exit_code=report.exit_code,
    )
