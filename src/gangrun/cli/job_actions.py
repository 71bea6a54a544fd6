"""Commands that act on jobs: cancel, hold, release, suspend, resume, priority and rm."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import click

from gangrun.cli.completion import complete_job, job_argument, jobs_argument
from gangrun.cli.context import ServerCommand, client_for, duration, existing_client, json_option
from gangrun.cli.ps import PAUSES, UNENDED, filter_options, jobs_in_states
from gangrun.client.api_client import ApiClient, id_order
from gangrun.client.display import job_status, terminal
from gangrun.client.options.job_options import parse_options
from gangrun.model.api import JobSummary
from gangrun.model.errors import ConflictError, DeniedError, InvalidError, NotFoundError
from gangrun.model.job import JobState


def _act(
    jobs: Sequence[str],
    action: Callable[[ApiClient, str], list[JobSummary]],
    describe: Callable[[JobSummary], str],
    as_json: bool,
) -> int:
    """Applies the action to each job, and goes on after a refusal. Returns the exit status."""
    client = client_for(f"job {jobs[0]}")
    changed: list[JobSummary] = []
    status = 0
    for job in dict.fromkeys(jobs):
        try:
            summaries = action(client, job)
        except (ConflictError, DeniedError, InvalidError, NotFoundError) as error:
            terminal.err(f"gang: {error}")
            status = 1
            continue
        changed += summaries
        if not as_json:
            for summary in summaries:
                terminal.out(describe(summary))
    if as_json:
        terminal.print_json(changed)
    sys.stdout.flush()
    return status


@click.command(cls=ServerCommand)
@click.argument("jobs", metavar="[ID]...", nargs=-1, shell_complete=complete_job)
@filter_options
@click.option("--now", is_flag=True, help="Kill at once, with no grace period.")
@json_option
def cancel(jobs: tuple[str, ...], states: list[str], now: bool, as_json: bool, **filters: Any) -> int:
    """End jobs, chosen by id or by filters.

    A running job gets its grace period to save. Filters match only your own jobs, or everyone's if you are
    an administrator.

    \b
    Examples:
      gang cancel 12 13
      gang cancel --now 12
      gang cancel --user $USER --state queued --name 'sweep-*'
    """
    filtered = bool(states or any(filters.values()))
    if not jobs and not filtered:
        raise click.UsageError("Say which jobs to cancel: give their ids, or filters such as --user.")
    chosen = _matching(jobs, states, filters) if filtered else list(jobs)
    if not chosen:
        terminal.err("No queued or running job matches.")
        if as_json:
            terminal.print_json([])
        return 0

    def describe(job: JobSummary) -> str:
        if job.gave_back:
            return f"Job {job.id} ({job.name}) gives back the nodes that it kept."
        if job.state in (JobState.SUCCEEDED, JobState.FAILED):
            return f"Job {job.id} ({job.name}) had already {job.state}."
        return _outcome(job, "is being cancelled")

    return _act(chosen, lambda client, job: client.cancel(job, now=now), describe, as_json)


def _matching(ids: Sequence[str], states: list[str], filters: dict[str, Any]) -> list[str]:
    client = existing_client()
    wanted = [state for state in states or UNENDED if state in UNENDED + PAUSES]
    if client is None or not wanted:
        return []
    if not filters["user"] and (caller := client.info()).role != "admin":
        filters = filters | {"user": caller.user}
    found = [
        job
        for job in jobs_in_states(client, wanted, filters)
        if not ids or job.id in ids or job.id.partition(".")[0] in ids
    ]
    # Cancel queued jobs first. Otherwise they would start on the nodes that the running jobs free.
    found.sort(key=lambda job: (job.state is JobState.RUNNING, id_order(job)))
    return [job.id for job in found]


def _outcome(job: JobSummary, doing: str) -> str:
    return job_status.headline(job) if job.state.final else f"Job {job.id} ({job.name}) {doing}."


@click.command(cls=ServerCommand)
@jobs_argument
@json_option
def hold(jobs: tuple[str, ...], as_json: bool) -> int:
    """Keep waiting jobs from starting, until `gang release`.

    \b
    Example:
      gang hold 12
    """
    return _act(jobs, ApiClient.hold, lambda job: _outcome(job, "is held"), as_json)


@click.command(cls=ServerCommand)
@jobs_argument
@json_option
def release(jobs: tuple[str, ...], as_json: bool) -> int:
    """Let held jobs start.

    \b
    Example:
      gang release 12
    """

    def act(client: ApiClient, job: str) -> list[JobSummary]:
        # The same API call releases held jobs and resumes ended ones. Only `gang resume` may do the latter.
        unended = [member.id for member in client.members(job) if not member.state.final]
        if not unended:
            raise ConflictError(
                f"Job {job} has ended, so it is not held: see `gang resume` and `gang rerun`."
            )
        if len(unended) == 1:
            return client.resume(unended[0])
        released = []
        for member in unended:
            with suppress(ConflictError):
                released += client.resume(member)
        if not released:
            raise ConflictError(
                f"No member of array {job} is held: `gang why {job}` says what they wait for."
            )
        return released

    return _act(jobs, act, lambda job: _outcome(job, "is released"), as_json)


@click.command(cls=ServerCommand)
@jobs_argument
@click.option("--window", metavar="WINDOW", help="Resume automatically in this window, such as 22:00-06:00.")
@json_option
def suspend(jobs: tuple[str, ...], window: str | None, as_json: bool) -> int:
    """Make jobs save and free their nodes, until `gang resume`.

    \b
    Examples:
      gang suspend 12
      gang suspend 12 --window 22:00-06:00
    """

    def describe(job: JobSummary) -> str:
        doing = "is being suspended" if job.state is JobState.RUNNING else "is suspended"
        return _outcome(job, f"{doing}, and resumes in the window {window}" if window else doing)

    return _act(jobs, lambda client, job: client.suspend(job, window), describe, as_json)


@click.command(cls=ServerCommand)
@jobs_argument
@click.option("--time", "time_s", type=duration, help="A new limit on running time, counted from now.")
@click.option("--secret", metavar="NAME", multiple=True, help="Send this secret again. Repeatable.")
@json_option
def resume(jobs: tuple[str, ...], time_s: float | None, secret: tuple[str, ...], as_json: bool) -> int:
    """Resume suspended, failed or cancelled jobs from their checkpoints.

    \b
    Examples:
      gang resume 12
      gang resume 12 --time 4h
    """
    if time_s == 0:
        raise click.BadParameter("it must be more than 0", param_hint="'--time'")
    secrets = parse_options({"secret": secret}, os.environ).fields["secrets"]

    def act(client: ApiClient, job: str) -> list[JobSummary]:
        resumed = client.resume(job, time_s, secrets)
        for first in resumed[:1]:  # An array's members would repeat the same warnings.
            terminal.warn(*client.job(first.id).warnings)
        return resumed

    return _act(jobs, act, lambda job: _outcome(job, "is resumed"), as_json)


@click.command(
    cls=ServerCommand, context_settings={"ignore_unknown_options": True}
)  # So that -5 is a number.
@job_argument
@click.argument("value", metavar="PRIORITY", type=click.IntRange(-(10**9), 10**9))
@json_option
def priority(job: str, value: int, as_json: bool) -> int:
    """Change a job's priority; higher runs first.

    \b
    Examples:
      gang priority 12 100
      gang priority 12 -5
    """

    def describe(job: JobSummary) -> str:
        return _outcome(job, f"has priority {job.priority}")

    return _act([job], lambda client, job: client.set_priority(job, value), describe, as_json)


@click.command(cls=ServerCommand)
@jobs_argument
@json_option
def rm(jobs: tuple[str, ...], as_json: bool) -> int:
    """Delete ended jobs, with their logs, metrics, checkpoints and results.

    \b
    Example:
      gang rm 12 13
    """
    return _act(jobs, ApiClient.remove, lambda job: f"Job {job.id} ({job.name}) is removed.", as_json)
