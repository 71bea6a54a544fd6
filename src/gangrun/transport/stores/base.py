"""What every store does."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path

from gangrun.model.errors import ConflictError, DamagedError
from gangrun.model.files import CheckpointId, FileEntry, Prune
from gangrun.transport.disk import PartialFile, disk_errors


class Store(ABC):
    """Blocking, and safe to share between threads. Keys come from `model.files.checkpoint_key`."""

    @abstractmethod
    def check(self) -> None:
        """Raises GangError unless checkpoints can be written here."""

    @abstractmethod
    def put(self, key: str, source: Path, entry: FileEntry, progress: Callable[[], None]) -> None:
        """Atomic, and durable when it returns. `progress` is called as bytes move; it may raise to stop."""

    @abstractmethod
    def get(self, key: str, destination: Path, entry: FileEntry) -> None:
        """Atomic. DamagedError means that the store was reached, and the file is missing or wrong."""

    @abstractmethod
    def prune(self, prune: Prune) -> None: ...


def doomed(prune: Prune, folder_name: str) -> bool:
    numbers = re.fullmatch(r"([0-9]+)-([0-9]+)", folder_name)
    if numbers is None:
        return False
    checkpoint = CheckpointId(int(numbers[1]), int(numbers[2]))
    return checkpoint <= prune.through and checkpoint not in prune.keep


def missing(key: str) -> DamagedError:
    return DamagedError(f"The checkpoint file {key} is missing from its store.")


def changed(source: Path | str) -> ConflictError:
    return ConflictError(
        f"{source} changed while it was being stored: finish writing it inside the checkpoint block."
    )


def verify(key: str, entry: FileEntry, size: int, digest: str) -> None:
    if size != entry.size:
        raise DamagedError(f"The checkpoint file {key} holds {size} bytes, but {entry.size} were saved.")
    if digest != entry.digest:
        raise DamagedError(f"The checkpoint file {key} no longer matches its checksum.")


def receive(key: str, chunks: Iterable[bytes], destination: Path, entry: FileEntry) -> None:
    with disk_errors(f"write {destination}"):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with PartialFile(destination.parent, 0o777 if entry.executable else 0o666) as partial:
            for chunk in chunks:
                partial.write(chunk)
            verify(key, entry, partial.size, partial.digest)
            partial.publish(destination)
