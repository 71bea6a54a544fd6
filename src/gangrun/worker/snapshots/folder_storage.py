"""Outside a job, slots and checkpoints are files in a local folder, which all ranks must share."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import shutil
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

from gangrun.worker.identity import Info
from gangrun.worker.snapshots import slot_file
from gangrun.worker.snapshots.checkpoint_files import SUMMARY, SavedCheckpoint, index_name
from gangrun.worker.snapshots.saved import SavedSnapshot, SavedState
from gangrun.worker.snapshots.schedule import Intervals, Schedule
from gangrun.worker.snapshots.slots import Slots
from gangrun.worker.snapshots.storage import Storage

_KEPT = 2
_READ_EVERY_S = 0.1
_finished_loops: set[Path] = set()


def default_folder() -> Path:
    """Other arguments, and a process's later loops, get other folders: one must not resume from another."""
    script = re.sub(r"[^\w.-]", "_", Path(sys.argv[0]).stem).strip("-.")[:100] or "python"
    arguments = [word for word in sys.argv[1:] if not word.startswith(("--local-rank", "--local_rank"))]
    if arguments:
        script += f"-{hashlib.sha256(repr(arguments).encode()).hexdigest()[:8]}"
    folder = first = Path("gang-checkpoints", script).absolute()
    for number in itertools.count(2):
        if folder not in _finished_loops:
            break
        folder = first.with_name(f"{script}-loop{number}")
    return folder


