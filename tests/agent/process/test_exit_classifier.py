"""Reading what a rank died of."""

import pytest

from gangrun.agent.process.exit_classifier import examine
from gangrun.agent.process.supervisor_client import ProcessExit
from gangrun.model.agent_protocol import ExitKind
from gangrun.supervisor.protocol import Tail

RAISED = 'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\n{}\n'
LAUNCHER = """\
E1225 11:27:29.729000 8478 api.py:1002] failed (exitcode: {0}) local_rank: 0 (pid: 8529) of binary: python
Traceback (most recent call last):
  File "torch/distributed/launcher/api.py", line 383, in launch_agent
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
  rank      : 0 (local_rank: 0)
  exitcode  : {0} (pid: 8529)
============================================================
"""


def exit_of(text, code, *, ago_s=0.0, by_keeper=False, went_on=True, oom=False):
    tails = {-1: Tail(text=text, traceback_at=1000 - ago_s, went_on=went_on)}
    ending = ProcessExit(rank=0, ranks=1, code=code, at=1000, by_keeper=by_keeper, oom=oom, tails=tails)
    (rank_exit,) = examine(ending, 1000)
    return rank_exit


@pytest.mark.parametrize(
    ("printed", "code", "kind", "message"),
    [
        (RAISED.format("KeyError: 'label'"), 1, ExitKind.ERROR, "KeyError: 'label'"),
        (RAISED.format("RuntimeError: Connection closed by peer"), 1, ExitKind.LOST_PEER, "by peer"),
        ("step 7\n", -11, ExitKind.SIGNAL, "SIGSEGV"),
    ],
)
def test_a_lone_worker_under_torchrun_speaks_for_itself(printed, code, kind, message):
    rank_exit = exit_of(printed + LAUNCHER.format(code), 1)

    assert rank_exit.kind is kind
    assert message in rank_exit.message


@pytest.mark.parametrize(("ago_s", "kind"), [(5, ExitKind.ERROR), (60, ExitKind.STOPPED)])
def test_a_rank_that_lived_on_after_a_traceback_is_not_blamed_when_its_gang_is_killed(ago_s, kind):
    assert exit_of(RAISED.format("ValueError: bad sample"), -15, ago_s=ago_s, by_keeper=True).kind is kind


HYDRA = "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
RICH = """\
╭──── Traceback (most recent call last) ────╮
│ /code/train.py:3 in f                     │
│ ❱  3 │   raise                            │
╰───────────────────────────────────────────╯
{}
"""
RICH_MEMBER = "\n\n╭─ Sub-exception #1 ─╮\n│ KeyError: 'k'      │\n╰────────────────────╯"
LOGURU = """\
2026-01-01 10:00:00.029 | ERROR    | __main__:<module>:12 - An error has been caught
Traceback (most recent call last):

> File "/code/train.py", line 12, in <module>
    fit(model)
    └ <function fit at 0x7f1173955620>

ValueError: bad shape
Expected: 3
"""
GROUP = """\
  + Exception Group Traceback (most recent call last):
  |   File "/code/train.py", line 6, in g
  | ExceptionGroup: two failed (2 sub-exceptions)
  +-+---------------- 1 ----------------
    | Traceback (most recent call last):
    |   File "/code/train.py", line 2, in load
    | KeyError: 'k'
    +---------------- 2 ----------------
    | ValueError: a
b
    +------------------------------------
"""


@pytest.mark.parametrize(
    ("printed", "message"),
    [
        (RAISED.format("ValueError: bad config" + "\nkey: value" * 100) + HYDRA, "ValueError: bad config"),
        (
            RAISED.format("RuntimeError: In Net:\n\tMissing key\na note") + HYDRA,
            "RuntimeError: In Net: Missing key",
        ),
        (RAISED.format("KeyError: 'a'") + CAUSED + RAISED.format("a.b.Error: no"), "a.b.Error: no"),
        (RAISED.format("_pickle.UnpicklingError: bad\nHint: look"), "_pickle.UnpicklingError: bad"),
        (RICH.format("KeyError: 'a'") + CAUSED + RICH.format("ValueError: b\nc"), "ValueError: b"),
        (
            RICH.format("ExceptionGroup: g (1 sub-exception)" + RICH_MEMBER),
            "ExceptionGroup: g (1 sub-exception): KeyError: 'k'",
        ),
        (LOGURU, "ValueError: bad shape"),
        (GROUP, "ExceptionGroup: two failed (2 sub-exceptions): KeyError: 'k'"),
        ("Could not find 'db/x'\n" + HYDRA, "exited with status 1 after printing: Could not find 'db/x'"),
    ],
)
def test_the_exception_is_found_however_it_is_printed(printed, message):
    assert exit_of(printed, 1).message == message


@pytest.mark.parametrize(
    ("path", "error", "kind", "guess"),
    [
        ("/lib/http/client.py", "ConnectionResetError: Connection reset by peer", ExitKind.ERROR, False),
        ("/lib/multiprocessing/connection.py", "BrokenPipeError: Broken pipe", ExitKind.ERROR, False),
        ("/code/train.py", "ConnectionResetError: Connection reset by peer", ExitKind.LOST_PEER, True),
        (
            "/lib/torch/distributed/c10d.py",
            "RuntimeError: Connection reset by peer",
            ExitKind.LOST_PEER,
            False,
        ),
    ],
)
def test_a_broken_connection_is_a_lost_peer_only_where_it_may_have_led_to_one(path, error, kind, guess):
    rank_exit = exit_of(RAISED.replace("train.py", path).format(error), 1)

    assert (rank_exit.kind, rank_exit.guess) == (kind, guess)


@pytest.mark.parametrize(
    ("printed", "ago_s", "went_on", "warns"),
    [
        (RAISED.format("KeyError: 'a'"), 1, False, True),
        (RAISED.format("RuntimeError: CUDA error\nCompile with a flag"), 1, False, True),
        (RAISED.format("KeyError: 'a'") + "Training failed\n", 1, True, True),
        (RAISED.format("KeyError: 'a'") + "loss 0.3\n", 1, True, False),
        (RAISED.format("KeyError: 'a'") + "INFO:root:saved\n", 1, False, False),
        (RAISED.format("KeyError: 'a'"), 600, False, False),
        ("Exception ignored in: <function f>\n" + RAISED.format("KeyError: 'a'"), 0, False, False),
    ],
)
def test_a_success_names_a_traceback_only_if_nothing_was_done_after_it(printed, ago_s, went_on, warns):
    rank_exit = exit_of(printed, 0, ago_s=ago_s, went_on=went_on)

    assert (rank_exit.kind, rank_exit.exception is not None) == (ExitKind.OK, warns)


def test_out_of_memory_by_the_machines_counter_alone_is_a_guess():
    rank_exit = exit_of("", -9, oom=True)

    assert (rank_exit.kind, rank_exit.guess) == (ExitKind.OUT_OF_MEMORY, True)
    assert rank_exit.message.startswith("probably")


@pytest.mark.parametrize(
    ("error", "guess"), [("KeyError: 'k'", False), ("OSError: Connection closed by peer", True)]
)
def test_a_hidden_failure_that_is_a_lost_connection_is_marked_as_unclear(error, guess):
    rank_exit = exit_of(RAISED.format(error), 0)

    assert (rank_exit.kind, rank_exit.message, rank_exit.guess) == (ExitKind.OK, error, guess)
