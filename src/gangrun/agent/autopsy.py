"""What a rank died of, from its exit status and the last that it printed."""

import re
import signal
from dataclasses import dataclass

from gangrun.agent.keeper_link import Ending, Tail
from gangrun.model.wire import ExitKind, RankExit

_LOST_PEER = re.compile(
    r"Connection (?:closed|reset) by (?:remote )?peer|Gloo connectFullMesh"
    r"|gloo.*(?:Read error|Write error|Socket closed|Timed out|[Cc]onnect|Broken pipe)"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|Watchdog caught collective operation timeout"
    r"|Dist(?:Network|Store)Error|Failed to recv, got 0 bytes|Rendezvous(?:Connection|Closed)Error"
    r"|Connection(?:Reset|Aborted)Error|BrokenPipeError"
    r"|XGBoostError: .*/collective/|JAX distributed service detected fatal errors|Horovod has been shut down"
    r"|errors_impl\.(?:Unavailable|Aborted)Error|Collective ops is aborted"
    r"|lost communication with a remote daemon"
)
_OWN_DESPITE_APPEARANCE = re.compile(r"EADDRINUSE|ddress already in use")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION = re.compile(r"((?:\w+\.|<locals>\.)*\w+)(?:: ?(.*))?")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_LAUNCHER_SUMMARY = re.compile(r"rank\s*: (\d+) \(local_rank: \d+\)\s+exitcode\s*: (-?\d+)")
_LAUNCHER_FAILED = re.compile(r"^.*\bfailed \(exitcode: (-?\d+)\) local_rank: ", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last)"
_FRESH_S = 120.0
"""A traceback printed longer than this before the exit was an error that the script handled."""
_FRESH_IF_KILLED_S = 20.0
"""The same for a rank that had to be killed. Had its peers died of that error, it would have been by then."""
_MOST_LINES_AFTER = 30
_DETAIL_LINES = 20
_DETAIL_CHARACTERS = 12_000
_SIGNALS_BEHIND_A_SHELL = {signal.SIGILL, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGKILL}
_SIGNALS_BEHIND_A_SHELL |= {signal.SIGSEGV, signal.SIGTERM}


@dataclass(frozen=True)
class _Raised:
    exception: str
    message: str
    text: str
    lost_peer: bool


def examine(ending: Ending, now: float) -> list[RankExit]:
    """One for each rank that the process was, or launched. `now` is by the monotonic clock."""
    if ending.ranks == 1 or ending.code == 0:
        code, tail = _behind_launcher(ending.code, ending.own_tail)
        return [_examine(ending, ending.rank + index, code, tail, now) for index in range(ending.ranks)]
    codes = {int(rank): int(code) for rank, code in _LAUNCHER_SUMMARY.findall(ending.own_tail.text)}
    exits = []
    for index in range(ending.ranks):
        rank = ending.rank + index
        code = codes.get(rank, -signal.SIGTERM)
        # The launcher ends a failed worker's siblings with SIGTERM.
        tail = ending.tails.get(index, Tail())
        exits.append(_examine(ending, rank, code, tail, now, stopped=code == -signal.SIGTERM))
    if not ending.by_keeper and all(rank_exit.kind is ExitKind.STOPPED for rank_exit in exits):
        exits[0] = _examine(ending, ending.rank, ending.code, ending.own_tail, now)
    return exits


def last_lines(text: str) -> str:
    return "\n".join(text.rstrip().split("\n")[-_DETAIL_LINES:])[-_DETAIL_CHARACTERS:]


def _behind_launcher(code: int, tail: Tail) -> tuple[int, Tail]:
    """torchrun does not tag a lone worker's lines, and follows them with a traceback of its own."""
    reports = list(_LAUNCHER_FAILED.finditer(tail.text))
    if code and reports and tail.text.rstrip().endswith("====="):
        return int(reports[-1][1]), Tail(tail.text[: reports[-1].start()], tail.traceback_at)
    return code, tail


