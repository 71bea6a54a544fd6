"""Reading what a rank died of."""

import pytest

from gangrun.agent.autopsy import examine
from gangrun.agent.keeper_link import Ending, Tail
from gangrun.model.wire import ExitKind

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


def exit_of(text, code, *, ago_s=0.0, by_keeper=False):
    tails = {-1: Tail(text, traceback_at=1000 - ago_s)}
    ending = Ending(rank=0, ranks=1, code=code, at=1000, by_keeper=by_keeper, oom=False, tails=tails)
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
