"""Restarts, elasticity and bad nodes."""

import os
import signal

import pytest
from support.cluster import send
from support.files import matching
from support.waiting import until


def pid_of(cluster, job, rank, attempt):
    return int(cluster.wait_for_lines(job, r"pid (\d+)", rank=rank, attempt=attempt)[0][1])


def test_a_killed_rank_restarts_the_gang_on_the_same_nodes_ahead_of_waiting_work(trio):
    job = trio.start_counting("-N", 2, "--cpus", 4, save_every=2)
    trio.wait_for_job(job, lambda view: view["checkpoints"], "a checkpoint")
    waiting = trio.submit("-N", 2, "--cpus", 4, "--priority", 10, "true")

    os.kill(pid_of(trio, job, 1, 1), signal.SIGKILL)

    second = trio.wait_until_under_way(job, 2)
    assert second["nodes"] == trio.job(job)["attempts"][0]["nodes"]
    assert second["resumed_step"] is not None
    assert trio.job(waiting)["attempts"] == []
    trio.finish(job)


def test_a_lost_node_is_replaced_by_a_spare_at_no_cost_in_retries(cluster):
    cluster.add_nodes(4)
    job = cluster.start_counting("-N", 3, "--retries", 0, save_every=2)
    first = cluster.wait_for_job(job, lambda view: view["checkpoints"], "a checkpoint")["nodes"]

    cluster.nodes[first[1]].crash()

    second = cluster.wait_until_under_way(job, 2)
    (spare,) = cluster.nodes.keys() - set(first)
    assert sorted(second["nodes"]) == sorted([first[0], spare, first[2]])
    cause = cluster.finish(job)["attempts"][0]["cause"]
    assert (cause["kind"], cause["node"]) == ("node", first[1])
    assert "it fell silent and" in cause["message"], "it must not take a timeout"
    assert cluster.node_view(first[1])["state"] == "lost"


def test_retries_count_failures_since_the_last_progress(trio):
    assert len(trio.wait_for_end(trio.submit("--retries", 2, "false"), "failed")["attempts"]) == 3

    trio.write(
        "flaky.py",
        """
        import os, sys, gangrun
        attempt = gangrun.info().attempt
        with gangrun.checkpoint(attempt if sys.argv[1] == "advances" else 1):
            pass
        os._exit(attempt < 4)
        """,
    )
    assert len(trio.wait_for_end(trio.submit("--retries", 1, "flaky.py", "advances"))["attempts"]) == 4
    assert (
        len(trio.wait_for_end(trio.submit("--retries", 1, "flaky.py", "repeats"), "failed")["attempts"]) == 2
    )


@pytest.mark.parametrize(("bug", "attempts"), [("def broken(:", 1), ("print(undefined)", 1), ("[][0]", 2)])
def test_a_plain_bug_does_not_use_up_the_retries(trio, bug, attempts):
    view = trio.wait_for_end(trio.submit("-N", 3, "--retries", 10, trio.write("bug.py", bug)), "failed")

    assert len(view["attempts"]) == attempts
    assert "Error" in view["cause"]["message"]


@pytest.mark.slow
def test_an_elastic_job_shrinks_when_rank_0s_node_dies_and_grows_when_it_returns(cluster):
    cluster.add_nodes(4)
    job = cluster.start_counting("-N", "2:4", save_every=2)
    leader = cluster.nodes[
        cluster.wait_for_job(job, lambda view: view["checkpoints"], "a checkpoint")["nodes"][0]
    ]

    leader.crash()
    cluster.wait_until_under_way(job, 2)
    leader.start()
    grown = cluster.wait_until_under_way(job, 3)

    assert grown["resumed_step"] == int(cluster.wait_for_lines(job, r"stopped at step (\d+)", 3)[0][1])
    assert [attempt["world_size"] for attempt in cluster.finish(job)["attempts"]] == [4, 3, 4]


@pytest.mark.slow
def test_a_job_that_cannot_stop_together_grows_only_when_it_restarts_anyway(cluster):
    cluster.add_nodes(2)
    deaf = cluster.submit("-N", "2:3", "sh", "-c", "echo pid $$; exec sleep 600")
    other_job = cluster.start_counting("-N", "2:3")

    cluster.add_nodes(1)

    cluster.wait_until_under_way(other_job, 2)
    assert len(cluster.job(deaf)["attempts"]) == 1
    os.kill(pid_of(cluster, deaf, 0, 1), signal.SIGKILL)
    cluster.wait_for_lines(deaf, "pid", 3, attempt=2)


