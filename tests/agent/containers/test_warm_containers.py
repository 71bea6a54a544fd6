"""Warm restarts of jobs in real containers. torch is a stand-in."""

from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.waiting import until
from support.warm import WarmJob, assert_alike, freeze, script, stand_in_for_torch

pytestmark = [pytest.mark.hosts, pytest.mark.xdist_group("containers")]

LEAVES_A_FILE = "more = os.path.exists('/tmp/left'); open('/tmp/left', 'w')"


def cancel_and_see_nothing_left(yard, job):
    yard.gang("cancel", job.id)
    nodes = yard.nodes.values()
    until(lambda: not (yard.containers() or any(node.job_processes() for node in nodes)), "all to end")


def running(processes, words):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if words in " ".join(process.cmdline()):
                found.append(process)
    return found


def waiting_shells(job, attempt, amount):
    def shells():
        found = running(job.in_folder_of(attempt), "sh -c read")
        return len(found) == amount and found

    return until(shells, "a shell for each rank")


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
    cancel_and_see_nothing_left(yard, job)


def test_a_frozen_supervisor_of_the_next_container_holds_up_neither_a_restart_nor_the_end(yard):
    library = stand_in_for_torch(yard.root / "another library")
    job = WarmJob.submit(yard, *yard.with_python(), yard.write("train.py", script()), library=library)

    def freeze_supervisor_of(attempt):
        job.forecast(attempt - 1)
        (supervisor,) = running(job.in_folder_of(attempt), "gang keeper")
        freeze(supervisor)

    freeze_supervisor_of(2)
    job.order(1, "raise KeyError('first')")
    assert not job.facts(2)["warm"]
    freeze_supervisor_of(3)

    cancel_and_see_nothing_left(yard, job)


def test_shells_wait_to_become_the_ranks_and_lose_neither_output_nor_status(yard):
    library = stand_in_for_torch(yard.root / "a third library")
    train = yard.write("train.py", script(after="import sys; more = sys.stdin.read()"))
    job = WarmJob.submit(yard, "--procs", 3, *yard.with_python(), train, library=library)
    job.forecast()

    killed, frozen, usable = waiting_shells(job, 2, 3)
    killed.kill()
    freeze(frozen)
    job.order(1, "raise KeyError('first')")

    assert [(job.facts(2, rank)["warm"], job.facts(2, rank)["more"]) for rank in range(3)] == [(True, "")] * 3
    assert Path(f"/proc/{usable.pid}/comm").read_text().startswith("warm:")
    frozen.resume()  # Now it is like a shell that started too late for the launch.
    until(lambda: not frozen.is_running(), "the unused shell to exit")
    job.order(2, "print(*range(5000), sep='\\n', flush=True); os._exit(7)")
    assert "exited with status 7" in job.attempt(2, having="cause")["cause"]["message"]
    yard.wait_for_lines(job.id, "^4999$", attempt=2, rank=0)
    assert [text for text in yard.texts(job.id, attempt=2) if text.isdecimal()] == [*map(str, range(5000))]
    cancel_and_see_nothing_left(yard, job)


def test_an_unused_shell_leaves_no_file_and_its_frozen_client_holds_nothing_up(yard):
    library = stand_in_for_torch(yard.root / "a fourth library")
    train = yard.write("train.py", script())
    job = WarmJob.submit(yard, "--mount", "/dev/shm", *yard.with_python(), train, library=library)
    job.forecast()
    (shell,) = waiting_shells(job, 2, 1)
    (client,) = [p for p in running(yard.box.processes(), shell.cmdline()[-1]) if p.name() == "podman"]

    freeze(client)
    job.order(1, "raise KeyError('first')")
    assert job.facts(2)["warm"]
    until(lambda: not client.is_running(), "the unused client to exit")
    waiting_shells(job, 3, 1)

    cancel_and_see_nothing_left(yard, job)
    assert list(yard.box.path("/dev/shm").glob("gang-*")) == []
