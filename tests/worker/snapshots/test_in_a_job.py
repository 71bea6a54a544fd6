"""`gangrun.steps` on real agents: snapshots outlive the ranks, reach a peer, and leave nothing behind."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support import lockstep
from support.cluster import send
from support.waiting import until

pytestmark = pytest.mark.slow


def start(cluster, *options, elements=10):
    cluster.copy_lockstep()
    cluster.copy(Path(lockstep.__file__).with_name("summing.py"))
    return cluster.submit(*options, "summing.py", cluster.root / f"finish-{os.urandom(4).hex()}", elements)


def steps(cluster, job, attempt, rank=0):
    """Each as (step, the attempt's first step, the rank whose state it has)."""
    found = (
        re.match(r"step (\d+) from (\d+) .* (\d+)", t) for t in cluster.texts(job, attempt=attempt, rank=rank)
    )
    return [tuple(map(int, line.groups())) for line in found if line]


def wait_for_steps(cluster, job, attempt, amount=5):
    def ready(view):
        return view["attempt"] >= attempt and len(steps(cluster, job, attempt)) >= amount

    return cluster.wait_for_job(job, ready, f"{amount} steps of attempt {attempt}")


def repeated(cluster, job, attempt):
    first = steps(cluster, job, attempt)[0][0]
    cluster.wait_for_lines(job, f"^step {first - 1} from", attempt=attempt - 1, rank=0)
    return steps(cluster, job, attempt - 1)[-1][0] + 1 - first


def kill_a_rank(node):
    send(
        [process for process in node.job_processes() if "summing.py" in process.cmdline()][:1], signal.SIGKILL
    )


def slots(node):
    """The folders of the snapshots that the node's agent holds open, by the rank that took them."""
    found = {}
    for link in Path(f"/proc/{node.process.pid}/fd").iterdir():
        with suppress(OSError):
            if (target := os.readlink(link)).endswith("(deleted)") and link.is_file():
                with link.open("rb") as file:
                    header = file.read(32)
                if header.startswith(b"gangsnp"):
                    found.setdefault(int.from_bytes(header[24:], "little"), []).append(
                        os.path.dirname(target)
                    )
    return found


def test_killed_ranks_resume_from_memory_also_after_the_agent_and_the_server_restart(cluster):
    nodes = cluster.add_nodes(2)
    job = start(cluster, "-N", 2, "--procs", 2)
    wait_for_steps(cluster, job, 1)
    kill_a_rank(nodes[1])
    wait_for_steps(cluster, job, 2)
    cluster.server.kill()
    nodes[0].kill()
    cluster.start_server()
    nodes[0].start()
    until(lambda: len(slots(nodes[0])) == 4, "the new agent to have its ranks' and its peer's snapshots")
    kill_a_rank(nodes[0])
    view = wait_for_steps(cluster, job, 3)

    assert {repeated(cluster, job, attempt) for attempt in (2, 3)} <= {0, 1, 2}
    assert [steps(cluster, job, 3, rank)[0][2] for rank in range(4)] == [0, 1, 2, 3]
    assert view["attempts"][2]["resumed_step"] == steps(cluster, job, 3)[0][0]
    assert not view["checkpoints"]
    assert not view["warnings"]
    assert "resuming from the snapshot at step" in cluster.gang("logs", job).stderr
    assert {folder for folders in slots(nodes[1]).values() for folder in folders} == {"/dev/shm"}
    until(lambda: max(map(len, slots(nodes[1]).values())) <= 4, "earlier attempts' snapshots to be freed")
    cluster.finish(job)
    until(lambda: not any(map(slots, nodes)), "all snapshots to be freed")


def test_a_lost_node_is_replaced_from_its_peers_copy_and_the_gang_then_shrinks(hosts):
    hosts.add_nodes(4)
    job = start(hosts, "-N", "2:3")
    for attempt in (1, 2):
        names = wait_for_steps(hosts, job, attempt, 60)["nodes"]
        until(lambda names=names: all(len(slots(hosts.nodes[name])) == 2 for name in names), "copies")
        hosts.destroy(names[attempt - 1])
    view = wait_for_steps(hosts, job, 3)

    assert [attempt["world_size"] for attempt in view["attempts"]] == [3, 3, 2]
    assert [steps(hosts, job, 2, rank)[0][2] for rank in range(3)] == [0, 1, 2]
    assert 0 < steps(hosts, job, 2)[0][0] <= steps(hosts, job, 3)[0][0]
    assert not view["checkpoints"]
    hosts.wait_for_lines(job, "saved by 3 ranks, and is now divided between 2.*parts of 'state' differed")
    hosts.finish(job)


def test_a_stop_saves_a_checkpoint_from_which_other_nodes_go_on(cluster):
    nodes = cluster.add_nodes(2)
    job = start(cluster, "-N", 2)
    wait_for_steps(cluster, job, 1)

    cluster.gang("suspend", job)
    view = cluster.wait_for_job(job, lambda view: view["state"] == "queued" and view["checkpoints"])
    for rank in (0, 1):  # An attempt ends before its last lines arrive, and a crash would lose them.
        cluster.wait_for_lines(job, f"^step {view['checkpoints'][-1]['step'] - 1} from", rank=rank)
    for node in nodes:
        node.crash()
    cluster.add_nodes(2)
    cluster.gang("resume", job)
    wait_for_steps(cluster, job, 2)

    assert view["checkpoints"][-1]["step"] == steps(cluster, job, 2)[0][0]
    assert repeated(cluster, job, 2) == 0
    assert "after the loop" not in cluster.texts(job, attempt=1)


def test_snapshots_that_do_not_fit_in_memory_go_to_files_with_a_message(trio):
    job = start(trio, "-N", 2, "--mem", "200M", elements=5_000_000)
    names = wait_for_steps(trio, job, 1)["nodes"]
    trio.wait_for_lines(job, "do not fit in .* of memory .* They go to files")
    node = trio.nodes[names[0]]
    assert all(folder.startswith(str(node.data)) for folders in slots(node).values() for folder in folders)
    kill_a_rank(node)
    wait_for_steps(trio, job, 2)

    assert repeated(trio, job, 2) <= 2


def test_a_job_that_loses_every_snapshot_and_has_no_checkpoint_is_warned(cluster):
    (node,) = cluster.add_nodes(1)
    job = start(cluster)
    wait_for_steps(cluster, job, 1)
    node.crash()
    node.start()
    view = wait_for_steps(cluster, job, 2)

    assert steps(cluster, job, 2)[0][0] == 0
    assert "starts from the beginning" in str(view["warnings"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("with gangrun.checkpoint(step): pass", "could not resume from this one"),
        ("gangrun.steps(1, {})", "only one"),
    ],
)
def test_a_second_way_to_resume_inside_the_loop_is_refused(trio, body, message):
    script = trio.write("two.py", f"import gangrun\nfor step in gangrun.steps(3, {{}}):\n    {body}\n")

    assert message in trio.wait_for_end(trio.submit("--retries", 0, script), "failed")["cause"]["message"]


def test_the_last_step_is_saved_and_another_job_extends_it(trio):
    script = """
        import sys, gangrun
        state = {"sum": 0}
        for step in gangrun.steps(int(sys.argv[1]), {"state": state}, save_every=2):
            state["sum"] += step
            print("step", step)
        with gangrun.checkpoint(100) if sys.argv[2:] else open("x", "w"):
            print("sum", state["sum"])
        """
    trio.write("sum.py", script)
    first = trio.wait_for_end(trio.submit("-N", 2, "sum.py", 5))
    second = trio.wait_for_end(trio.submit("-N", 2, "--resume-from", first["id"], "sum.py", 7, "own"))

    assert [saved["step"] for saved in first["checkpoints"]][-2:] == [4, 5]
    assert trio.texts(second["id"], rank=1) == ["step 5", "step 6", "sum 21"]
    assert [saved["step"] for saved in second["checkpoints"]][-2:] == [7, 100]


def test_the_tutorials_example_ends_with_the_same_weights_after_a_crash(trio):
    trio.copy("steps_digits.py")
    jobs = [trio.submit("-N", 2, "steps_digits.py", *more) for more in ([], ["--crash-at", 120])]
    views = [trio.wait_for_end(job) for job in jobs]

    results = {text for job in jobs for text in trio.texts(job) if text.startswith("test accuracy")}
    assert len(results) == 1
    assert float(results.pop().split()[2].rstrip(",")) > 0.95
    assert 0 < views[1]["attempts"][1]["resumed_step"] <= 120
    assert "loss" in trio.gang("metrics", jobs[0]).stdout


def test_ranks_with_unequal_costs_take_snapshots_at_the_same_steps_and_seldom(trio):
    trio.copy_lockstep()
    script = """
        import time, gangrun
        from lockstep import Lockstep

        class Costly:
            def state_dict(self):
                taken.append(step)
                time.sleep(0.02 * gangrun.info().rank)

            def load_state_dict(self, state): ...

        gang, taken = Lockstep(), []
        for step in gangrun.steps(10**6, {"costly": Costly()}):
            time.sleep(0.01)
            if gang.barrier(len(taken) > 2 and taken[-2] - taken[-3] > 4):
                break
        print(taken)
        """
    job = trio.wait_for_end(trio.submit("-N", 2, trio.write("costs.py", script)))["id"]

    assert trio.texts(job, rank=0) == trio.texts(job, rank=1)
