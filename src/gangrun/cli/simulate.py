"""`gang simulate`."""

import gc
import math
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from gangrun.cli.context import duration, json_option
from gangrun.client.display import terminal
from gangrun.model.policy import Discipline, QueuePolicy
from gangrun.model.units import count

if TYPE_CHECKING:
    from gangrun.sim.replay.statistics import ReplayStatistics

_FILE = click.Path(path_type=Path, readable=False)


def _duration(ctx: click.Context, param: click.Parameter, text: str) -> float:
    seconds = duration(text)
    if seconds > 365 * 86400:
        raise click.BadParameter(f"{text!r} is over a year.")
    return seconds


def _share(ctx: click.Context, param: click.Parameter, text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise click.BadParameter(f"write a share from 0 to 1, such as 0.5 or 50%, not {text!r}")
    return share


@click.command()
@click.argument("trace", type=_FILE)
@click.option(
    "-N", "--nodes", type=click.IntRange(1, 100_000), metavar="N", required=True, help="Cluster size."
)
@click.option("--gpus-per-node", type=click.IntRange(1, 1024), metavar="N", default=8, help="Default 8.")
@click.option("--policy", "discipline", type=click.Choice(get_args(Discipline)), default="default")
@click.option(
    "--preemptible",
    metavar="SHARE",
    default="0",
    callback=_share,
    help="The share of jobs that are preemptible, such as 0.5. Default 0.",
)
@click.option(
    "--eviction-cost",
    "eviction_cost_s",
    metavar="TIME",
    default="120s",
    callback=_duration,
    help="Running time that each restart adds to a job. Default 120s.",
)
@click.option("--ignore-limits", is_flag=True, help="Do not tell the scheduler the jobs' time limits.")
@click.option("--ignore-users", is_flag=True, help="Treat all jobs as one user's: no fair share.")
@click.option(
    "--pass-limit",
    "pass_limit_s",
    metavar="TIME",
    default="1d",
    callback=_duration,
    help="The queue's pass_limit. Default 1d.",
)
@click.option("--expected-starts", is_flag=True, help="Also report how often the expected starts were right.")
@click.option("--faults", "fault_file", type=_FILE, metavar="FILE", help="A CSV of node,down_s,up_s.")
@click.option(
    "--fault-fleet",
    type=click.IntRange(0, 10**6),
    metavar="N",
    default=0,
    help="How many machines the fault trace covers, including those that never failed.",
)
@click.option(
    "--checkpoint-every",
    "checkpoint_s",
    metavar="TIME",
    default="30m",
    callback=_duration,
    help="A fault loses the work since the last checkpoint. Default 30m.",
)
@click.option("--seed", type=int, default=0, help="Seed for choosing preemptible jobs and failing nodes.")
@click.option("--timeline", is_flag=True, help="Draw the cluster over time.")
@click.option("--svg", type=_FILE, metavar="FILE", help="Save that drawing as SVG.")
@json_option
def simulate(
    trace: Path, fault_file: Path | None, timeline: bool, svg: Path | None, as_json: bool, **settings: Any
) -> None:
    """Replay a job trace through the scheduler.

    TRACE is the output of Slurm's sacct; or a CSV with the columns submit_s, duration_s and gpus, and
    optionally user, name and limit_s; or SWF.

    \b
    Examples:
      gang usage --trace > history.csv
      gang simulate history.csv --nodes 32 --preemptible 0.5 --timeline
      gang simulate history.csv --nodes 32 --policy fifo --json
    """
    from gangrun.sim.replay.replay import ReplaySettings, replay
    from gangrun.sim.replay.statistics import figures
    from gangrun.sim.replay.timeline import draw_svg, draw_text
    from gangrun.sim.replay.traces import read_faults, read_trace

    if svg and (svg.is_dir() or not svg.parent.is_dir() or svg.suffix.lower() != ".svg"):
        raise click.UsageError(f"--svg needs a file ending in .svg, in a folder that exists, not {svg}.")
    jobs = read_trace(trace, settings["gpus_per_node"])
    faults = read_faults(fault_file) if fault_file else []
    settings["queue"] = QueuePolicy(pass_limit_s=settings.pop("pass_limit_s"))
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)  # A replay frees few objects, so frequent collection wastes time.
    try:
        history = replay(jobs, ReplaySettings(faults=faults, **settings))
    finally:
        gc.set_threshold(*thresholds)
    if jobs.incomplete:
        terminal.warn(f"Left out {count(jobs.incomplete, 'job')} of unknown duration or size.")
    if not (jobs.has_users or settings["ignore_users"]) and any(job.user for job in jobs.jobs):
        terminal.warn("Over a tenth of the jobs name no user, so fair share is left out.")
    if without_gpus := sum(not job.gpus for job in jobs.jobs):
        terminal.warn(
            f"The trace has {count(without_gpus, 'job')} with no GPU. A replay shares out only GPUs, so such "
            "a job counts as a one-node job that hardly waits. Give it the GPUs of its nodes, or remove it."
        )
    if history.too_large:
        terminal.warn(f"Left out {count(history.too_large, 'job')} larger than the cluster.")
    result = figures(history, jobs.incomplete)
    if timeline:
        (terminal.err if as_json else terminal.out)(
            draw_text(history, shutil.get_terminal_size().columns) + "\n"
        )
    if as_json:
        terminal.print_json(result)
    else:
        _print(result)
    if svg:
        svg.write_text(draw_svg(history), encoding="utf-8")


def _print(result: "ReplayStatistics") -> None:
    rows = [
        (name, delays.jobs, *(f"{hours:.2f} h" for hours in (delays.mean_h, delays.p99_h, delays.max_h)))
        for name, delays in (("one node", result.single), ("gang", result.gang))
        if delays.jobs
    ]
    terminal.print_table(("SIZE", "JOBS", "MEAN DELAY", "P99", "MAX"), rows)
    terminal.out(
        f"\n{result.evictions_per_job:.2f} evictions per job; {result.utilization:.0%} of GPU time used."
    )
    if starts := result.expected_starts:
        terminal.out(
            f"{starts.in_range:.0%} of {count(starts.jobs, 'waiting job')} started when expected. The median "
            f"wait was {starts.median_wait_h:.2f} h, and the median range {starts.median_width_h:.2f} h wide."
        )
