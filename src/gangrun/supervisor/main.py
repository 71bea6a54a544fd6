"""The supervisor's main loop. It takes commands from the connected agent, and keeps running without one.

`protocol` defines the commands and the status.
"""

import binascii
import ctypes
import json
import os
import selectors
import signal
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from typing import NoReturn

from gangrun.supervisor.children import CANNOT_RUN, Child
from gangrun.supervisor.exec_server import ExecServer
from gangrun.supervisor.exec_target import RUNTIME_TIMEOUT_S, ContainerTarget, ExecTarget
from gangrun.supervisor.exit_notes import ExitNotes
from gangrun.supervisor.liveness_port import LivenessPort
from gangrun.supervisor.log_capture import Spool, Stream
from gangrun.supervisor.log_demux import TaggedStream
from gangrun.supervisor.oom import OomWatch
from gangrun.supervisor.preforked import PreforkedRanks
from gangrun.supervisor.process_tree import (
    STACK_SIGNAL,
    Process,
    ProcessTree,
    folder_is_deleted,
    look_up,
    pids_from,
)
from gangrun.supervisor.protocol import (
    Command,
    Launch,
    ProcessSpec,
    StacksReply,
    Status,
    parse_command,
    ranks_of,
)
from gangrun.supervisor.secret_redaction import Redactor
from gangrun.supervisor.shared_memory import CLEANER_GRACE_S, SharedMemorySegments, is_torch_cleaner

_PR_SET_CHILD_SUBREAPER = 36
_LEFTOVER_GRACE_S = 2.0
_POLL_S = 0.05
_SAMPLE_S = 1.0
_SAMPLING_SHARE = 0.005
"""The most time to spend on sampling. A job with very many processes or segments is sampled less often."""
_NOTIFY_EVERY_S = 0.2
"""How often the agent is told of new output. Once a line would wake it and the server at every step."""
_READ_BYTES = 1 << 16
_prctl = ctypes.CDLL(None).prctl


