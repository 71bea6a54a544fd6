"""The scheduler's promises, kept by a real server and agents."""

import re
import sys
from datetime import UTC, datetime, timedelta

import pytest
from support.waiting import until

WHOLE_NODE = ("--cpus", 4)
ADVISES_AFTER_ANY_WAIT = """
import runpy
from unittest import mock
with mock.patch("gangrun.core.scheduling.forecast._WORTH_SAYING_S", 0):
    runpy.run_module("gangrun", run_name="__main__")
"""


def started_at(view):
    return view["attempts"][0]["started_at"]


def wait_until_running(cluster, job):
    return cluster.wait_for_job(job, lambda view: view["state"] == "running", "its start")


def gated(gate):
    return ("sh", "-c", f"until test -e {gate}; do sleep 0.05; done")


@pytest.mark.parametrize(
    "small",
    [(), ("--time", "20s", "--grace", "0s"), ("--preemptible",)],
    ids=["no limits", "with limits", "preemptible"],
)
@pytest.mark.slow
def test_a_gang_starts_under_an_endless_stream_of_small_jobs(trio, small):
    """The bound: it waits for the jobs that were running, and for those that fit before they were due."""
    stream = trio.submit(
        *WHOLE_NODE, *small, "--array", "0-999", "sh", "-c", "sleep 0.$((GANG_ARRAY_INDEX % 7 + 3))"
    )
    until(lambda: trio.get("/v1/jobs", array=stream, state=["succeeded"]), "the stream to flow")

    gang = trio.wait_for_end(trio.submit("-N", 3, *WHOLE_NODE, "true", env={"GANG_USER": "another"}))

    members = trio.get("/v1/jobs", array=stream)
    assert sum(member["state"] == "queued" for member in members) > 900
    trio.gang("cancel", "--now", stream)
    assert len(gang["attempts"]) == 1


@pytest.mark.slow
def test_small_jobs_use_the_gaps_in_a_reservation_without_delaying_it(cluster, tmp_path):
    cluster.add_nodes(3)  # With no history, so that no job passes on a prediction.
    blocker = cluster.submit(*WHOLE_NODE, "--time", "1h", *gated(tmp_path / "blocker"))
    wait_until_running(cluster, blocker)
    gang = cluster.submit("-N", 3, *WHOLE_NODE, "true")

    open_ended = cluster.submit(*WHOLE_NODE, "true")
    cluster.wait_for_end(cluster.submit(*WHOLE_NODE, "--time", "5m", "true"))
    loan = cluster.start_counting(*WHOLE_NODE, "--preemptible")

    assert cluster.job(open_ended)["attempts"] == []
    assert "--preemptible" in cluster.gang("why", open_ended).stdout
    why = cluster.json("why", gang)
    assert len(why["reserved"]) == 3
    assert why["expected_start"] is not None

    (tmp_path / "blocker").touch()

    assert started_at(cluster.wait_for_end(gang)) < started_at(cluster.wait_for_end(open_ended))
    assert cluster.wait_until_under_way(loan, 2)["resumed_step"] is not None
    cluster.finish(loan)


@pytest.mark.slow
def test_a_job_that_is_known_to_be_short_passes_a_gang_and_waiting_jobs_show_their_start(cluster, tmp_path):
    cluster.add_nodes(2)
    cluster.gang("run", *WHOLE_NODE, "--name", "short", "--array", "0-2", "true")
    blocker = cluster.submit(*WHOLE_NODE, "--time", "1h", *gated(tmp_path / "never"))
    wait_until_running(cluster, blocker)
    gang = cluster.submit("-N", 2, *WHOLE_NODE, "true")

    cluster.wait_for_end(cluster.submit(*WHOLE_NODE, "--name", "short", "true"))

    assert cluster.job(gang)["attempts"] == []
    until(lambda: re.search(r"Expected start: (within|in) ", cluster.gang("why", gang).stdout), "a range")
    assert re.search(r"starts (within|in) ", cluster.gang("ps").stdout)


@pytest.mark.slow
def test_a_job_that_saves_reads_in_its_log_what_preemptible_would_have_saved(cluster, tmp_path):
    cluster.server.kill()
    cluster.server.argv[:1] = [sys.executable, "-c", ADVISES_AFTER_ANY_WAIT]
    cluster.start_server()
    cluster.add_nodes(2)
    wait_until_running(cluster, cluster.submit(*WHOLE_NODE, *gated(tmp_path / "gate")))
    cluster.submit("-N", 2, *WHOLE_NODE, "true")
    job = cluster.start_counting(*WHOLE_NODE, save_every=10, wait=False)
    until(lambda: "no job of the queue has ended" in cluster.gang("why", job).stdout, "a forecast")

    (tmp_path / "gate").touch()

    cluster.wait_for_job(job, lambda view: view["checkpoints"], "a checkpoint")
    cluster.finish(job)
    assert cluster.gang("logs", job).stderr.count("With --preemptible it could have started up to") == 1


