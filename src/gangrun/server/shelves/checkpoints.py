"""The checkpoint store called `server`. All of it blocks."""

from collections.abc import Iterator

from gangrun.model.files import Prune
from gangrun.server.db.database import Database
from gangrun.server.shelves.shelf import Shelf
from gangrun.transport.disk import PartialFile, disk_errors
from gangrun.transport.stores.base import doomed, missing


class CheckpointFiles:
    def __init__(self, shelf: Shelf, database: Database) -> None:
        self.shelf, self._database = shelf, database

    def check(self) -> None:
        with disk_errors(f"write in {self.shelf.name}"), PartialFile(self.shelf.scratch) as probe:
            probe.write(b"\n")
            probe.close()

    def read(self, key: str) -> Iterator[bytes]:
        if (chunks := self.shelf.read(key)) is None:
            raise missing(key)
        return chunks

    def prune(self, prune: Prune) -> bool:
        """Returns whether it was done: not during a backup."""
        if not self._database.may_delete_files():
            return False
        start = len(prune.prefix) + 1
        for name in {key[start:].partition("/")[0] for key in self.shelf.keys(prune.prefix)}:
            if doomed(prune, name):
                self.shelf.delete(f"{prune.prefix}/{name}")
        return True
