"""Plain PyTorch, and torchrun where it is typed and where it is hidden."""

import re

import pytest
from support.cluster import job_processes
from support.digits_model import assert_one_model

# One write, since a torchrun's processes share their output.
SLEEPER = """
import os, time
os.write(1, "up {RANK} {WORLD_SIZE}\\n".format_map(os.environ).encode())
time.sleep(600)
"""


def test_fsdp_trains_one_model_under_a_torchrun_typed_for_another_cluster(hosts):
    hosts.add_nodes(2)
    hosts.copy("frameworks/digits_task.py", "frameworks/fsdp_digits.py")
    typed = "torchrun --nnodes=2 --nproc_per_node 2 --rdzv-backend c10d --rdzv-endpoint localhost:29400"

    job = hosts.submit("-N", 2, *typed.split(), "fsdp_digits.py")
    hosts.wait_for_end(job)

    assert_one_model(hosts.texts(job), ranks=4)
    held = [int(found[1]) for found in hosts.wait_for_lines(job, r"holding (\d+) of 2410 weights", 4)]
    assert sum(held) == 2410


def test_ddp_trains_one_model_under_a_standalone_torchrun_in_a_shell_script(hosts):
    hosts.add_nodes(2)
    hosts.copy("frameworks/digits_task.py", "frameworks/ddp_digits.py")
    hosts.write("run.sh", "torchrun --standalone ddp_digits.py")

    result = hosts.gang("run", "-N", 2, "sh", "run.sh")

    assert_one_model(result.stdout.splitlines(), ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--procs 2 --framework torchrun"])
def test_a_torchrun_in_a_shell_spans_the_gang_and_leaves_nothing_when_cancelled(trio, options):
    trio.write("sleeper.py", SLEEPER)
    shell = "torchrun --standalone --nproc-per-node 2 sleeper.py; echo after"

    job = trio.submit("-N", 2, *options.split(), "sh", "-c", shell)
    up = trio.wait_for_lines(job, r"up (\d) (\d)", 4)
    trio.gang("cancel", job)
    trio.wait_for_end(job, "cancelled")

    assert sorted(found.groups() for found in up) == [(rank, "4") for rank in "0123"]
    assert [process for process in job_processes(trio.root) if "GANG_RUN_DIR" in process.environ()] == []
    if options:
        assert "up 3 4" in trio.texts(job, rank=3)


@pytest.mark.slow
def test_a_torchrun_that_only_shows_when_it_runs_is_named_and_not_retried(trio):
    trio.write("sleeper.py", SLEEPER)
    trio.write("run.sh", "LAUNCH=torch\n${LAUNCH}run --nproc-per-node 3 sleeper.py")

    view = trio.wait_for_end(trio.submit("--procs", 2, "sh", "run.sh"), "failed")

    assert "torchrun was started by each of this node's 2 ranks" in view["cause"]["message"]
    assert len(view["attempts"]) == 1
    assert not any(text.startswith("up") for text in trio.texts(view["id"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("worker", "error"),
    [("os._exit(3)", "ChildFailedError"), ("os.kill(os.getppid(), 15); time.sleep(99)", "SignalException")],
)
def test_a_failed_torchrun_still_says_why_and_gives_its_shell_the_usual_status(trio, worker, error):
    trio.write("worker.py", f"import os, time; {worker}")

    job = trio.submit("sh", "-c", "torchrun worker.py 2>&1; echo status $?")

    (status,) = trio.wait_for_lines(job, r"^status (\d+)")
    assert status[1] == "1"
    assert any(error in text for text in trio.texts(job))


@pytest.mark.slow
def test_lines_stay_with_their_ranks_when_a_torchrun_with_a_role_passes_them_on_in_pieces(trio):
    script = """
        import os, pathlib, time
        rank = os.environ["RANK"]
        pathlib.Path(f"up-{rank}").touch()
        while not all(pathlib.Path(f"up-{peer}").exists() for peer in "01"):
            time.sleep(0.01)
        for number in range(50):
            os.write(1, f"<rank {rank}".encode())
            time.sleep(0.02)  # so that torchrun, which looks ten times a second, finds half a line
            os.write(1, f" line {number}>\\n".encode())
        """

    job = trio.submit("--procs", 2, "torchrun", "--role", "trainer", trio.write("halves.py", script))
    trio.wait_for_end(job)

    for rank in (0, 1):
        # Joined, since a half that has waited for seconds is shown as a line.
        printed = re.findall(r"<rank .*?>", "".join(trio.texts(job, rank=rank)))
        assert printed == [f"<rank {rank} line {number}>" for number in range(50)]
