"""`gang ps`."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from gangrun.cli.completion import complete_job, complete_queue
from gangrun.cli.context import F, ServerCommand, existing_client, json_option, not_empty
from gangrun.client.api_client import EVERYTHING, ApiClient, id_order
from gangrun.client.display import job_status, terminal
from gangrun.model.api import JobSummary
from gangrun.model.job import JobState, Pause
from gangrun.model.units import format_duration

UNENDED = [state.value for state in JobState if not state.final]
_ENDED = [state.value for state in JobState if state.final]
PAUSES = [pause.value for pause in Pause]
_STATES = UNENDED + PAUSES + _ENDED
_RECENT = 20
_NAME_WIDTH = 30
_SETTINGS_WIDTH = 80


def _states(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[str]:
    choice = click.Choice(_STATES, case_sensitive=False)
    words = [word.strip() for text in given for word in text.split(",")]
    return [choice.convert(word.replace("canceled", "cancelled"), param, ctx) for word in words]


def filter_options(command: F) -> F:
    text = partial(click.option, callback=not_empty)
    user = text("-u", "--user", metavar="USER", help="Only this user's jobs.")
    name = text("--name", metavar="PATTERN", help="Only jobs with this name; it may contain * and ?.")
    queue = text(
        "-q", "--queue", metavar="QUEUE", shell_complete=complete_queue, help="Only this queue's jobs."
    )
    state = click.option(
        "-s",
        "--state",
        "states",
        metavar="STATE",
        multiple=True,
        callback=_states,
        shell_complete=lambda ctx, param, typed: [s for s in _STATES if s.startswith(typed)],
        help=f"Only jobs in this state: {', '.join(_STATES)}. Repeatable.",
    )
    return user(name(queue(state(command))))


@click.command(cls=ServerCommand)
@filter_options
@click.option("--array", metavar="ID", shell_complete=complete_job, help="Only this array's members.")
@click.option("-a", "--all", "everything", is_flag=True, help=f"All ended jobs, not just the last {_RECENT}.")
@click.option(
    "-n", "--limit", type=click.IntRange(1, EVERYTHING), metavar="N", help="Only the newest N jobs."
)
@json_option
def ps(states: list[str], everything: bool, limit: int | None, as_json: bool, **filters: Any) -> None:
    """List jobs that are queued or running, and the last that ended.

    \b
    Examples:
      gang ps
      gang ps --user $USER --state failed
      gang ps --all --name 'sweep-*' --json
    """
    client = existing_client()
    jobs: list[JobSummary] = []
    hidden = False
    if client and (everything or states or limit or filters["array"]):
        jobs = jobs_in_states(client, states, filters, limit or EVERYTHING)
    elif client:
        jobs, hidden = _unended_and_recent(client, filters)
    jobs.sort(key=id_order)
    if as_json:
        terminal.print_json(jobs)
    elif jobs:
        print_jobs(jobs)
    else:
        filtered = states or any(filters.values())
        terminal.err("No job matches." if filtered else "No jobs yet. Start one with `gang run`.")
    if hidden and not as_json:
        terminal.err("Older jobs are left out: `gang ps --all` lists them.")


def jobs_in_states(
    client: ApiClient, states: list[str], filters: dict[str, Any], limit: int = EVERYTHING
) -> list[JobSummary]:
    """Newest first. `states` may name pauses, and `queued` includes the paused jobs."""
    if not set(states) & set(PAUSES):
        return client.jobs(states=states, limit=limit, **filters)
    # Filtered here, since an older server ignores a filter by pause, and `gang cancel` would end too much.
    found = client.jobs(states=[JobState.QUEUED if s in PAUSES else s for s in states], **filters)
    return [
        job
        for job in found
        if job.state in states or job_status.state_or_pause(job.state, job.pause) in states
    ][:limit]


def _unended_and_recent(client: ApiClient, filters: dict[str, Any]) -> tuple[list[JobSummary], bool]:
    # In this order, a job that ends between the two calls is seen twice instead of being missed.
    jobs = {job.id: job for job in client.jobs(states=UNENDED, **filters)}
    ended = client.jobs(ended=True, limit=_RECENT + 1, **filters)
    jobs |= {job.id: job for job in ended[:_RECENT]}
    return list(jobs.values()), len(ended) > _RECENT


def print_jobs(jobs: Sequence[JobSummary]) -> None:
    now, any_settings = time.time(), any(job.settings for job in jobs)
    rows = [
        (
            job.id,
            terminal.shorten(job.name, _NAME_WIDTH),
            *[terminal.shorten(settings_text(job), _SETTINGS_WIDTH) or "-"] * any_settings,
            terminal.shorten(job.user, _NAME_WIDTH),
            job.queue,
            job.state,
            _nodes(job),
            job.gpus or "-",
            format_duration(round(job.running_s)) if job.running_s else "-",
            format_duration(round(now - job.submitted_at)),
            _reason(job),
        )
        for job in jobs
    ]
    swept = ["SETTINGS"] if any_settings else []
    header = ("ID", "NAME", *swept, "USER", "QUEUE", "STATE", "NODES", "GPUS", "TIME", "AGE", "REASON")
    terminal.print_table(header, rows, cut=True)


def _reason(job: JobSummary) -> str:
    if job.start_range:
        return f"starts {job_status.start_range(job.start_range)}; {job.reason}"
    if job.reason and job.reason != job.state:
        return job.reason
    return f"has a warning: see `gang show {job.id}`" if job.warnings else ""


def settings_text(job: JobSummary) -> str:
    return " ".join(f"{name}={value}" for name, value in job.settings.items())


def asked_nodes(job: JobSummary) -> str:
    return str(job.min_nodes) if job.min_nodes == job.max_nodes else f"{job.min_nodes}:{job.max_nodes}"


def _nodes(job: JobSummary) -> str:
    if job.state is JobState.RUNNING and job.min_nodes < job.max_nodes:
        return f"{len(job.nodes)} ({asked_nodes(job)})"
    return asked_nodes(job)
