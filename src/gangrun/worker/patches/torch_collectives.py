"""Writes what torch's flight recorder knows to a file, whenever this rank's collectives stand still.

The file holds a `model.collectives.RankCollectives`. It is deleted as soon as the collectives move again.
Nothing is added to a collective itself: a side thread compares the recorder's counters once a second.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import json
import math
import os
import pickle
import re
import signal
import sys
import time
import traceback
from contextlib import suppress
from typing import Any, Callable, Iterable, Tuple

Frame = Tuple[str, int, str]

_POLL_S = 1.0
_STILL_S = 2.0
_COST_FACTOR = 200
"""A full reading holds the GIL, so the next one waits for a pause that is this many times as long."""
_LONGEST_STILL_S = 30.0
_WORKER_THREADS_S = 0.05
"""Gloo's threads need the GIL to drop their last collective. During shutdown, that aborts the rank."""
_MOST_GROUPS = 16
_MOST_OPERATIONS = 8
_HOOKED_BACKENDS = ("gloo", "nccl", "nccl2", "nccl-lazy", "mpi", "ucc")
"""Newer releases of torch keep one recorder for each of these."""
_C10D = "torch/distributed/distributed_c10d.py"
_MAY_WAIT_FOR_PEERS = r"/torch/(?:distributed|autograd|nn/parallel)/"
_COLLECTIVE_CALLS = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_VARIANT = r"^_|_base$|_single$|(?:_into)?_tensor(?:_coalesced)?$|^all_reduce_(?=barrier)"


def patch(torch: Any) -> None:
    env = os.environ
    if _variable("WORLD_SIZE") == 1 or "GANG_EXEC_ID" in env or not torch.distributed.is_available():
        return
    native, c10d = torch._C._distributed_c10d, torch.distributed.distributed_c10d
    if not hasattr(native, "_dump_fr_trace"):
        # These releases record only NCCL, and only if asked. Later ones warn about this name.
        env.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000")
    if not (dumps := _dump_functions(native)):
        return
    watcher, update = _Watcher(torch, dumps), c10d._update_default_pg

    @functools.wraps(update)
    def update_and_watch(group: Any, *arguments: Any, **keywords: Any) -> Any:
        result = update(group, *arguments, **keywords)
        watcher.guarded(watcher.default_group_changed, group)
        return result

    c10d._update_default_pg = update_and_watch


def _variable(name: str) -> int:
    """A job with no rank variables has them with a prefix."""
    return int(os.environ.get(name) or os.environ.get(f"GANG_{name}") or 1)


def _dump_functions(native: Any) -> list[Callable[..., bytes]]:
    names = ("_dump_nccl_trace", "_dump_fr_trace")
    dumps = [getattr(native, name) for name in names if hasattr(native, name)]
    if dumps and "backend:" in (dumps[-1].__doc__ or ""):
        dumps[-1:] = [functools.partial(dumps[-1], backend=backend) for backend in _HOOKED_BACKENDS]
    return dumps


