"""`gang pull`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import click
from msgspec.structs import asdict

from gangrun.cli.completion import job_argument
from gangrun.cli.context import ServerCommand, client_for, json_option
from gangrun.cli.progress import TerminalReporter
from gangrun.client.api_client import ApiClient
from gangrun.client.display import terminal
from gangrun.client.results.download import choose_checkpoint, pull_checkpoint, pull_code
from gangrun.client.results.live import pull_files
from gangrun.model.api import JobSummary
from gangrun.model.errors import ConflictError, DamagedError, NotFoundError
from gangrun.model.files import Manifest
from gangrun.model.units import count, format_size
from gangrun.storage.merge_results import left_out_lines

_NEWEST = "latest"
_LINES_SHOWN = 10


class _PullCommand(ServerCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Makes the step after --checkpoint optional: the next argument may be the folder or the job's id."""
        if "--checkpoint" in args:
            at = args.index("--checkpoint")
            others = args[:at] + args[at + 2 :]
            has_id = any(re.fullmatch(r"\d+(\.[\w-]+)?", word) for word in others)
            if not re.fullmatch(rf"\d+|{_NEWEST}", "".join(args[at + 1 : at + 2])) or not has_id:
                args = [*args[: at + 1], _NEWEST, *args[at + 1 :]]
        return super().parse_args(ctx, args)