def _examine(
    ending: Ending, rank: int, code: int, tail: Tail, now: float, *, stopped: bool = False
) -> RankExit:
    def result(kind: ExitKind, message: str, raised: _Raised | None = None) -> RankExit:
        at = tail.traceback_at if raised and tail.traceback_at else ending.at
        return RankExit(
            rank=rank,
            kind=kind,
            age_s=max(0.0, now - at),
            message=message,
            detail=raised.text[-_DETAIL_CHARACTERS:] if raised else last_lines(text),
            exception=raised.exception if raised else None,
            exit_code=1 if raised and stopped else code if code > 0 else 128 - code,
        )

    if code == 0:
        kind = ExitKind.STOPPED if ending.by_keeper else ExitKind.OK
        return RankExit(rank=rank, kind=kind, age_s=max(0.0, now - ending.at))
    text = _RANK_PREFIX.sub("", _COLOUR.sub("", tail.text))
    signum = -code if code < 0 else code - 128 if code - 128 in _SIGNALS_BEHIND_A_SHELL else None
    killed = stopped or (ending.by_keeper and signum in (signal.SIGTERM, signal.SIGKILL))
    fresh_s = _FRESH_IF_KILLED_S if killed else _FRESH_S
    fresh = tail.traceback_at is None or ending.at - tail.traceback_at < fresh_s
    raised = _last_raised(text) if fresh else None
    stopped = stopped or (ending.by_keeper and (raised is None or signum is not None))
    if raised and (signum is None or stopped or signum == signal.SIGABRT):
        return result(ExitKind.LOST_PEER if raised.lost_peer else ExitKind.ERROR, raised.message, raised)
    if stopped:
        return RankExit(rank=rank, kind=ExitKind.STOPPED)
    if signum == signal.SIGKILL and ending.oom:
        return result(ExitKind.OUT_OF_MEMORY, "killed by the kernel: out of memory (SIGKILL)")
    echo = _LOST_PEER.search(last_lines(text))
    if echo and signum in (None, signal.SIGABRT):
        return result(ExitKind.LOST_PEER, f"lost a peer: {echo[0]}")
    if signum is not None:
        return result(ExitKind.SIGNAL, f"killed by signal {signum} ({_signal_name(signum)})")
    last = text.rstrip().rpartition("\n")[2].strip()[:200]
    return result(ExitKind.ERROR, f"exited with status {code}" + (f" after printing: {last}" if last else ""))


def _signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return "real-time"


def _last_raised(text: str) -> _Raised | None:
    """The last chain of tracebacks, if the output ends with it."""
    lines = text.rstrip().split("\n")
    starts = [index for index, line in enumerate(lines) if _TRACEBACK in line]
    # Errors in destructors and at-exit hooks come after the one that matters.
    starts = [index for index in starts if not (index and lines[index - 1].startswith("Exception ignored"))]
    if not starts:
        # A syntax error in the main script has no such heading, and a very long traceback has lost it.
        starts = [index for index, line in enumerate(lines) if line.startswith('  File "')][-1:]
    if not starts:
        return None
    chain = [starts.pop()]
    while starts and any(line.startswith(_CHAINED) for line in lines[max(0, chain[0] - 3) : chain[0]]):
        chain.insert(0, starts.pop())
    ends = [end for start in chain if (end := _exception_line(lines, start)) is not None]
    if not ends or (len(lines) - ends[-1] > _MOST_LINES_AFTER and not _LOST_PEER.search(lines[ends[-1]])):
        return None
    lost = [
        bool(_LOST_PEER.search(lines[end])) and not _OWN_DESPITE_APPEARANCE.search(lines[end]) for end in ends
    ]
    # Cleaning up after an error of its own, a rank may find its peers gone. It is still the cause.
    chosen = next((end for end, echo in zip(ends[::-1], lost[::-1], strict=True) if not echo), ends[-1])
    name = lines[chosen].partition(":")[0].rpartition(".")[2]
    return _Raised(name, lines[chosen].strip()[:500], "\n".join(lines[chain[0] :]), lost[0])


def _exception_line(lines: list[str], start: int) -> int | None:
    unindented = (index for index in range(start + 1, len(lines)) if lines[index][:1].isalpha())
    return next((index for index in unindented if _EXCEPTION.fullmatch(lines[index].rstrip())), None)