class FolderStorage(Storage):
    """One rank's storage outside a job. The ranks may be torchrun's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        dist = sys.modules.get("torch.distributed")
        if dist and dist.is_available() and dist.is_initialized():
            rank, size = dist.get_rank(), dist.get_world_size()
        self.me = Info(rank=rank, world_size=size, local_rank=rank, local_world_size=size)
        # A slot is never synced to disk, so it is valid only until the machine restarts.
        boot = Path("/proc/sys/kernel/random/boot_id")
        self._prefix = f"snapshot-{boot.read_text()[:8] if boot.exists() else '0' * 8}"
        self._intervals_file = self._folder / "intervals"
        self._published: Intervals | None = None
        self._bytes_read, self._next_read = 0, 0.0
        self._found: dict[Path, int] = {}
        self._earlier: list[Path] = []
        self._made: dict[int, Path] = {}

    def find(self) -> SavedState | None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if self.me.rank == 0:
            self._intervals_file.unlink(missing_ok=True)
        complete = self._complete_checkpoints()
        for folder in set(self._folder.glob("step-*")) - set(complete):
            # Otherwise this run's ranks could complete a checkpoint that an earlier run began.
            (folder / index_name(self.me.rank)).unlink(missing_ok=True)
        saved = SavedCheckpoint(complete[-1]) if complete else None
        self._found = self._newest_snapshot()
        snapshot = SavedSnapshot(list(self._found.values())) if self._found else None
        return snapshot if snapshot and snapshot.step > (saved.step if saved else 0) else saved

    def resumed(self, saved: SavedState | None) -> None:
        for path in self._slot_paths():
            if int(path.name.split("-")[2]) % self.me.world_size != self.me.rank:
                continue
            if path in self._found:
                self._earlier.append(path)
            else:
                path.unlink()
        while self._found:
            os.close(self._found.popitem()[1])
        if saved:
            self.say(f"Resuming {saved} in {self._folder}. To start again, delete that folder.")

    def allocate(self, size: int, needed: bool) -> int | None:
        path = self._folder / f"{self._prefix}-{self.me.rank}-{os.urandom(8).hex()}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, size)
            else:  # macOS
                os.ftruncate(descriptor, size)
        except OSError:
            os.close(descriptor)
            path.unlink()
            if needed:
                raise
            return None
        if replaced := self._made.get(descriptor):
            replaced.unlink()
        self._made[descriptor] = path
        return descriptor

    @contextmanager
    def checkpoint(self, step: int) -> Iterator[Path]:
        folder = self._folder / f"step-{step}"
        folder.mkdir(exist_ok=True)
        yield folder
        if kept := self._complete_checkpoints()[-_KEPT:]:
            for older in self._folder.glob("step-*"):
                with suppress(FileNotFoundError):  # Another rank has just deleted the folder.
                    if 0 <= _step_of(older) < _step_of(kept[0]) and any(older.glob("rank-*.distcp")):
                        shutil.rmtree(older, ignore_errors=True)

    def after_step(self, done: int, slots: Slots, schedule: Schedule) -> None:
        self._agree(done, schedule)
        if self._earlier and sum(slot.header is not None for slot in slots.all) > 1:
            while self._earlier:
                self._earlier.pop().unlink()
        if len(self._made) > len(slots.all):
            for descriptor in self._made.keys() - {slot.descriptor for slot in slots.all}:
                self._made.pop(descriptor).unlink()

    def show_progress(self) -> None:
        """Nothing watches for hangs outside a job."""

    def close(self, done: int, *, saved: bool) -> None:
        if saved:
            _finished_loops.add(self._folder)
            for path in (self._intervals_file, *self._earlier, *self._made.values()):
                path.unlink(missing_ok=True)
            for stale in self._folder.glob("snapshot-????????-*-*"):
                if not stale.name.startswith(self._prefix):
                    stale.unlink(missing_ok=True)

    def _agree(self, done: int, schedule: Schedule) -> None:
        """With no server, all ranks follow rank 0's proposals. They pass through a file."""
        if self.me.world_size == 1:
            if schedule.proposed:
                schedule.agree(schedule.proposed, done)
            return
        if self.me.rank == 0 and schedule.proposed != self._published:
            self._published = schedule.proposed
            with self._intervals_file.open("a") as file:
                file.write(json.dumps([self._published, done + schedule.notice_steps]) + "\n")
        if time.monotonic() >= self._next_read:
            self._next_read = time.monotonic() + _READ_EVERY_S
            with suppress(FileNotFoundError), self._intervals_file.open() as file:
                file.seek(self._bytes_read)
                for line in file.read().split("\n")[:-1]:
                    self._bytes_read += len(line) + 1
                    with suppress(ValueError, TypeError):  # Rank 0 had not yet deleted an earlier run's file.
                        intervals, from_step = json.loads(line)
                        schedule.agree(Intervals(*intervals), from_step)

    def _slot_paths(self) -> list[Path]:
        return list(self._folder.glob(f"{self._prefix}-*"))

    def _complete_checkpoints(self) -> list[Path]:
        """Oldest first."""
        complete = []
        for folder in self._folder.glob("step-*"):
            with suppress(OSError, ValueError):
                ranks = range(json.loads((folder / SUMMARY).read_text())["world_size"])
                if _step_of(folder) >= 0 and all((folder / index_name(rank)).exists() for rank in ranks):
                    complete.append(folder)
        return sorted(complete, key=_step_of)

    def _newest_snapshot(self) -> dict[Path, int]:
        """The open slots of the newest step that every rank has."""
        opened: dict[Path, int] = {}
        by_step: dict[tuple[int, int], dict[int, Path]] = {}
        for path in self._slot_paths():
            with suppress(FileNotFoundError):  # Its rank has just deleted it.
                opened[path] = os.open(path, os.O_RDONLY)
                if header := slot_file.read_header(opened[path]):
                    by_step.setdefault((header.step, header.world_size), {})[header.rank] = path
        whole = [key for key, ranks in by_step.items() if len(ranks) == key[1]]
        chosen = {path: opened.pop(path) for path in by_step[max(whole)].values()} if whole else {}
        for descriptor in opened.values():
            os.close(descriptor)
        return chosen


def _step_of(folder: Path) -> int:
    return int(folder.name[5:]) if folder.name[5:].isdigit() else -1
