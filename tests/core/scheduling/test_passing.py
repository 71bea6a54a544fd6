"""Idle nodes are used with no --time and no --preemptible, within the queue's `pass_limit`."""

import random

import pytest
from core.scheduling.rig import HOUR, Rig

from gangrun.model.job import JobState


def teach(rig, runs, **spec):
    for _ in range(3):
        rig.submit(runs=runs, **spec)
        rig.wait(runs)


def blocked_gang(**queue):
    """A gang that waits for a job of a kind that takes ten hours, beside an idle node."""
    rig = Rig(2, queues={"default": queue})
    teach(rig, 10 * HOUR, name="long")
    teach(rig, 60, name="short")
    rig.submit(name="long", runs=10 * HOUR)
    return rig, rig.submit(2, runs=1)


def test_a_job_that_is_known_to_be_short_passes_and_a_long_one_before_it_does_not():
    rig, gang = blocked_gang()
    long, short = rig.submit(name="long"), rig.submit(name="short", runs=60)
    assert rig.nodes(short) and not rig.nodes(long)
    assert "predicted to end in time" in rig.why_text(gang)
    submitted = rig.now
    rig.wait(10 * HOUR)
    assert rig.starts(gang) == [submitted + 10 * HOUR]


def test_a_wrong_prediction_never_stops_the_job():
    rig, gang = blocked_gang()
    slow = rig.submit(name="short", runs=100 * HOUR)
    rig.wait(101 * HOUR)
    assert (rig.jobs[slow].state, len(rig.jobs[slow].attempts)) == (JobState.SUCCEEDED, 1)
    assert rig.starts(gang)


def test_with_a_limit_of_zero_nothing_passes_on_a_prediction():
    rig, _ = blocked_gang(pass_limit_s=0)
    assert not rig.nodes(rig.submit(name="short"))


def test_a_restart_of_the_server_keeps_the_history_and_does_not_renew_the_limit():
    rig, _ = blocked_gang(pass_limit_s=HOUR)
    rig.restart_server()
    assert rig.nodes(rig.submit(name="short", runs=60))
    rig.wait(HOUR)
    rig.restart_server()
    assert not rig.nodes(rig.submit(name="short"))


def test_a_job_passes_once_the_job_that_blocks_has_run_for_long_with_no_other_event():
    rig = Rig(2)
    teach(rig, 60)
    rig.submit()
    rig.submit(2)
    short = rig.submit(runs=60)
    assert not rig.nodes(short)
    rig.wait(HOUR)
    assert rig.jobs[short].state is JobState.SUCCEEDED


def test_a_stream_of_equal_jobs_does_not_keep_a_gang_waiting():
    rig = Rig(4)
    rig.submit(runs=100)
    for _ in range(200):
        rig.submit(runs=100)
        rig.wait(30)
    gang, submitted = rig.submit(4, runs=1), rig.now
    for _ in range(50):
        rig.submit(runs=100)
        rig.wait(1)
    rig.wait(100)
    assert rig.starts(gang)[0] - submitted <= 100


@pytest.mark.parametrize("seed", range(10))
def test_a_gang_starts_within_the_limit_and_one_jobs_time_however_wrong_the_predictions(seed):
    draw, limit, longest = random.Random(seed), HOUR, 3 * HOUR
    rig = Rig(4, queues={"default": {"pass_limit_s": limit}})
    teach(rig, longest, name="long")
    for name in range(40):
        teach(rig, 5, name=str(name), gpus=(2, 8)[name % 2])
    rig.submit(name="long", runs=longest)
    gang, submitted = rig.submit(4, runs=1), rig.now
    while not rig.starts(gang) and rig.now < submitted + 2 * (limit + longest):
        name = draw.randrange(40)
        rig.submit(name=str(name), gpus=(2, 8)[name % 2], runs=draw.choice([5, draw.uniform(1, longest)]))
        rig.wait(draw.expovariate(1 / 300))
        if draw.random() < 0.05:
            rig.restart_server()
    passed_at = [
        at for job in rig.jobs if int(job) > int(gang) for at in rig.starts(job) if at < rig.starts(gang)[0]
    ]
    assert passed_at and max(passed_at) <= submitted + limit
    assert rig.starts(gang)[0] <= submitted + limit + longest


def test_in_a_long_queue_a_job_on_part_of_a_node_gets_a_head_start_but_never_becomes_first():
    rig = Rig(1)
    rig.submit(runs=9 * HOUR)
    whole = []
    for _ in range(8):
        whole.append(rig.submit(runs=HOUR))
        rig.wait(HOUR)
    small = rig.submit(gpus=1, runs=HOUR)
    assert rig.why(small).ahead == whole[:2]
    assert rig.jobs[rig.submit(gpus=1, preemptible=True)].head_start_s == 0 < rig.jobs[small].head_start_s


def test_in_a_short_queue_jobs_keep_their_order():
    rig = Rig(1)
    rig.submit()
    whole = []
    for _ in range(8):
        whole.append(rig.submit())
        rig.wait(200)
    assert rig.why(rig.submit(gpus=1)).ahead == whole


def test_turns_set_a_job_back_by_a_bounded_time_in_all():
    rig = Rig(1, cooperative=True, queues={"default": {"turn_s": HOUR, "setback_s": 10 * HOUR}})
    long = rig.submit(preemptible=True, runs=100 * HOUR)
    while rig.jobs[long].state is not JobState.SUCCEEDED:
        if len(rig.cluster.jobs) < 3:
            rig.submit(runs=HOUR)
        rig.wait(HOUR / 2)
    assert rig.jobs[long].evictions and rig.now <= (100 + 15 + 4) * HOUR
