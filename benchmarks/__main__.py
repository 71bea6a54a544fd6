"""Runs gangrun and its peers in turn, and prints the table. Needs root. See docs/performance.md."""

import argparse
import compileall
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import closing
from pathlib import Path

import gangrun
from benchmarks import results, table
from benchmarks.catalog import LAUNCHERS, MEASURES, OURS, SCALE_MEASURES, SCALE_TRIALS, SIZES, TRIALS, Load
from benchmarks.marks import TooSlowError

_ROOT = Path(__file__).parents[1]
_ALL = [*TRIALS, *SCALE_TRIALS]


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("trials", nargs="*", metavar="TRIAL", help=f"{', '.join(_ALL)}; by default all")
    add("--only", nargs="+", choices=LAUNCHERS, metavar="WHO", help=f"of {', '.join(LAUNCHERS)}")
    add("--without", nargs="+", choices=LAUNCHERS, default=[], metavar="WHO")
    add("--repeats", type=int, default=5, help="samples of each measure (%(default)s); more of quick ones")
    add("--goodput-time", type=float, default=300, metavar="S", help="(%(default)s)")
    add(
        "--settle", type=float, default=10, metavar="S", help="of training before a first fault (%(default)s)"
    )
    add("--limit", type=float, default=90, metavar="S", help="for a recovery or a start (%(default)s)")
    add("--jobs", type=int, default=200, help="in the trial `jobs` (%(default)s)")
    add("--finished-jobs", type=int, default=100_000, metavar="N", help="in the trial `status` (%(default)s)")
    add("--scale", type=float, default=1, metavar="SHARE", help="of the full load in the trials of scale")
    add("--flood-time", type=int, default=10, metavar="S", help="(%(default)s)")
    add("--results", type=Path, default=_ROOT / "build/benchmarks.jsonl", metavar="FILE", help="to add to")
    add("--table", action="store_true", help="run nothing; only print what the results hold")
    add("--write", action="store_true", help="also put the table in docs/performance.md")
    options = parser.parse_args(arguments)
    if unknown := set(options.trials) - set(_ALL):
        parser.error(f"there is no trial {min(unknown)}: choose from {', '.join(_ALL)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def side_by_side(name, who, options, folder):
    with LAUNCHERS[who](folder, TRIALS[name].spares) as launcher:
        yield from TRIALS[name].run(launcher, options)


def at_scale(name, size, options, folder):
    yield from SCALE_TRIALS[name](Load().times(options.scale * SIZES[size]), options, folder)


def plan(options):
    for name in options.trials or _ALL:
        if name in SCALE_TRIALS:
            yield from ((at_scale, name, size) for size in SIZES)
            continue
        for who in (OURS, *TRIALS[name].peers):
            if who in (options.only or LAUNCHERS) and who not in options.without:
                yield side_by_side, name, who


def run_trial(kind, name, who, options, recorder):
    """Returns whether it ran to a result. If not, its folder is kept."""
    began, busy = time.monotonic(), results.busy_share()
    folder = Path(tempfile.mkdtemp(prefix="bench"))
    try:
        with closing(kind(name, who, options, folder)) as samples:
            for measure, value in samples:
                recorder.add(measure, who, value, busy=busy)
                _say(f"{measure}, {who}: {table.figure(value, (MEASURES | SCALE_MEASURES)[measure].unit)}")
    except TooSlowError as error:
        recorder.add(name, who, failure=str(error), busy=busy)
        _say(f"{name}, {who}: {error}")
    except Exception:
        traceback.print_exc()
        _say(f"The trial {name} of {who} broke. Its logs are in {folder}.")
        return False
    shutil.rmtree(folder)
    _say(f"  ({name} of {who} took {time.monotonic() - began:.0f} s)")
    return True


def _say(text):
    print(text, file=sys.stderr, flush=True)


def main(arguments=None):
    options, whole = parse(arguments), True
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the hosts are taken down
    if not options.table:
        compileall.compile_dir(Path(gangrun.__file__).parent, quiet=1)  # as installing a wheel does
        settings = {key: getattr(options, key) for key in ("goodput_time", "jobs", "finished_jobs", "scale")}
        recorder = results.Recorder(options.results, settings)
        for trial in plan(options):
            whole &= run_trial(*trial, options, recorder)
    found = results.newest(options.results)
    if not found:
        sys.exit(f"There are no results in {options.results}.")
    text = "\n\n".join(filter(None, [table.side_by_side(found), table.scale(found), table.footnote(found)]))
    print(text)
    if options.write:
        table.rewrite(_ROOT / "docs/performance.md", text)
    return 0 if whole else 1


if __name__ == "__main__":
    sys.exit(main())
