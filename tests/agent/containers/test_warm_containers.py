"""Warm restarts of jobs in real containers. torch is a stand-in."""

import pytest
from support.waiting import until
from support.warm import WarmJob, assert_alike, freeze, script, stand_in_for_torch

pytestmark = [pytest.mark.hosts, pytest.mark.xdist_group("containers")]

LEAVES_A_FILE = "more = os.path.exists('/tmp/left'); open('/tmp/left', 'w')"


def test_each_attempt_starts_warm_in_a_new_container(yard):
    library = stand_in_for_torch(yard.root / "library")
    job = WarmJob.submit(
        yard,
        "-N",
        2,
        *yard.with_python(),
        yard.write("train.py", script(after=LEAVES_A_FILE)),
        library=library,
    )
    assert job.forecast().startswith("Restarts will be warm")

    job.order(1, "raise KeyError('first')")
    assert job.facts(2)["warm"], yard.describe(job.id)
    until(lambda: len(job.parents()) == 2, "the next containers")
    # Another error: the same one is not retried if this attempt has not passed the first one's steps.
    job.order(2, "raise ValueError('second')")

    cold, warm = job.facts(1), job.facts(3)
    assert (warm["warm"], warm["more"]) == (True, False)
    cold["account"][-1] = warm["account"][-1]  # Each container has a cgroup of its own.
    assert_alike(cold, warm, own_session=False)
    assert job.attempt(2, having="cause")["cause"]["message"] == "ValueError: second"
    yard.gang("cancel", job.id)
    until(lambda: not yard.containers() and not job.processes(), "the containers to end with the job")


def test_a_frozen_supervisor_of_the_next_container_holds_up_neither_a_restart_nor_the_end(yard):
    library = stand_in_for_torch(yard.root / "another library")
    job = WarmJob.submit(yard, *yard.with_python(), yard.write("train.py", script()), library=library)

    def freeze_supervisor_of(attempt):
        job.forecast(attempt - 1)
        (supervisor,) = [p for p in job.in_folder_of(attempt) if "gang keeper" in " ".join(p.cmdline())]
        freeze(supervisor)
        return supervisor

    first = freeze_supervisor_of(2)
    job.order(1, "raise KeyError('first')")
    assert not job.facts(2)["warm"]
    second = freeze_supervisor_of(3)
    yard.gang("cancel", job.id)

    until(lambda: not (yard.containers() or first.is_running() or second.is_running()), "all to end")
