"""Trials with commands that cost next to nothing, so that all the time is the launcher's."""

import time

from benchmarks.launchers.base import GANG_SIZE, SET_UP_S
from benchmarks.marks import Marks
from benchmarks.trials.turns import turns

_CALM_S = 0.2
_LONGEST_REQUEUE_S = 900


def start(launcher, options):
    """The first of each kind is not counted: it fills the caches."""

    def from_shell(command):
        began = time.time()
        launcher.start(command)
        return began

    def timed(submit):
        marks = Marks(launcher.folder)
        began = submit(marks.shell())
        started = marks.wait_for("start", GANG_SIZE, options.limit)[-1].at
        launcher.settle()
        time.sleep(_CALM_S)
        return started - began

    def samples(measure, submit):
        timed(submit)
        yield from ((measure, timed(submit)) for _ in turns(options))

    yield from samples("start", from_shell)
    launcher.connect()
    yield from samples("connected", lambda command: launcher.order(command, GANG_SIZE))


def handover(launcher, options):
    marks, gangs = Marks(launcher.folder), options.repeats + 3
    all_queued = marks.path.with_suffix(".queued")
    script = f"mark start; until [ -e {all_queued} ]; do sleep 0.1; done; sleep 0.7; mark end"
    for _ in range(gangs):
        launcher.start(marks.shell(script), whole=True)
    all_queued.touch()
    for gang in range(1, gangs):
        started = marks.wait_for("start", GANG_SIZE * (gang + 1), options.limit)[-1].at
        yield "handover", started - marks.wait_for("end", GANG_SIZE * gang, options.limit)[-1].at
    launcher.settle()


def jobs(launcher, options):
    def timed(amount):
        marks = Marks(launcher.folder)
        began = launcher.order(marks.shell(), 1, amount)
        last = marks.wait_for("start", amount, SET_UP_S)[-1].at
        launcher.settle()
        return last - began

    launcher.connect()
    timed(8)
    for _ in turns(options):
        yield "jobs", timed(options.jobs)


def spare(launcher, options):
    victim = None
    for _ in turns(options):
        if victim:
            launcher.stop()
            launcher.revive(victim)
        marks = Marks(launcher.folder)
        launcher.start([*launcher.script("linked.py"), marks.path])
        ranks = marks.wait_for("start", GANG_SIZE, SET_UP_S)
        victim = next(mark.more[1] for mark in ranks if int(mark.more[0]) == GANG_SIZE - 1)
        time.sleep(2)
        moment = launcher.kill_hosts(victim)
        yield "spare", marks.wait_for("start", GANG_SIZE, _LONGEST_REQUEUE_S, moment)[-1].at - moment
