"""`gang compare`."""

import click

from gangrun.cli.completion import complete_job
from gangrun.cli.context import ServerCommand, client_for, json_option
from gangrun.client.display import job_status, terminal
from gangrun.client.metrics import compare_jobs
from gangrun.model.compare import ComparedJob
from gangrun.model.metrics import Number

_CELL_WIDTH = 40


@click.command(cls=ServerCommand)
@click.argument("jobs", nargs=-1, required=True, metavar="ID...", shell_complete=complete_job)
@click.option("--metric", metavar="NAME", help="Order the jobs by this metric. Default: the first loss.")
@click.option("--max", "highest", is_flag=True, help="The highest value is best, not the lowest.")
@json_option
def compare(jobs: tuple[str, ...], metric: str | None, highest: bool, as_json: bool) -> None:
    """Show what differs between jobs, and their best and last values.

    The best job comes first. An array's id stands for its members. A value is the mean over the job's ranks.

    \b
    Examples:
      gang compare 12 --metric val/loss
      gang compare 12 14 15.3 --metric accuracy --max --json
    """
    found = compare_jobs(client_for(f"job {jobs[0]}"), jobs, metric, highest)
    if as_json:
        terminal.print_json(found.jobs)
    else:
        named = ["NAME"] if len({job.name for job in found.jobs}) > 1 else []
        header = ["ID", *named, "STATE", *found.columns, "BEST", "AT STEP", "LAST", "AT STEP"]
        rows = [_row(job, bool(named), found.columns) for job in found.jobs]
        terminal.print_table([terminal.shorten(title, _CELL_WIDTH) for title in header], rows)
        if found.jobs[0].best is None:
            terminal.err(f"No job has a finite value of {found.metric or 'any metric'} so far.")
        else:
            terminal.err(
                f"Job {found.jobs[0].id} has the {'highest' if highest else 'lowest'} {found.metric}."
            )
    for job in found.jobs:
        if job.damage:
            terminal.err(f"Warning: job {job.id}: {job.damage}")


def _row(job: ComparedJob, named: bool, columns: list[str]) -> list[object]:
    state = job_status.state_or_pause(job.state, job.pause)
    texts = [*[job.name] * named, state, *(job.settings.get(name, "-") for name in columns)]
    figures = (job.best, job.best_step, job.last, job.last_step)
    return [job.id, *map(_keep_ends, texts), *map(_figure, figures)]


def _keep_ends(text: str) -> str:
    """Long values, such as paths, often differ only at their end."""
    half = _CELL_WIDTH // 2
    return text if len(text) <= _CELL_WIDTH else f"{text[: half - 1]}…{text[-half:]}"


def _figure(value: Number | None) -> object:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else value