def _step(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(rf"[0-9]{{1,30}}|{_NEWEST}", value):
        raise click.BadParameter(f"{value!r} is not a step's number")
    return value


@click.command(cls=_PullCommand)
@job_argument
@click.argument("folder", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("--checkpoint", metavar="[STEP]", callback=_step, help="Fetch that checkpoint, or the newest.")
@click.option(
    "--attempt", metavar="A", type=click.IntRange(1, 10**9), help="Fetch the files as that attempt left them."
)
@click.option("--code", is_flag=True, help="Fetch the code that the job ran.")
@click.option(
    "--only", metavar="PATTERN", multiple=True, help="Only files that match, as in .gitignore. Repeatable."
)
@click.option("--force", is_flag=True, help="Replace local files that differ.")
@json_option
def pull(
    job: str,
    folder: Path | None,
    checkpoint: str | None,
    attempt: int | None,
    code: bool,
    only: tuple[str, ...],
    force: bool,
    as_json: bool,
) -> int:
    """Fetch the files that a job made, a checkpoint, or its code.

    The files go to FOLDER, by default ./gang-ID. Results add up over attempts, and --attempt fetches files
    that a later attempt replaced. If nodes made different files with the same name, the first keeps the name
    and the others get their node's name added. Each member of an array gets a subfolder. From a running job,
    it fetches the files as they are now.

    \b
    Examples:
      gang pull 12
      gang pull 12 results/
      gang pull 12 --only '*.png' --only logs/
      gang pull 12 --attempt 1
      gang pull 12 --checkpoint 4000
      gang pull 12 --code
    """
    if attempt is not None and checkpoint is not None:
        raise click.UsageError("--attempt fetches results, not a checkpoint: drop one of the two.")
    if code and (attempt is not None or checkpoint is not None):
        raise click.UsageError(
            "--code fetches only the code, which all attempts share: drop the other option."
        )
    if only and (code or checkpoint is not None):
        raise click.UsageError("--only chooses among the files that the job made: drop the other option.")
    usual = Path(f"gang-{job}" if attempt is None else f"gang-{job}-attempt-{attempt}")
    client = client_for(f"job {job}")
    members = client.members(job, by_role=True)
    is_array = members[0].id != job and not code  # An array's members share their code.
    members = members[:1] if code else members
    reports = []
    for member in members:
        index = member.id.partition(".")[2] if is_array else ""
        try:
            if code:
                report, lines = _code(client, member.id, folder or Path(f"gang-{job}-code"), force)
            elif checkpoint is None:
                report, lines = _results(client, member, attempt, (folder or usual) / index, only, force)
            else:
                step = None if checkpoint == _NEWEST else int(checkpoint)
                report, lines = _checkpoint(client, member.id, step, folder and folder / index, force)
        except (ConflictError, DamagedError, NotFoundError) as error:
            if not is_array:
                raise
            terminal.err(f"gang: {error}")  # Go on with the other members.
            continue
        reports.append({"id": member.id, **report})
        if not as_json:
            terminal.out("\n".join(lines))
    if as_json:
        terminal.print_json(reports if is_array else reports[0])
    return 0 if len(reports) == len(members) else 1


def _results(
    client: ApiClient, job: JobSummary, attempt: int | None, folder: Path, only: Sequence[str], force: bool
) -> tuple[dict[str, object], list[str]]:
    view = client.job(job.id)
    with TerminalReporter() as reporter:
        pulled = pull_files(
            client, view, attempt, folder, only, force=force, progress=reporter.progress("Fetching")
        )
    merged, renamed, results, workdir = pulled.manifest, pulled.renamed, pulled.results, view.spec.workdir
    lines, whose = [], f"job {job.id}" if attempt is None else f"attempt {attempt} of job {job.id}"
    if merged != Manifest():
        lines.append(f"Pulled {_amount(merged)} of {whose} into {folder}.")
    elif only:
        raise NotFoundError(f"No file of {whose} matches --only: see `gang files {job.id}`.")
    elif pulled.live:
        lines.append(f"Job {job.id} has made no files yet.")
    elif attempt is not None:
        lines.append(f"No files were delivered from {whose}.")
    elif workdir is None:
        lines.append(f"Job {job.id} left no files to pull.")
    lines += pulled.warnings
    for path, node, kept_as in renamed[:_LINES_SHOWN]:
        lines.append(f"{path} differs on {node}: that node's version is {kept_as}.")
    if len(renamed) > _LINES_SHOWN:
        lines.append(f"{len(renamed) - _LINES_SHOWN} more were renamed in this way; --json lists them.")
    left_out = left_out_lines(results)
    lines += left_out[:_LINES_SHOWN]
    if len(left_out) > _LINES_SHOWN:
        lines.append("More was left out on other nodes; --json lists it.")
    if workdir is not None:
        lines.append(f"Job {job.id} ran in place: what it wrote outside GANG_OUTPUT_DIR is in {workdir}.")
    if pulled.live and merged != Manifest():
        lines.append("The job is still running, so a file that it is writing may not be whole.")
    elif not (pulled.live or view.state.final) and attempt is None:
        lines.append(f"The job is still {view.state}: these files are from its earlier attempts.")
    return _report(folder, merged) | {
        "renamed": [one._asdict() for one in renamed],
        "workdir": workdir,
        "warnings": pulled.warnings,
        "left_out": [{"node": one.node, **asdict(group)} for one in results for group in one.left_out],
    }, lines


def _code(client: ApiClient, job: str, folder: Path, force: bool) -> tuple[dict[str, object], list[str]]:
    view = client.job(job)
    with TerminalReporter() as reporter:
        manifest = pull_code(client, view, folder, force=force, progress=reporter.progress("Fetching"))
    lines = [f"Pulled the code of job {job}, {_amount(manifest)}, into {folder}."]
    if view.spec.workdir:
        lines.append(f"The job ran in {view.spec.workdir}, so only its source files were recorded.")
    if commit := view.spec.origin and view.spec.origin.commit:
        lines.append(f"It is commit {commit.describe()}.")
    return _report(folder, manifest) | {"commit": commit}, lines


def _checkpoint(
    client: ApiClient, job: str, step: int | None, folder: Path | None, force: bool
) -> tuple[dict[str, object], list[str]]:
    saved = choose_checkpoint(job, client.checkpoints(job), step)
    folder = folder or Path(f"gang-{job}", f"checkpoint-{saved.step}")
    with TerminalReporter() as reporter:
        progress = reporter.progress("Fetching")
        manifest = pull_checkpoint(client, saved, folder, os.environ, force=force, progress=progress)
    line = f"Pulled step {saved.step} of job {job}, {_amount(manifest)}, into {folder}."
    return _report(folder, manifest) | {"step": saved.step}, [line]


def _amount(manifest: Manifest) -> str:
    size = sum(entry.size for entry in manifest.files)
    return f"{count(len(manifest.files) + len(manifest.links), 'file')} ({format_size(size)})"


def _report(folder: Path, manifest: Manifest) -> dict[str, object]:
    return {"folder": os.path.abspath(folder), "files": [*(e.path for e in manifest.files), *manifest.links]}