class Supervisor:
    """Starts, watches and kills the processes of one run."""

    def __init__(self, listener: socket.socket) -> None:
        self._selector = selectors.DefaultSelector()
        self._spool = Spool("spool")
        self._oom = OomWatch()
        self._segments = SharedMemorySegments()
        self._recent_pids: deque[set[int]] = deque([set()], maxlen=3)
        self._sample_at = time.monotonic() + _SAMPLE_S
        self._folder_deleted = False
        self._torch_cleaners: list[Process] = []
        self._notes = ExitNotes(self._selector, self._spool, self._ranks_by_pid)
        self._children: dict[str, Child] = {}
        self._streams: dict[int, Stream | TaggedStream] = {}
        self._exec_server = ExecServer(self._selector, self._spawn)
        self._forks = PreforkedRanks()
        self._liveness = LivenessPort(rank_pids=self._ranks_by_pid)
        self._target = ExecTarget()
        self._signal_due: int | None = None
        self._launched = self._stubs = False
        self._signalled: list[Process] | None = None
        self._kill_at: float | None = None
        self._told_to_end = False
        self._ends_with_agent = False
        self._stacks_reply = StacksReply(serial=0, remarks={})
        self._refused: list[str] = []
        self._done = False
        self._changed = True
        self._saved = b""
        self._output_pending, self._notify_at = False, 0.0

        self._agent: socket.socket | None = None
        self._inbox, self._outbox = b"", b""
        self._listener = listener
        self._selector.register(listener, selectors.EVENT_READ, self._accept)
        self._wakeups, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(self._wakeups, selectors.EVENT_READ, lambda _: os.read(self._wakeups, 4096))

    def run(self) -> None:
        while True:
            for key, _ in self._selector.select(self._timeout()):
                if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have closed it
                    key.data(key.fd)
            childless = self._reap()
            self._poll(childless)
            self._flush_output()
            saved = self._publish() if self._changed or self._done else False
            self._send()
            # With a full disk, stay until an agent has the status.
            told = not self._outbox and (self._agent is not None or self._folder_deleted)
            if self._done and (saved or told):
                self._liveness.say_farewell()
                if self._torch_cleaners:
                    _exit_after(self._torch_cleaners, CLEANER_GRACE_S)
                if not childless:
                    if self._agent:  # The agent may wait for the container's removal, so stay connected.
                        os.dup2(self._agent.fileno(), 0)
                    _exit_after(ProcessTree().descendants(os.getpid()), RUNTIME_TIMEOUT_S)
                return

    def _flush_output(self) -> None:
        self._output_pending |= self._spool.flush()
        if self._output_pending and time.monotonic() >= self._notify_at:
            self._output_pending, self._notify_at = False, time.monotonic() + _NOTIFY_EVERY_S
            self._outbox += b"\n"

    def _timeout(self) -> float:
        if self._done:
            return 1.0
        if self._target.is_being_removed:
            return _POLL_S / 10
        if self._kill_at is not None or self._outbox or self._ranks_ended() or self._target.starting:
            return _POLL_S
        due = [stream.due_at - time.monotonic() for stream in self._streams.values() if stream.due_at]
        if self._output_pending:
            due.append(self._notify_at - time.monotonic())
        if self._notes.waiting:
            due.append(_NOTIFY_EVERY_S)
        return max(0.0, min([_SAMPLE_S, *due]))

    def _ranks_ended(self) -> bool:
        ranks = (child for child in self._children.values() if child.ranks)
        return self._launched and all(child.ending for child in ranks)

    def _poll(self, childless: bool) -> None:
        now = time.monotonic()
        if now >= self._sample_at:
            self._sample()
        had_container = self._target.container_pid
        self._changed |= self._target.poll()
        if self._target.container_pid > 0 and not had_container:
            self._oom.watch_container(self._target.container_pid)
        # After a stop signal, the grace period decides how long a rank may take.
        self._notes.poll(may_kill=self._signal_due is None)
        self._signal_if_due()
        for stream in self._streams.values():
            if stream.due_at is not None and now >= stream.due_at:
                stream.flush(ended=False)
        if self._ends_with_agent and self._agent is None:
            self._begin_killing(_LEFTOVER_GRACE_S, childless)
        # The stop signal may have killed a shell whose program is still saving.
        if (
            self._kill_at is None
            and self._ranks_ended()
            and not any(p.alive() for p in self._signalled or ())
        ):
            self._begin_killing(_LEFTOVER_GRACE_S, childless)
        if self._kill_at is None or self._done:
            return
        only_helpers_are_left = (
            childless or self._target.is_being_removed or self._only_torch_cleaners_are_left()
        )
        if only_helpers_are_left and self._target.is_empty():
            self._release_shared_memory()
            for descriptor, stream in list(self._streams.items()):
                self._drain(descriptor)
                stream.flush()
            self._done = True
        else:
            self._target.kill_remaining(now - self._kill_at)

    def _sample(self) -> None:
        began = time.process_time()
        launched = self._ranks_by_pid()
        self._recent_pids.append(pids_from([os.getpid(), *(launched if self._target.container_pid else ())]))
        self._oom.sample()
        self._segments.sample(self._pids())
        if not self._folder_deleted and folder_is_deleted(os.getpid()):
            # No agent could ever find this run again.
            self._folder_deleted = self._told_to_end = self._changed = True
            self._begin_killing(0)
        self._sample_at = time.monotonic() + max(_SAMPLE_S, (time.process_time() - began) / _SAMPLING_SHARE)

    def _pids(self) -> set[int]:
        """The job's processes of the last few seconds."""
        return set().union(*self._recent_pids)

    def _ranks_by_pid(self) -> dict[int, range]:
        """Also called on the thread of the liveness port."""
        running = (child for child in list(self._children.values()) if child.ending is None)
        return {pid: range(c.rank, c.rank + c.ranks) for c in running if (pid := self._pid_of(c))}

    def _only_torch_cleaners_are_left(self) -> bool:
        """torch's cleaners wait 2 s before they exit, and the next attempt need not wait for them."""
        if isinstance(self._target, ContainerTarget) or not all(c.ending for c in self._children.values()):
            return False
        # A quick look first, because a `ProcessTree` reads every process on the machine.
        if any(
            (p := look_up(pid)) and not is_torch_cleaner(p)
            for pid in pids_from([os.getpid()]) - {os.getpid()}
        ):
            return False
        left = self._target.processes(ProcessTree())
        self._torch_cleaners = left if all(map(is_torch_cleaner, left)) else []
        return bool(self._torch_cleaners)

    def _release_shared_memory(self) -> None:
        self._segments.sample(self._pids())
        self._segments.release()
        if self._torch_cleaners and not self._segments.torch_may_have_more():
            for process in self._torch_cleaners:
                process.send(signal.SIGKILL)

    def _begin_killing(self, patience_s: float, childless: bool = False) -> None:
        self._exec_server.close()
        self._target.close_waiting()
        self._forks.stop_serving()
        self._notes.run_is_ending()
        deadline = time.monotonic() + patience_s
        if self._kill_at is None and patience_s and not childless:
            for process in self._target.processes(ProcessTree()):
                if not (process.is_stub or self._target.spares(process)):
                    process.send(signal.SIGTERM)
        self._kill_at = min(deadline, self._kill_at or deadline)

    def _reap(self) -> bool:
        """Returns whether no descendant is left. As a subreaper, the supervisor inherits every orphan."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return True
            if pid == 0:
                return False
            self._recent_pids[-1].add(pid)
            for child in self._children.values():
                if child.pid == pid and child.ending is None:
                    self._record_end(child, os.waitstatus_to_exitcode(status))
            self._exec_server.reaped(pid, os.waitstatus_to_exitcode(status))

    def _record_end(self, child: Child, code: int) -> None:
        for descriptor, stream in child.streams.items():
            if self._streams.get(descriptor) is stream:
                self._drain(descriptor)
        notes = self._notes.of_ranks(range(child.rank, child.rank + child.ranks))
        child.has_stubs = self._stubs
        child.record_end(code, by_keeper=self._told_to_end, oom=self._oom, pids=self._pids(), notes=notes)
        self._target.ended(child.name)
        self._changed = True

    def _drain(self, descriptor: int) -> None:
        # Bounded, because a descendant that is still alive may print without end.
        for _ in range(32):
            if not self._read_output(descriptor):
                return

    def _read_output(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return False
        if data:
            self._streams[descriptor].feed(data)
        else:
            self._streams.pop(descriptor).flush()
            self._selector.unregister(descriptor)
            os.close(descriptor)
        return bool(data)

    def _handle_command(self, command: Command) -> None:
        """A command that comes twice, or after the run has begun to end, does nothing."""
        self._changed = True
        match command["do"]:
            case "run" if self._kill_at is None:
                self._spawn(command["plan"])
            case "launch" if self._kill_at is None and not self._launched:
                self._launch(command)
            case "signal" if self._signalled is None:
                self._signal_due = command["signal"]
                self._signal_if_due()
            case "contain" if not isinstance(self._target, ContainerTarget):
                # What a runtime leaves running is not the job's, and may serve other containers.
                _prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
                self._target = ContainerTarget(command)
            case "exec_ahead" if self._kill_at is None and not self._launched:
                self._target.exec_ahead(command["processes"])
            case "tether":
                self._ends_with_agent = not command.get("off")
                if not self._ends_with_agent:  # What happened until now belongs to the attempt before.
                    self._oom.forget()
                    self._segments = SharedMemorySegments()
            case "mask":
                self._spool.mask = Redactor(command["secrets"])
            case "stacks":
                self._ask_for_stacks(command["serial"])
            case "end":
                self._reap()  # so that earlier exits are not counted as killed by the supervisor
                self._told_to_end = True
                self._begin_killing(command["patience_s"])

    def _launch(self, command: Launch) -> None:
        self._launched, plans = True, command["plans"]
        self._exec_server.open(plans, self._target)
        self._notes.open(plans[0]["env"])
        for plan in plans:
            if rate := command["log_bytes_per_s"]:
                self._spool.limit(ranks_of(plan), rate)
            self._spawn(plan, self._forks if command["warm"] and ranks_of(plan) else None)
        self._forks.close()
        self._target.close_waiting()
        self._stubs = command.get("stubs", False)
        if not self._stubs:
            self._forks.stop_serving()
        if command["beacon"]:
            self._liveness.open(*command["beacon"])

    def _signal_if_due(self) -> None:
        if self._signal_due is None or self._signalled is not None or self._target.starting:
            return
        with suppress(OSError), open("stopping", "wb"):
            pass  # tells MPI's rank wrappers that the coming exits are not failures
        targets = [process for _, process in self._trainers()]
        launched = filter(None, map(look_up, self._ranks_by_pid()))
        # For `#SBATCH --signal=B:...`, the step server passes the signal on to the batch script alone.
        targets = [process for process in launched if process.variable("GANG_SIGNAL_SCRIPT")] or targets
        self._signalled = [process for process in targets if process.send(self._signal_due)]
        self._changed = True

    def _spawn(self, plan: ProcessSpec, forks: PreforkedRanks | None = None) -> Child:
        child = Child(plan, self._spool, self._target.start(plan, forks))
        self._children[child.name] = child
        for descriptor, stream in child.streams.items():
            self._streams[descriptor] = stream
            self._selector.register(descriptor, selectors.EVENT_READ, self._read_output)
        if child.pid is None:
            self._record_end(child, CANNOT_RUN)
        return child

    def _trainers(self) -> list[tuple[Child, Process]]:
        tree = ProcessTree()
        return [
            (child, process)
            for child in self._children.values()
            if child.ending is None and (pid := self._pid_of(child))
            for process in tree.trainers(pid)
        ]

    def _pid_of(self, child: Child) -> int | None:
        return self._target.pid_of(child.name, child.pid) if child.ranks else None

    def _ask_for_stacks(self, serial: int) -> None:
        remarks = {}
        for child, process in self._trainers():
            claimed = process.claimed_rank()
            rank = int(claimed) if child.ranks > 1 and claimed.isdecimal() else child.rank
            if process.is_frozen:
                remarks[rank] = "frozen (stopped by a signal or a debugger)"
            elif not (process.catches(STACK_SIGNAL) and process.send(STACK_SIGNAL)):
                remarks[rank] = "in a program that gives no Python stack"
            else:
                remarks[rank] = ""
        self._stacks_reply = {"serial": serial, "remarks": remarks}

    def _publish(self) -> bool:
        """Returns whether the status is on disk."""
        unspooled = self._spool.unwritten() if self._done else b""
        status: Status = {
            "launched": self._launched,
            "signalled": bool(self._signalled),
            "done": self._done,
            "endings": {name: child.ending for name, child in self._children.items() if child.ending},
            "probed": self._stacks_reply,
            "warm": self._stubs
            or (self._launched and all(c.warm for c in self._children.values() if c.ranks)),
            "unspooled": binascii.b2a_base64(unspooled, newline=False).decode(),
            "pids": {c.rank: (pid, c.ranks) for c in self._children.values() if (pid := self._pid_of(c))},
            "container_pid": self._target.container_pid,
            "folder_deleted": self._folder_deleted,
            "own_pid": os.getpid(),
            "tethered": self._ends_with_agent,
            "forks_ready": not self._launched and self._forks.are_ready(),
            "refused": self._refused,
        }
        line = json.dumps(status).encode() + b"\n"
        if self._changed or not self._outbox:
            self._outbox += line
        self._changed = False
        return self._save(line) if self._children or self._done else False

    def _save(self, line: bytes) -> bool:
        """Appends the status; the last whole line counts. Replacing the file would make ext4 flush it."""
        if line != self._saved:
            try:
                with open("status", "ab") as file:
                    file.write(b"\n" + line)  # a full disk may have cut the last one short
            except OSError:
                return False
            self._saved = line
        return True

    def _accept(self, _: int) -> None:
        self._drop_agent()
        self._agent, _address = self._listener.accept()
        self._agent.setblocking(False)
        self._selector.register(self._agent, selectors.EVENT_READ, self._read_commands)
        self._changed, self._output_pending = True, bool(self._children)
        self._read_commands(0)  # The agent may have gone already, and then a write would drop its commands.

    def _read_commands(self, _: int) -> None:
        if self._agent is None:
            return
        try:
            data = self._agent.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._drop_agent()
        *lines, self._inbox = (self._inbox + data).split(b"\n")
        for line in lines:
            try:
                command = parse_command(line)
            except ValueError as error:
                self._refuse(str(error))
            else:
                self._handle_command(command)

    def _refuse(self, reason: str) -> None:
        """Running ranks are left alone. Before the launch, the agent would wait for ever for the result."""
        message = f"The job's supervisor refused a command from the agent: {reason}"
        self._refused.append(message)
        self._changed = True
        self._spool.add_note(f"{message}.")
        if not self._launched:
            self._spool.flush()
            sys.exit(message)

    def _send(self) -> None:
        if self._agent is None:
            self._outbox = b""
        elif self._outbox:
            try:
                self._outbox = self._outbox[self._agent.send(self._outbox) :]
            except BlockingIOError:
                pass
            except OSError:
                self._drop_agent()

    def _drop_agent(self) -> None:
        if self._agent is not None:
            self._selector.unregister(self._agent)
            self._agent.close()
        self._agent, self._inbox, self._outbox = None, b"", b""


def _exit_after(cleaners: list[Process], patience_s: float) -> NoReturn:
    # Close the sockets first, so that the agent and the peers see the run end now.
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    deadline = time.monotonic() + patience_s
    while any(process.alive() for process in cleaners) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    for process in cleaners:
        process.send(signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def main() -> None:
    """The entry point for a zygote's fork. It starts in the run's folder, with a listening socket."""
    survive_signals()
    supervise(int(sys.argv[1]))
    os._exit(0)  # The next attempt is starting, and needs the CPU.


def survive_signals() -> None:
    # Handled, not ignored: the job would inherit an ignored signal. A service manager that stops the agent
    # may send these to everything it started.
    for signum in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(signum, lambda *_: None)
    with suppress(OSError):
        signal.pthread_sigmask(signal.SIG_SETMASK, ())


def supervise(listener: int) -> None:
    if _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit("The supervisor cannot become a subreaper, so it could not find the job's processes.")
    Supervisor(socket.socket(fileno=listener)).run()
