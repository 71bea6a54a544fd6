"""Code shared by the Lightning and Transformers callbacks: what their checkpoints hold."""

from __future__ import annotations

import json
import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import gangrun
from gangrun.integrations import exchange, trainer_files
from gangrun.integrations.status import counted_by_agent
from gangrun.integrations.status import say as say
from gangrun.integrations.status import show_progress as show_progress
from gangrun.worker import cpu_math, shared_counters, start_step
from gangrun.worker.checkpoints import checkpoint, last_checkpoint
from gangrun.worker.identity import info, is_beside_rank, run_folder

_LABEL = "gangrun.json"
_NOTES = "gangrun-notes.json"
_KEPT = "gangrun-kept"
"""Holds RANK/KEY/...: the trainer's own files that it will load again, such as its best model."""
_trainings = 0
_saves = 0


def wanted() -> bool:
    """Whether this runs in a rank of a PyTorch job that has not switched the callbacks off."""
    return run_folder() is not None and not is_beside_rank() and os.environ.get("GANG_CALLBACKS") == "1"


def forward(values: Mapping[str, Any], step: int) -> None:
    numbers = {name: value for name, value in values.items() if hasattr(value, "__float__")}
    if numbers:
        gangrun.log(numbers, step=step)


class Training:
    """One call of `fit` or `train`. A script may make several, and a checkpoint belongs to one of them."""

    def __init__(self, library: str) -> None:
        global _trainings
        _trainings += 1
        cpu_math.initialize()
        self._label = {"library": library, "training": _trainings}
        self.resume_from: Path | None = None
        self.resume_step = 0
        self.notes: dict[str, Any] = {}
        """What the callback saved beside the library's files. Release 0.1.0 saved nothing."""
        self._copies = trainer_files.Copies(Path(run_folder() or "", f"trainer-copies-{info().rank}"))
        self._may_save = counted_by_agent()
        saved = last_checkpoint()
        self._is_first = saved is None and _trainings == 1
        if saved is None:
            return
        if not (saved.path / _LABEL).exists():
            self._disable_saving("the job's checkpoint is the script's own")
            return
        label = json.loads((saved.path / _LABEL).read_text())
        if label == self._label:
            self.resume_from, self.resume_step = saved.path, saved.step
            if (saved.path / _NOTES).exists():
                self.notes = json.loads((saved.path / _NOTES).read_text())
        elif label["training"] > _trainings:
            self._disable_saving(f"the job's checkpoint is from the script's training {label['training']}")

    def may_save(self) -> bool:
        """The same on every rank."""
        return self._may_save

    def agree_to_save(self) -> bool:
        """Every rank must call it before a save. The script may save on only one rank, so they must agree."""
        if self._may_save:
            shared = shared_counters.mine()
            if any(exchange.from_all(bool(shared and shared[1][shared_counters.CHECKPOINTS] > _saves))):
                self._disable_saving("the script calls gangrun.checkpoint() itself")
        return self._may_save

    def started(self, step: int) -> None:
        """Reports the step that the library has really loaded, for `gang show`."""
        if (self.resume_from is not None or self._is_first) and counted_by_agent():
            start_step.report(step or None)

    def prefers(self, asked: Any, step: int | None) -> bool:
        """Whether to resume from the job's checkpoint, and not from the script's, which is at `step`."""
        steps = set(exchange.from_all(step))
        if steps == {step} and step is not None and step > self.resume_step:
            say(f"resuming from {asked}, because it is newer than the job's checkpoint.")
            self.notes = {}
            return False
        if asked:
            say(f"resuming from the job's checkpoint at step {self.resume_step}, and not from {asked}.")
        return True

    @contextmanager
    def checkpoint(
        self, step: int, shards: Sequence[str] = (), notes: Mapping[str, Any] | None = None
    ) -> Iterator[Path]:
        """`shards` are patterns of the files that only their writer loads."""
        global _saves
        _saves += 1
        with checkpoint(step, sharded=[*shards, f"{_KEPT}/*"]) as folder:
            if info().rank == 0:
                (folder / _LABEL).write_text(json.dumps(self._label))
                (folder / _NOTES).write_text(json.dumps(notes or {}))
            yield folder
            _drop_repeated(folder)
        self._copies.drop_unused()

    def copy(self, source: Path, target: Path) -> None:
        self._copies.link(source, target)

    def keep(self, folder: Path, key: str, source: Path, entries: Iterable[str]) -> None:
        """Adds those entries of the trainer's folder `source` to the checkpoint. Every rank must call it."""
        rank = info().rank
        for file in trainer_files.locate(source, entries):
            # Files return to the rank that keeps them, and the trainer looks for most on rank 0's node.
            if rank == (file.holders[0] if file.writer is None else file.writer):
                self.copy(source / file.name, folder / _KEPT / str(rank) / key / file.name)

    def put_back(self, key: str, target: Path) -> None:
        """Restores what `keep` saved. Every rank must call it."""
        assert self.resume_from is not None
        me = info()
        for kept in self.resume_from.glob(f"{_KEPT}/*/{key}"):
            if int(kept.parent.name) % me.world_size == me.rank:
                for source in filter(Path.is_file, kept.rglob("*")):
                    trainer_files.restore(source, target / source.relative_to(kept))
                    show_progress()
        exchange.from_all(None)

    def end(self) -> None:
        self._copies.drop_unused()

    def _disable_saving(self, why: str) -> None:
        self._may_save = False
        say(f"this training is not saved automatically, as {why}.")


def _drop_repeated(folder: Path) -> None:
    """Some settings make every node write the same file, but a checkpoint has each name once."""
    names = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    me = info()
    for rank, others in exchange.from_all((me.rank, names)):
        for name in names & others if rank < me.rank else ():
            (folder / name).unlink(missing_ok=True)


def gather(source: Path, folder: Path, transfer: Callable[[str, str], object]) -> None:
    """Puts each file of any node's `source` in one rank's `folder`. Agents of release 0.1.0 call this."""
    for file in trainer_files.share_out(trainer_files.locate(source, ["."])):
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        transfer(str(source / file.name), str(folder / file.name))
    exchange.from_all(None)