class _Watcher:
    def __init__(self, torch: Any, dumps: list[Callable[..., bytes]]) -> None:
        self._torch, self._dumps = torch, dumps
        self._rank = _variable("RANK")
        self._world_size = _variable("WORLD_SIZE")
        self._path = os.path.join(os.environ["GANG_RUN_DIR"], "collectives", str(self._rank))
        self._lock = _thread.allocate_lock()
        self._pid = self._thread = self._since_ns = self._generation = 0
        self._active = self._destroyed = self._failed = False
        self._members: dict[str, list[int]] = {}
        self._mark: object = None
        self._moved_at, self._written, self._still_s = 0.0, False, _STILL_S

    def guarded(self, work: Callable[..., None], *arguments: object) -> None:
        """The recorder is a private interface of torch. If it has changed, the job must still train."""
        try:
            if not self._failed:
                work(*arguments)
        except OSError:  # a full disk, or an agent of an earlier release
            pass
        except Exception as error:
            self._failed = True
            self._delete()
            print(
                f"gangrun: warning: cannot read the flight recorder of torch {self._torch.__version__} "
                f"({error!r}). Deadlocks are not detected, and verdicts do not name collectives.",
                file=sys.stderr,
            )

    def default_group_changed(self, group: Any) -> None:
        if group is None:
            self._destroyed = True
            return
        # A helper process, or a script with its own numbering, has a group that is not the gang.
        self._active = (group.rank(), group.size()) == (self._rank, self._world_size)
        if self._active:
            self._thread, self._since_ns, self._destroyed = _thread.get_ident(), time.time_ns(), False
            self._members, self._mark = {}, None
            self._generation += 1
            self._delete()
            if self._pid != os.getpid():
                self._pid, self._lock = os.getpid(), _thread.allocate_lock()
                atexit.register(self._at_exit)
                _thread.start_new_thread(self._watch, ())
        elif self._pid == os.getpid():
            self._delete()  # Nothing keeps it current now.

    def _watch(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not self._failed:
            time.sleep(_POLL_S)
            with self._lock:
                if self._active:
                    self.guarded(self._poll)

    def _poll(self) -> None:
        counters = [pickle.loads(dump(False, False)).get("pg_status") for dump in self._dumps]
        if None in counters:
            self._failed = True  # This release has no counters, so a reading could not be kept current.
            return
        frames = self._current_frames()
        mark, now = (counters, self._has_left(), _is_in_c10d(frames)), time.monotonic()
        if mark != self._mark:
            self._mark, self._moved_at = mark, now
            if self._written:
                self._delete()
        elif not self._written and now - self._moved_at >= self._still_s:
            began = time.thread_time()
            self._write(frames, self._has_left(), _handled_error(self._thread))
            cost_s = time.thread_time() - began
            self._still_s = min(_LONGEST_STILL_S, max(_STILL_S, _COST_FACTOR * cost_s))

    def _at_exit(self) -> None:
        # The lock is never released: a thread inside torch would abort an interpreter that is shutting down.
        if self._pid != os.getpid() or not self._lock.acquire(timeout=5) or not self._active:
            return
        frames = _frames(traceback.walk_tb(getattr(sys, "last_traceback", None)))
        if frames and not re.search(_MAY_WAIT_FOR_PEERS, frames[-1][0]):
            self._delete()  # The script's own error is the verdict, and the restart should not wait.
        else:
            self.guarded(self._write, frames, self._destroyed, "", True)
            if not (frames or self._destroyed):
                time.sleep(_WORKER_THREADS_S)

    def _current_frames(self) -> list[Frame]:
        frame = sys._current_frames().get(self._thread)
        return _frames(traceback.walk_stack(frame))[::-1] if frame else []

    def _has_left(self) -> bool:
        """Under NCCL, `destroy_process_group()` may itself wait for the peers."""
        frame = sys._current_frames().get(self._thread)
        while frame is not None and frame.f_code.co_name != "destroy_process_group":
            frame = frame.f_back
        if frame is None or not frame.f_code.co_filename.endswith(_C10D):
            return self._destroyed
        return frame.f_locals.get("group", "") is None

    def _write(self, frames: list[Frame], left: bool, error: str, exiting: bool = False) -> None:
        # To name frames, torch imports this package, and a side thread must not import.
        inductor = vars(self._torch).get("_inductor")
        stacks = inductor is not None and not getattr(inductor.__spec__, "_initializing", False)
        entries: dict[tuple[str, str], list[Any]] = {}
        complete = True
        for dump in self._dumps:
            recorded = pickle.loads(dump(True, stacks)).get("entries", [])
            complete &= not recorded or recorded[0]["record_id"] == 0
            for entry in recorded:
                if entry["time_created_ns"] >= self._since_ns:
                    backend = entry["profiling_name"].partition(":")[0]
                    entries.setdefault((backend, entry["process_group"][0]), []).append(entry)
        world = self._torch.distributed.distributed_c10d._world
        names, ranks = dict(world.pg_names), dict(world.pg_group_ranks)
        self._members.update({name: sorted(ranks[group]) for group, name in names.items() if group in ranks})
        latest = sorted(entries, key=lambda key: -entries[key][-1]["time_created_ns"])
        # The thread may be inside a later call, such as `recv`, than a pending one with `async_op=True`.
        inside = latest[:1] if _is_in_c10d(frames) and frames[-1][2].startswith(_COLLECTIVE_CALLS) else []
        groups = [
            self._group(*key, entries[key], frames, exiting, key in inside) for key in latest[:_MOST_GROUPS]
        ]
        reading = {
            "rank": self._rank,
            "generation": self._generation,
            "place": _place(frames),
            "groups": groups,
            "complete": complete and len(latest) <= _MOST_GROUPS,
            "left": left,
            "error": error,
        }
        self._written = True
        with open(self._path + ".draft", "w", encoding="ascii") as file:
            json.dump(reading, file)
        os.replace(self._path + ".draft", self._path)

    def _group(
        self, backend: str, name: str, entries: list[Any], frames: list[Frame], exiting: bool, inside: bool
    ) -> dict[str, Any]:
        # A batch of operations has one number, and its last entry stands for the whole batch.
        collectives = list({e["collective_seq_id"]: e for e in entries if not e["is_p2p"]}.values())
        done = len(collectives)
        while done and not exiting and _is_pending(collectives[done - 1]):
            done -= 1
        operations = []
        for index in range(max(0, done - _MOST_OPERATIONS), min(len(collectives), done + _MOST_OPERATIONS)):
            entry, pending = collectives[index], index >= done
            recorded = [
                (frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())
            ]
            is_last = index == len(collectives) - 1
            called_at = recorded[::-1] or (frames if pending or (exiting and is_last) else [])
            blocks = pending and is_last and inside and _is_from(entry, self._thread)
            operations.append({**_operation(entry), "place": _place(called_at), "pending": pending})
            operations[-1]["blocks"] = blocks and _place(called_at) == _place(frames)
        is_default = entries[-1]["process_group"][1] == "default_pg"
        # Some releases of the older NCCL backend count a batch of sends as a collective.
        is_numbered = backend != "nccl" or not entries[-1]["p2p_seq_id"]
        return {
            "name": f"{backend}:{name}",
            "members": [] if is_default else self._members.get(name, [self._rank]),
            "entered": max(entry["collective_seq_id"] for entry in entries) if is_numbered else None,
            "operations": operations,
        }

    def _delete(self) -> None:
        self._written = False
        with suppress(OSError):
            os.unlink(self._path)


def _is_pending(entry: Any) -> bool:
    """Some releases never retire an operation that failed, so one that is past its timeout does not count."""
    is_overdue = time.time_ns() - entry["time_created_ns"] > entry.get("timeout_ms", math.inf) * 1e6
    return not (entry["retired"] or entry["state"] == "completed" or is_overdue)


def _is_from(entry: Any, thread: int) -> bool:
    return bool(entry.get("thread_id", str(thread)) == str(thread))


def _operation(entry: Any) -> dict[str, Any]:
    name = re.sub(_VARIANT, "", entry["profiling_name"].partition(":")[2])
    operation = {"number": entry["collective_seq_id"], "name": name}
    if name in ("all_reduce", "broadcast") and len(entry["input_sizes"]) == 1:
        operation["elements"] = math.prod(entry["input_sizes"][0])
    return operation


def _frames(walked: Iterable[tuple[Any, int]]) -> list[Frame]:
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked]


def _is_in_c10d(frames: list[Frame]) -> bool:
    return bool(frames) and frames[-1][0].endswith(_C10D)


def _handled_error(thread: int) -> str:
    """The exception whose `finally` or `except` block runs. Its text is left out: it may hold a secret."""
    handled: Any = getattr(sys, "_current_exceptions", dict)()
    error = handled.get(thread)
    error = error[1] if isinstance(error, tuple) else error
    if not isinstance(error, Exception):
        return ""
    return f"{type(error).__name__} from {_place(_frames(traceback.walk_tb(error.__traceback__)))}"


def _place(frames: list[Frame]) -> str:
    """The innermost line of the script, and of a library other than torch if the script called one."""
    standard = os.path.dirname(os.__file__)
    script = library = ""
    for file, line, function in frames:
        installed = re.split(r"/(?:site|dist)-packages/", file)[1:]
        if installed and not installed[-1].startswith("torch/"):
            library = f"{installed[-1]}:{line} in {function}"
        elif not installed and not file.startswith((standard, "<frozen")) and "gangrun/" not in file:
            script, library = f"{os.path.basename(file)}:{line} in {function}", ""
    return (f"{script} (through {library})" if script and library else script or library)[:300]