@pytest.mark.slow
def test_nodes_added_one_by_one_start_nothing_until_one_whole_gang_fits(cluster):
    array = cluster.submit("-N", 4, *WHOLE_NODE, "--array", "0-9", "sleep", 600)

    def launched():
        return [job for job in cluster.get("/v1/jobs", array=array) if job["attempt"]]

    for _ in range(3):
        cluster.add_nodes(1)
        assert launched() == []
    cluster.add_nodes(1)

    wait_until_running(cluster, f"{array}.0")
    cluster.add_nodes(1)
    assert [len(job["nodes"]) for job in launched()] == [4]


def test_a_job_that_is_not_preemptible_is_never_evicted(trio):
    job = trio.start_counting("-N", 3, *WHOLE_NODE)

    urgent = trio.submit(*WHOLE_NODE, "--priority", 1000, "true")

    assert trio.job(urgent)["attempts"] == []
    assert len(trio.finish(job)["attempts"]) == 1
    trio.wait_for_end(urgent)


def test_an_elastic_job_shrinks_for_urgent_work_instead_of_stopping(trio, tmp_path):
    job = trio.start_counting("-N", "1:3", *WHOLE_NODE, "--preemptible")

    urgent = trio.submit(*WHOLE_NODE, "--priority", 5, *gated(tmp_path / "urgent"))

    assert trio.wait_until_under_way(job, 2)["world_size"] == 2
    wait_until_running(trio, urgent)


@pytest.mark.slow
def test_a_preemptible_job_saves_and_stops_when_its_window_closes(trio):
    now = datetime.now(UTC)
    window = f"{now - timedelta(hours=1):%H:%M}-{now + timedelta(seconds=80):%H:%M} UTC"

    job = trio.start_counting("-N", 2, "--preemptible", "--grace", "5s", "--window", window)

    view = trio.wait_for_job(job, lambda view: view["attempts"][0]["ended_at"], "the window to close")
    assert (view["state"], len(view["checkpoints"])) == ("queued", 1)
    assert "window" in view["reason"]
    assert trio.json("why", job)["expected_start"] > (now + timedelta(hours=22)).timestamp()


def test_one_command_has_a_running_job_give_way_now_and_carry_on_in_a_window(trio):
    job = trio.start_counting("-N", 3, *WHOLE_NODE)
    urgent = trio.submit(*WHOLE_NODE, "true")
    opens = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(hours=5)
    assert trio.gang("suspend", job, "--window", "tonight", check=False).returncode != 0

    trio.gang("suspend", job, "--window", f"{opens:%H:%M}-{opens + timedelta(hours=1):%H:%M} UTC")

    trio.wait_for_end(urgent)
    assert trio.json("why", job)["expected_start"] == opens.timestamp()
    trio.gang("suspend", job, "--window", "Mon-Sun")
    assert trio.wait_until_under_way(job, 2)["resumed_step"] is not None


def test_a_sweep_keeps_to_its_limit_and_what_comes_after_waits_for_all_of_it(trio):
    sweep = trio.submit("--array", "0-5%2", "sh", "-c", "echo $GANG_ARRAY_INDEX; sleep 0.3")

    summary = trio.wait_for_end(trio.submit("--after", sweep, "true"))

    attempts = [trio.job(f"{sweep}.{index}")["attempts"][0] for index in range(6)]
    assert [trio.texts(f"{sweep}.{index}") for index in range(6)] == [[str(index)] for index in range(6)]
    overlaps = [sum(b["started_at"] <= a["started_at"] < b["ended_at"] for b in attempts) for a in attempts]
    assert max(overlaps) == 2
    assert started_at(summary) >= max(attempt["ended_at"] for attempt in attempts)


@pytest.mark.slow
def test_policy_changes_take_effect_without_a_restart_and_survive_one(cluster):
    cluster.add_nodes(2)
    cluster.gang("policy", "set", "queues.default.max_nodes", 1)
    assert "at most 1" in cluster.gang("run", "-N", 2, "true", check=False).stderr

    cluster.server.kill()
    cluster.start_server()

    assert cluster.gang("run", "-N", 2, "true", check=False).returncode != 0
    cluster.gang("policy", "set", "queues.default.max_nodes", 2)
    cluster.gang("run", "-N", 2, "true")
