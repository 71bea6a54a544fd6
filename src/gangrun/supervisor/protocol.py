"""The commands that an agent sends to a supervisor, and the status that the supervisor sends back.

Each is one line of JSON on a Unix socket. An empty line from the supervisor says that the spool has grown.
A new agent adopts the supervisors of older releases, so fields are never renamed or removed, a new field is
`NotRequired`, and both sides ignore fields that they do not know.
"""

import json
import signal
from typing import Any, Literal, NotRequired, TypedDict, cast, get_args, get_origin, is_typeddict


class ProcessSpec(TypedDict):
    """A process for the supervisor to start."""

    name: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    rank: NotRequired[int]
    ranks: NotRequired[int]
    """How many ranks the process is or starts. A setup step has none."""
    quiet: NotRequired[bool]
    """Its output goes to its `Ending`, and not to the log."""
    holds: NotRequired[bool]
    """It runs the container."""


class Run(TypedDict):
    """Start one setup step."""

    do: Literal["run"]
    plan: ProcessSpec


class Launch(TypedDict):
    """Start the ranks and their helper processes."""

    do: Literal["launch"]
    plans: list[ProcessSpec]
    log_bytes_per_s: float | None
    warm: bool
    beacon: tuple[str, int, str] | None
    """The address, port and greeting of the liveness port."""
    stubs: NotRequired[bool]
    """The ranks' Pythons hand themselves over to a fork of the zygote. See `worker.warm.stub`."""


class Signal(TypedDict):
    """Send the stop signal to the ranks, once."""

    do: Literal["signal"]
    signal: int


class Contain(TypedDict):
    """Run all later processes in this container, once it is up."""

    do: Literal["contain"]
    name: str
    up_file: str
    runtime: str
    env: dict[str, str]


class ExecAhead(TypedDict):
    """Start shells in the container, which wait to become the ranks' processes."""

    do: Literal["exec_ahead"]
    processes: int


class Tether(TypedDict):
    """End the run when the agent disconnects."""

    do: Literal["tether"]
    off: NotRequired[bool]


class Mask(TypedDict):
    """Redact these values in all output."""

    do: Literal["mask"]
    secrets: list[str]


class Stacks(TypedDict):
    """Make each rank write its Python stack. The status answers with the same serial."""

    do: Literal["stacks"]
    serial: int


class End(TypedDict):
    """Send SIGTERM to all of the run's processes, and SIGKILL after `patience_s`."""

    do: Literal["end"]
    patience_s: float


Command = Run | Launch | Signal | Contain | ExecAhead | Tether | Mask | Stacks | End


class Tail(TypedDict):
    """The end of one process's output."""

    text: str
    traceback_at: float | None
    went_on: NotRequired[bool]
    """Some lines after the last traceback may be later output, and not part of its message."""


class ExitNote(TypedDict):
    """What a rank's own Python reported when its main thread ended."""

    status: int
    uncaught: bool
    """If false, the script exited on purpose."""
    text: str
    """The traceback of the uncaught exception, or of the one that the script was handling when it exited."""
    at: float
    gone_at: float
    killed: bool
    """The process stayed alive, and the supervisor killed it."""


class Ending(TypedDict):
    """How a process ended. Times are by the monotonic clock; `tails` and `notes` are by local rank."""

    rank: int
    ranks: int
    code: int
    """Negative for a signal."""
    at: float
    by_keeper: bool
    """The supervisor had been told to end the run."""
    oom: bool
    tails: dict[int, Tail]
    oom_is_certain: NotRequired[bool]
    """If false, `oom` only says that the kernel killed some process on the machine."""
    notes: NotRequired[dict[int, ExitNote]]


class StacksReply(TypedDict):
    """The answer to `Stacks`: for each rank, why it writes no stack, or an empty text."""

    serial: int
    remarks: dict[int, str]


class Status(TypedDict, total=False):
    """The supervisor's whole state. It is also appended to the file `status` in the run's folder."""

    launched: bool
    signalled: bool
    done: bool
    endings: dict[str, Ending]
    probed: StacksReply
    warm: bool
    """The ranks are forks of a zygote."""
    unspooled: str
    """Log frames that did not fit on a full disk, in base64."""
    pids: dict[int, tuple[int, int]]
    """By first rank: the pid of each launched process, and its number of ranks."""
    container_pid: int
    """The pid of the container's first process, once the container is up."""
    folder_deleted: bool
    """The run's folder was deleted, so the supervisor ends the run."""
    own_pid: int
    tethered: bool
    forks_ready: bool
    """Before the launch: the forks of a zygote can still be used."""
    refused: list[str]
    """Why each refused command was refused."""


_COMMANDS = {get_args(command.__annotations__["do"])[0]: command for command in get_args(Command)}


def ranks_of(plan: ProcessSpec) -> range:
    first = plan.get("rank", -1)
    return range(first, first + plan.get("ranks", 0))


def parse_command(line: bytes) -> Command:
    """Raises ValueError for a bad command. The message has no field values, because they may be secrets."""
    fields = json.loads(line)
    name = str(fields.get("do"))[:40] if isinstance(fields, dict) else None
    if name not in _COMMANDS:
        raise ValueError(f"{name!r} is not a known command")
    bad = _bad_fields(fields, _COMMANDS[name])
    if bad or (name == "signal" and not 0 < fields["signal"] < signal.NSIG):
        raise ValueError(f"the command {name!r} has no valid {', '.join(bad) or name}")
    return cast(Command, fields)


def _bad_fields(fields: dict[str, object], expected: Any) -> list[str]:
    return [
        name
        for name, kind in expected.__annotations__.items()
        if (not _matches(fields[name], kind) if name in fields else name in expected.__required_keys__)
    ]


def _matches(value: object, kind: Any) -> bool:
    if is_typeddict(kind):
        return isinstance(value, dict) and not _bad_fields(value, kind)
    if not (arguments := get_args(kind)):
        return isinstance(value, int | float if kind is float else kind)
    if (origin := get_origin(kind)) is list:
        return isinstance(value, list) and all(_matches(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(isinstance(item, arguments[1]) for item in value.values())
    if origin is tuple:
        return isinstance(value, list) and tuple(map(type, value)) == arguments
    return value in arguments if origin is Literal else any(_matches(value, choice) for choice in arguments)
