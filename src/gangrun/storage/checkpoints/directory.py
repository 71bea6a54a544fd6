"""Checkpoints in a folder that all nodes share."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from gangrun.model.errors import UnreachableError
from gangrun.model.files import CheckpointId, FileEntry, Prune, StoreListing
from gangrun.storage.checkpoints import base
from gangrun.storage.manifests import safe_path, split_path
from gangrun.util.atomic_files import PartialFile, disk_errors, make_folders, read_chunks, sync, write_file


class FolderStore(base.CheckpointStore):
    """A checkpoint store in a shared folder."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def check(self) -> None:
        with disk_errors(f"write in the checkpoint store {self.root}"):
            self._require(self.root.parent)
            make_folders(self.root)
            with PartialFile(self.root) as probe:
                probe.write(b"\n")
                probe.close()

    def put(self, key: str, source: Path, entry: FileEntry, progress: Callable[[], None]) -> None:
        with disk_errors(f"write in the checkpoint store {self.root}"):
            path = self._prepare(key)
            with PartialFile(path.parent) as partial:
                for chunk in read_chunks(source):
                    partial.write(chunk)
                    progress()
                if partial.digest != entry.digest:
                    raise base.changed(source)
                partial.publish(path, durable=True)
        progress()

    def copy(self, files: list[base.NewFile]) -> list[base.NewFile]:
        failed, folders = [], set()
        with disk_errors(f"write in the checkpoint store {self.root}"):
            for file in files:
                source, path = safe_path(self.root, file.same_as or ""), self._prepare(file.key)
                folders.add(path.parent)
                try:
                    if source.stat().st_size != file.entry.size:
                        failed.append(file)
                    elif source != path:
                        os.link(source, path)
                except OSError:  # Also where the file system has no hard links.
                    failed.append(file)
            for folder in folders:
                sync(folder)
        return failed

    def read(self, key: str, entry: FileEntry, offset: int = 0) -> Iterator[bytes]:
        with disk_errors(f"read the checkpoint store {self.root}"):
            # An unmounted store looks empty. Check for the job's folder, which is never pruned.
            self._require(self.root / split_path(key)[0])
            if not (path := safe_path(self.root, key)).is_file():
                raise base.missing(key)
        return read_chunks(path, offset)

    def prune(self, prune: Prune) -> None:
        with disk_errors(f"delete old checkpoints in {self.root}"):
            self._require(self.root)
            base.apply_prune(prune, self._folder_names, self._write, self._delete)

    def list_after(self, prefix: str, after: CheckpointId) -> StoreListing:
        with disk_errors(f"read the checkpoint store {self.root}"):
            self._require(self.root)
            return base.make_listing(prefix, after, self._folder_names(prefix), self._read)

    def _folder_names(self, prefix: str) -> list[str]:
        folder = safe_path(self.root, prefix)
        return [path.name for path in folder.iterdir()] if folder.is_dir() else []

    def _read(self, key: str) -> bytes | None:
        path = safe_path(self.root, key)
        return path.read_bytes() if path.is_file() else None

    def _write(self, key: str, content: bytes) -> None:
        write_file(self._prepare(key), content, 0o666)

    def _delete(self, key: str) -> None:
        prefix, _, name = key.rpartition("/")
        with suppress(FileNotFoundError):
            shutil.rmtree(safe_path(self.root, prefix) / name)

    def _prepare(self, key: str) -> Path:
        """Returns the key's path, after making its folders."""
        self._require(self.root)
        path = safe_path(self.root, key)
        make_folders(path.parent)
        return path

    def _require(self, folder: Path) -> None:
        if not folder.is_dir():
            raise UnreachableError(
                f"The checkpoint store has no folder {folder} on this machine: "
                "check the path, and that it is mounted on every node."
            )
