"""Describes a job's state in words and as an exit status."""

import signal
import time
from collections import defaultdict

from gangrun.client.display.terminal import date_time, first_few, sentence
from gangrun.model.api import Explanation, JobSummary, JobView
from gangrun.model.job import Cause, JobState, Pause, Remedy
from gangrun.model.units import count, format_duration

_MAX_SECONDARY_KINDS = 5
_REMEDIES = {
    Remedy.RESTART: "The GPU is still usable, so it stays in service.",
    Remedy.MOVE: "The job now prefers other nodes.",
    Remedy.REMOVE_GPU: "That GPU was taken out of service: see `gang nodes`.",
}


def state_or_pause(state: JobState, pause: Pause | None) -> str:
    """A job that is being suspended has its pause while it still runs."""
    return pause if pause and state is JobState.QUEUED else state


def headline(job: JobSummary) -> str:
    title = f"Job {job.id} ({job.name})" if job.name else f"Job {job.id}"
    spent = format_duration(job.running_s)
    tries = f" and {count(job.attempt, 'attempt')}" if job.attempt > 1 else ""
    after = f" after {spent}{tries}" if job.running_s else ""
    reason = f": {job.reason}" if job.reason not in (None, job.state) else ""
    match job.state:
        case JobState.SUCCEEDED:
            return f"{title} succeeded{after}."
        case JobState.CANCELLED:
            return f"{title} was cancelled{after}."
        case JobState.FAILED:
            return sentence(f"{title} failed{after}{reason}")
        case JobState.RUNNING:
            return sentence(
                f"{title} has been running for {spent}, on {count(len(job.nodes), 'node')}{reason}"
            )
    return sentence(f"{title} is queued{reason}")


def describe_cause(cause: Cause) -> list[str]:
    place = [f"rank {cause.rank}"] * (cause.rank is not None) + [f"node {cause.node}"] * bool(cause.node)
    lines = [f"First to fail: {' on '.join(place)}"] if place else []
    lines.append(f"Cause: {cause.message}")
    lines += [f"    {line}" for line in cause.detail.rstrip().splitlines()]
    if cause.remedy:
        lines.append(_REMEDIES[cause.remedy])
    if cause.guess:
        lines.append("This verdict is a guess.")
    if cause.rival:
        first, *detail = cause.rival.splitlines()
        lines += [f"The cause may also be {first}", *(f"    {line}" for line in detail)]
    if cause.also_failed:
        lines.append(f"Also failed, with a separate error: {_ranks(cause.also_failed)}")
    by_message = defaultdict(list)
    for peer in cause.knock_on:
        by_message[peer.message].append(peer.rank)
    if len(by_message) > _MAX_SECONDARY_KINDS:
        by_message = defaultdict(list, {"lost a peer": [peer.rank for peer in cause.knock_on]})
    lines += [f"Secondary failure, {_ranks(ranks)}: {message}" for message, ranks in by_message.items()]
    return lines


def explain(why: Explanation) -> list[str]:
    """The detail lines to print under the reason why a job waits."""
    lines = list(why.details)
    if why.ahead:
        lines.append(f"Jobs ahead: {first_few(why.ahead, 12)}")
    if why.reserved:
        lines.append(f"Reserved nodes: {first_few(why.reserved, 12)}")
    if why.start_range:
        earliest, latest = map(date_time, why.start_range)
        lines.append(f"Expected start: {start_range(why.start_range)} ({earliest} to {latest})")
    elif (start := why.expected_start) is not None:
        lines.append(f"Expected start: {date_time(start)}, in {format_duration(start - time.time())}")
    elif why.no_start_range:
        lines.append(f"Expected start: unknown. {why.no_start_range}")
    return [f"  {line}" for line in lines]


def start_range(times: tuple[float, float]) -> str:
    earliest_s, latest_s = (max(0, round((at - time.time()) / 60) * 60) for at in times)
    latest = format_duration(max(60, latest_s))
    return (
        f"in {format_duration(earliest_s)} to {latest}" if 0 < earliest_s < latest_s else f"within {latest}"
    )


def next_step(job: JobView) -> str | None:
    lines = []
    if job.state is JobState.FAILED and job.cause and job.cause.rank is not None:
        failed = f"{job.id}.{job.main_role}" if job.main_role else job.id
        lines.append(f"That rank's whole output: `gang logs {failed} --rank {job.cause.rank}`.")
    if job.kept_until is not None and job.state.final:
        lines.append(
            f"The nodes are kept for {format_duration(max(0.0, job.kept_until - time.time()))} more: "
            f"`gang run --on {job.id} COMMAND` starts on them, and `gang cancel {job.id}` gives them back."
        )
    return "\n".join(lines) or None


def exit_status(job: JobView) -> int:
    if job.state is JobState.SUCCEEDED:
        return 0
    if job.state is JobState.CANCELLED:
        return 128 + signal.SIGINT
    code = job.cause.exit_code if job.cause else None
    return code if code is not None and 0 < code < 256 else 1


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {first_few(sorted(ranks), 16)}"
