"""Trials of a cluster that runs nothing."""

import time

from benchmarks.launchers.base import HEAD
from benchmarks.marks import Marks
from benchmarks.meters import cpu_seconds
from benchmarks.trials.turns import turns


def status(launcher, options):
    launcher.store_finished_jobs(options.finished_jobs)
    launcher.call(*launcher.status_command)
    for _ in turns(options):
        began = time.time()
        launcher.call(*launcher.status_command)
        yield "status", time.time() - began


def idle(launcher, options):
    """After one gang, since a daemon that has never worked has not loaded all that it needs."""
    marks = Marks(launcher.folder)
    launcher.start(marks.shell())
    marks.wait_for("start", 1, options.limit)
    launcher.settle()
    time.sleep(options.idle_time / 2)
    places = [("head", launcher.daemons(HEAD)), *(("node", launcher.daemons(n)) for n in launcher.nodes)]
    before = [cpu_seconds(processes) for _, processes in places]
    span = options.idle_time
    time.sleep(span)
    for (place, processes), earlier in zip(places, before, strict=True):
        yield f"{place} cpu", (cpu_seconds(processes) - earlier) / span
        yield f"{place} memory", sum(process.memory_full_info().pss for process in processes)
