from support.bench import Bench

from gangrun.core import events
from gangrun.core.retries import MOST_INTERRUPTIONS
from gangrun.model import wire
from gangrun.model.files import CheckpointPart
from gangrun.model.job import Cause, CauseKind, JobState
from gangrun.model.wire import ExitKind, RunPhase


def attempts_until_given_up(run_attempt, most=10, **spec):
    bench = Bench(2)
    job = bench.submit(2, **spec)
    while not job.state.final and len(job.attempts) <= most:
        bench.start()
        run_attempt(bench)
    return len(job.attempts) if job.state is JobState.FAILED else None


def failing(after_s=0.0, step=lambda bench: None, **error):
    def run_attempt(bench):
        if (saved := step(bench)) is not None:
            bench.checkpoint(saved)
        bench.wait(after_s)
        bench.fail(**error)

    return run_attempt


def test_retries_count_failures_since_the_last_progress():
    assert attempts_until_given_up(failing(), retries=2) == 3
    assert attempts_until_given_up(failing(step=lambda bench: bench.attempt.number), retries=1) is None


def test_ten_minutes_of_running_count_as_progress():
    assert attempts_until_given_up(failing(after_s=599), retries=1) == 2
    assert attempts_until_given_up(failing(after_s=601), retries=1) is None


def test_saving_the_same_step_again_is_no_progress():
    assert attempts_until_given_up(failing(step=lambda bench: 0), retries=2) == 3


def test_time_spent_hanging_is_no_progress():
    def hang(bench):
        bench.wait(900)
        for stacks in (None, []):
            for name in bench.attempt.nodes:
                bench.say(name, stall=wire.Stall(900, False), stacks=stacks)
        for rank in range(2):
            bench.exit(rank, ExitKind.STOPPED)

    assert attempts_until_given_up(hang, retries=1, hang_timeout_s=900) == 2


def test_a_plain_bug_is_not_retried_to_the_end_of_the_budget():
    assert attempts_until_given_up(failing(message="NameError: x", exception="NameError")) == 1
    assert attempts_until_given_up(failing(message="KeyError: 1", exception="KeyError")) == 2


def test_a_bug_that_strikes_long_after_the_same_checkpoint_is_not_retried_for_ever():
    def first_attempt_only(bench):
        return 100 if bench.attempt.number == 1 else None

    bug = failing(after_s=3600, step=first_attempt_only, message="KeyError: 1", exception="KeyError")
    assert attempts_until_given_up(bug) == 2


def test_lost_nodes_have_a_budget_of_their_own():
    def lose_a_node(bench):
        bench.connect(bench.attempt.nodes[1])
        bench.exit(0, ExitKind.STOPPED)

    assert attempts_until_given_up(lose_a_node, most=100, retries=0) == MOST_INTERRUPTIONS + 1


def test_a_node_that_keeps_failing_to_prepare_is_left_for_a_spare():
    bench = Bench(2)
    bench.submit(1)
    (bad,) = bench.attempt.nodes
    for _ in range(2):
        bench.say(bad, RunPhase.DELIVERED, trouble=Cause(kind=CauseKind.NODE, node=bad, message="read-only"))
    assert bench.attempt.nodes != [bad]


def test_saves_at_different_steps_while_a_broken_gang_is_killed_do_not_end_the_job():
    bench = Bench(3)
    bench.submit(3)
    bench.start()
    attempt = bench.attempt
    bench.exit(0, ExitKind.SIGNAL, message="killed by SIGSEGV")
    for rank in (1, 2):
        bench.say(attempt.nodes[rank], RunPhase.DELIVERED, parts=[CheckpointPart(1, 10 + rank, rank, [])])
    assert (attempt.cause.kind, bench.attempt.number) == (CauseKind.SIGNAL, 2)


def test_a_resumed_job_keeps_the_checkpoint_that_another_waits_to_start_from():
    bench = Bench(1)
    source = bench.submit(1, retries=0, keep_checkpoints=1)
    bench.start()
    bench.checkpoint(1)
    bench.fail()
    borrowed = source.resume_point.id
    bench.submit(2, {source.id: [source]}, resume_from=source.id)
    bench.handle(events.Revive(source))
    bench.job = bench.core.cluster.jobs[source.id]
    bench.start()
    bench.checkpoint(2)
    assert borrowed in bench.prunes[-1].keep
