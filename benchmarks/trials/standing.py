"""Trials of a cluster that runs nothing."""

import time

from benchmarks.launchers.base import HEAD
from benchmarks.marks import Marks
from benchmarks.meters import cpu_seconds, pss_bytes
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
    before = {process: cpu_seconds([process]) for _, processes in places for process in processes}
    span = options.idle_time
    time.sleep(span)
    used = {process: max(0, cpu_seconds([process]) - earlier) for process, earlier in before.items()}
    for place, processes in places:
        yield f"{place} cpu", sum(map(used.get, processes)) / span
        yield f"{place} memory", pss_bytes(processes)