@pytest.mark.slow
def test_a_frozen_node_that_thaws_in_the_next_attempt_cannot_join_report_or_commit(cluster):
    cluster.gang("policy", "set", "timeouts.node_lost", "1s")
    cluster.add_nodes(3)
    cluster.write(
        "train.py",
        """
        import os, sys, time, gangrun
        me = gangrun.info()
        print("ports", os.environ["MASTER_PORT"], *me.peers)
        if (me.attempt, me.rank) == (1, 1):
            while not os.path.exists(sys.argv[1]):
                time.sleep(0.02)
        with gangrun.checkpoint(100 if me.attempt == 1 else 1):
            pass
        print("saved")
        time.sleep(600)
        """,
    )
    job = cluster.submit("-N", 2, "train.py", cluster.root / "thawed")
    cluster.wait_for_lines(job, "saved", rank=0)
    cluster.wait_for_lines(job, "ports", 2)
    frozen = cluster.nodes[cluster.job(job)["nodes"][1]]
    frozen.signal(signal.SIGSTOP)
    send(stale := frozen.job_processes(), signal.SIGSTOP)
    cluster.wait_for_job(job, lambda view: view["checkpoints"], "the second attempt's checkpoint")

    # The rank finishes the very part that the first attempt's checkpoint lacks, before its agent wakes.
    (cluster.root / "thawed").touch()
    send(stale, signal.SIGCONT)
    until(lambda: matching(frozen.data, "jobs/*/attempt_1/checkpoints/ready/*"), "the stale part")
    frozen.signal(signal.SIGCONT)

    cluster.wait_for_node(frozen.name)
    until(lambda: not matching(frozen.data, "jobs/*/attempt_1"), "the stale run to be forgotten")
    assert frozen.job_processes() == []
    view = cluster.job(job)
    assert (view["state"], len(view["attempts"])) == ("running", 2)
    assert [saved["step"] for saved in view["checkpoints"]] == [1]
    old, new = (cluster.wait_for_lines(job, "ports (.*)", attempt=n)[0][1].split() for n in (1, 2))
    assert old[0] != new[0]


@pytest.mark.slow
def test_a_node_that_fails_jobs_which_pass_elsewhere_is_avoided_and_then_quarantined(cluster):
    cluster.add_node("broken", env={"LIBRARY": "missing_library"})
    script = cluster.write("train.py", "import os; __import__(os.environ.get('LIBRARY', 'json'))")
    cluster.add_node("sound")

    for turn in range(2):
        cluster.gang("nodes", "drain", "sound")
        gate = cluster.root / f"gate-{turn}"
        job = cluster.submit("sh", "-c", f"until test -e {gate}; do sleep 0.05; done; python {script}")
        cluster.wait_for_job(job, lambda view: view["state"] == "running")
        cluster.gang("nodes", "resume", "sound")
        gate.touch()
        assert [attempt["nodes"] for attempt in cluster.wait_for_end(job)["attempts"]] == [
            ["broken"],
            ["sound"],
        ]

    assert "missing_library" in cluster.wait_for_node("broken", "quarantined")["reason"]
    cluster.gang("nodes", "resume", "broken")
    cluster.wait_for_node("broken")


def test_a_failing_health_check_keeps_jobs_off_a_node_until_it_passes(cluster):
    fault = cluster.root / "fault"
    cluster.add_node("n1", "--health-check", f"! cat {fault} 2>/dev/null", "--health-interval", "0.2s")

    fault.write_text("fan 2 has stopped\n")

    assert "fan 2 has stopped" in cluster.wait_for_node("n1", "quarantined")["reason"]
    job = cluster.submit("true")
    assert cluster.job(job)["attempts"] == []
    fault.unlink()
    cluster.wait_for_end(job)


@pytest.mark.slow
def test_a_drained_node_finishes_its_jobs_unless_told_to_hand_them_over(cluster):
    cluster.add_nodes(2)
    job = cluster.start_counting()
    (first,) = cluster.job(job)["nodes"]

    cluster.gang("nodes", "drain", first)
    assert cluster.node_view(first)["state"] == "draining"
    assert first not in cluster.wait_for_end(cluster.submit("true"))["nodes"]
    assert cluster.job(job)["reason"] in (None, "running")

    cluster.gang("nodes", "drain", first, "--now")
    assert first not in cluster.wait_until_under_way(job, 2)["nodes"]
    assert cluster.node_view(first)["state"] == "drained"
