"""The interface of checkpoint stores, and the logic that they share."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec

from gangrun.model.errors import ConflictError, DamagedError
from gangrun.model.files import CheckpointId, CheckpointRecord, FileEntry, Prune, StoreListing, manifest_key
from gangrun.model.own_files import STATE_FOLDER
from gangrun.util.atomic_files import PartialFile, disk_errors

_MAX_LISTED = 10_000
_MAX_MANIFESTS = 16
SMALL_FILE = 256 << 10
"""Files up to this size travel many to a request, where the store allows that."""
_prune_locks: "WeakValueDictionary[str, threading.Lock]" = WeakValueDictionary()
_prune_locks_guard = threading.Lock()


class NewFile(NamedTuple):
    """A file to put in a store."""

    key: str
    source: Path
    entry: FileEntry
    same_as: str | None = None
    """A key that should already have the same content. It may be `key` itself."""


class CheckpointStore(ABC):
    """A checkpoint store. Blocking and thread-safe. Keys come from `model.files.checkpoint_key`."""

    @abstractmethod
    def check(self) -> None:
        """Raises GangError unless checkpoints can be written here."""

    @abstractmethod
    def put(self, key: str, source: Path, entry: FileEntry, progress: Callable[[], None]) -> None:
        """Atomic, and durable when it returns. `progress` is called as bytes move; it may raise to stop."""

    @abstractmethod
    def copy(self, files: list[NewFile]) -> list[NewFile]:
        """Copies each file from `same_as`, within the store. Returns the files for which that failed."""

    @abstractmethod
    def read(self, key: str, entry: FileEntry, offset: int = 0) -> Iterator[bytes]:
        """DamagedError means that the store was reached, and the file is missing. The caller verifies it."""

    def put_small(self, files: list[NewFile], progress: Callable[[], None]) -> None:
        """As `put`, for files up to `SMALL_FILE`."""
        for file in files:
            self.put(file.key, file.source, file.entry, progress)

    def read_small(self, files: list[tuple[str, FileEntry]]) -> Iterator[bytes]:
        """As `read`, for files up to `SMALL_FILE`. Yields the whole content of each."""
        for key, entry in files:
            yield b"".join(self.read(key, entry))

    def get(self, key: str, destination: Path, entry: FileEntry) -> None:
        receive(key, self.read(key, entry), destination, entry)

    @abstractmethod
    def prune(self, prune: Prune) -> None: ...

    @abstractmethod
    def list_after(self, prefix: str, after: CheckpointId) -> StoreListing:
        """Lists the checkpoints of the job with this prefix that are newer than `after`."""


def doomed(prune: Prune, folder_name: str) -> bool:
    if folder_name == STATE_FOLDER:
        return prune.state
    checkpoint = _parse_folder(folder_name)
    return checkpoint is not None and checkpoint <= prune.through and checkpoint not in prune.keep


def manifest_to_write(prune: Prune, folder_names: Iterable[str]) -> tuple[str, bytes] | None:
    """The manifest's key and content. None if the checkpoint's folder has already been deleted."""
    saved = prune.committed
    if saved is None or (saved.files and saved.id not in map(_parse_folder, folder_names)):
        return None
    return manifest_key(prune.prefix, saved.id), msgspec.json.encode(saved)


def apply_prune(
    prune: Prune,
    folder_names: Callable[[str], Collection[str]],
    write: Callable[[str, bytes], object],
    delete: Callable[[str], object],
) -> None:
    """Writes the new checkpoint's manifest, then deletes the folders that it replaces. Both get a key."""
    with _prune_locks_guard:
        lock = _prune_locks.setdefault(prune.prefix, threading.Lock())
    with lock:  # Otherwise the manifest may be written to a folder that the job's next prune is deleting.
        names = folder_names(prune.prefix)
        try:
            if manifest := manifest_to_write(prune, names):
                write(*manifest)
        finally:  # If the store is full, deleting makes room again.
            for name in names:
                if doomed(prune, name):
                    delete(f"{prune.prefix}/{name}")


def make_listing(
    prefix: str, after: CheckpointId, folder_names: Iterable[str], read: Callable[[str], bytes | None]
) -> StoreListing:
    """`read` gives a key's content, or None if there is no such key."""
    parsed = filter(None, map(_parse_folder, folder_names))
    folders = sorted({folder for folder in parsed if folder > after})[-_MAX_LISTED:]
    committed: list[CheckpointRecord] = []
    for folder in reversed(folders):
        try:
            saved = msgspec.json.decode(read(manifest_key(prefix, folder)) or b"", type=CheckpointRecord)
        except (msgspec.DecodeError, UnicodeError):
            continue
        if saved.id == folder:
            committed.insert(0, saved)
        if len(committed) == _MAX_MANIFESTS:
            break
    return StoreListing(folders, committed)


def _parse_folder(name: str) -> CheckpointId | None:
    numbers = re.fullmatch(r"([0-9]{1,9})-([0-9]{1,18})", name)
    return CheckpointId(int(numbers[1]), int(numbers[2])) if numbers else None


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
    """Writes the file atomically. Raises DamagedError if it is not what was saved."""
    with disk_errors(f"write {destination}"):
        destination.parent.mkdir(parents=True, exist_ok=True)
        with PartialFile(destination.parent, 0o777 if entry.executable else 0o666) as partial:
            for chunk in chunks:
                partial.write(chunk)
            verify(key, entry, partial.size, partial.digest)
            partial.publish(destination)
