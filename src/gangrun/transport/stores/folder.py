"""Checkpoints in a folder that all nodes share."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gangrun.model.errors import UnreachableError
from gangrun.model.files import FileEntry, Prune
from gangrun.transport.disk import PartialFile, disk_errors, make_folders, read_chunks
from gangrun.transport.folders import safe_path, split_path
from gangrun.transport.stores.base import Store, changed, doomed, missing, receive


class FolderStore(Store):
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
                    raise changed(source)
                partial.publish(path, durable=True)
        progress()

    def get(self, key: str, destination: Path, entry: FileEntry) -> None:
        with disk_errors(f"read the checkpoint store {self.root}"):
            # A bare mount point passes for a store. The job's own folder, which is never pruned, tells.
            self._require(self.root / split_path(key)[0])
            path = self._find(key)
        receive(key, read_chunks(path), destination, entry)

    def prune(self, prune: Prune) -> None:
        with disk_errors(f"delete old checkpoints in {self.root}"):
            self._require(self.root)
            folder = safe_path(self.root, prune.prefix)
            for saved in folder.iterdir() if folder.is_dir() else ():
                if doomed(prune, saved.name):
                    with suppress(FileNotFoundError):
                        shutil.rmtree(saved)

    def _prepare(self, key: str) -> Path:
        """Where to write the key, with its folders made."""
        self._require(self.root)
        path = safe_path(self.root, key)
        make_folders(path.parent)
        return path

    def _find(self, key: str) -> Path:
        self._require(self.root)
        path = safe_path(self.root, key)
        if not path.is_file():
            raise missing(key)
        return path

    def _require(self, folder: Path) -> None:
        if not folder.is_dir():
            raise UnreachableError(
                f"The checkpoint store has no folder {folder} on this machine: "
                "check the path, and that it is mounted on every node."
            )
