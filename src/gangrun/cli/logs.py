"""`gang logs` and `gang wait`."""

import sys
import time
from collections.abc import Callable

import click
import msgspec

from gangrun.cli.completion import job_argument, jobs_argument
from gangrun.cli.context import ServerCommand, client_for, duration, json_option
from gangrun.client.api_client import ApiClient
from gangrun.client.display import job_status, terminal
from gangrun.client.display.log_lines import print_lines
from gangrun.model.api import JobSummary, JobView
from gangrun.model.errors import NotFoundError
from gangrun.model.job import JobState
from gangrun.model.units import count

TIMED_OUT = 124
"""The same exit status as timeout(1)."""


@click.command(cls=ServerCommand)
@job_argument
@click.option("-r", "--rank", type=click.IntRange(0, 10**9), metavar="R", help="Only this rank's lines.")
@click.option(
    "-a", "--attempt", type=click.IntRange(1, 10**9), metavar="A", help="Only this attempt's lines."
)
@click.option("-f", "--follow", is_flag=True, help="Follow until the job ends. Ctrl-C leaves it running.")
@click.option("-n", "--tail", type=click.IntRange(0, 10**9), metavar="N", help="Begin with the last N lines.")
@click.option("-t", "--times", is_flag=True, help="Show when each line was printed.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list; with -f, one object per line.")
def logs(job: str, follow: bool, times: bool, as_json: bool, **selection: int | None) -> None:
    """Print a job's output, tagged by rank.

    \b
    Examples:
      gang logs 12
      gang logs 12 --rank 0 --tail 20 -f
    """
    client = client_for(f"job {job}")
    rank, attempt = selection["rank"], selection["attempt"]
    if rank is not None or attempt is not None:
        _check_choice(client.job(job), rank, attempt, follow)
    opened, any_lines = False, False
    for lines in client.logs(job, follow=follow, **selection):
        any_lines |= bool(lines)
        if not as_json:
            print_lines(lines, times=times)
            continue
        for line in lines:
            if follow:
                sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
            else:
                sys.stdout.buffer.write((b",\n  " if opened else b"[\n  ") + msgspec.json.encode(line))
                opened = True
        sys.stdout.flush()
    if as_json and not follow:
        print("\n]" if opened else "[]")
    elif follow and not as_json:
        ended = client.job(job)
        terminal.note(job_status.headline(ended), terminal.state_colour(ended.state))
    elif not (as_json or any_lines) and not (view := client.job(job)).attempts:
        terminal.err(f"{job_status.headline(view)} It has printed nothing.")


def _check_choice(job: JobView, rank: int | None, attempt: int | None, follow: bool) -> None:
    if job.roles or (follow and not job.state.final):
        return  # Roles differ in size, and a job may still restart or grow.
    if attempt is not None and attempt > job.attempt:
        raise NotFoundError(f"Job {job.id} has had {count(job.attempt, 'attempt')}: leave out --attempt.")
    check_rank(job, rank)


def check_rank(job: JobView, rank: int | None) -> None:
    ranks = max((past.world_size for past in job.attempts), default=0)
    if rank is not None and 0 < ranks <= rank:
        raise NotFoundError(f"Job {job.id} has no rank {rank}: choose from 0 to {ranks - 1}.")


@click.command(cls=ServerCommand)
@jobs_argument
@click.option("--timeout", type=duration, help=f"Give up after this long, with status {TIMED_OUT}.")
@json_option
def wait(jobs: tuple[str, ...], timeout: float | None, as_json: bool) -> int:
    """Wait for jobs to end; exit 0 only if all succeeded.

    An array's id stands for all of its members. Ctrl-C leaves the jobs running.

    \b
    Examples:
      gang wait 12 && gang pull 12
      gang wait 12 13 --timeout 2h
    """
    client = client_for(f"job {jobs[0]}")
    found, succeeded = wait_for(client, list(jobs), timeout, (lambda text: None) if as_json else terminal.out)
    if as_json:
        terminal.print_json(found)
    if unended := [job.id for job in found if not job.state.final]:
        terminal.err(f"gang: The time ran out while waiting for {terminal.first_few(unended)}: wait again.")
        return TIMED_OUT
    return 0 if succeeded else 1


def wait_for(
    client: ApiClient, ids: list[str], timeout_s: float | None, report: Callable[[str], None]
) -> tuple[list[JobSummary], bool]:
    """Waits for the jobs. Returns their last states, and whether all succeeded."""
    deadline = None if timeout_s is None else time.monotonic() + timeout_s
    jobs = {member.id: member for job in ids for member in client.members(job)}
    found = []
    for job in jobs.values():
        if not job.state.final:
            job = client.wait(job.id, None if deadline is None else max(0.0, deadline - time.monotonic()))
        found.append(msgspec.convert(job, JobSummary, from_attributes=True))
        report(job_status.headline(job))
        terminal.warn(*job.warnings)
        sys.stdout.flush()
    return found, all(job.state is JobState.SUCCEEDED for job in found)
