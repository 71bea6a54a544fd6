"""The checkpoint store called `server`. Blocking: call it from a thread."""

import hashlib
from collections.abc import Iterator

from gangrun.model.files import CheckpointId, Prune, StoreListing
from gangrun.server.db.database import Database
from gangrun.server.disk_space import SpacePurpose, require_room
from gangrun.server.objects.backend import ObjectStore
from gangrun.storage.checkpoints.base import apply_prune, changed, make_listing, missing
from gangrun.transport.protocol import MAX_PACKED_BYTES
from gangrun.util.atomic_files import PartialFile, disk_errors

_BLOCK = 4096


class CheckpointFiles:
    """The checkpoint files that the server stores for jobs."""

    def __init__(self, objects: ObjectStore, database: Database) -> None:
        self.objects, self._database = objects, database

    def check(self) -> None:
        with disk_errors(f"write in {self.objects.name}"), PartialFile(self.objects.scratch) as probe:
            probe.write(b"\n")
            probe.close()

    def read(self, key: str, offset: int = 0) -> Iterator[bytes]:
        if (chunks := self.objects.read(key)) is None:
            raise missing(key)
        return _skip(chunks, offset) if offset else chunks

    def read_small(self, keys: list[str]) -> list[bytes]:
        """The contents of the first files, as many as fit in one reply. A larger file is cut short."""
        contents, room = [], MAX_PACKED_BYTES
        for key in keys:
            contents.append(next(self.read(key), b""))
            if (room := room - len(contents[-1])) <= 0:
                break
        return contents

    def put_small(self, files: list[tuple[str, str, bytes]]) -> None:
        """Each file is its key, digest and content."""
        for key, digest, content in files:
            if hashlib.sha256(content).hexdigest() != digest:
                raise changed(key)
        size = sum(len(content) + _BLOCK for _, _, content in files)
        require_room(self.objects.scratch, size, SpacePurpose.FILES)
        self.objects.write_all({key: content for key, _, content in files})

    def copy(self, copies: list[tuple[str, str, str]]) -> list[int]:
        """Each copy is its key, digest and source key. Returns the indexes of those with a wrong source.

        The sources are verified, or damage to one would pass to every later checkpoint.
        """
        sources, failed = {}, []
        for index, (key, digest, source) in enumerate(copies):
            if self._digest_of(source) != digest:
                failed.append(index)
            elif source != key:
                sources[key] = source
        if sources:
            self.objects.copy_all(sources)
        return failed

    def _digest_of(self, key: str) -> str | None:
        if (chunks := self.objects.read(key)) is None:
            return None
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        return digest.hexdigest()

    def prune(self, prune: Prune) -> bool:
        """Returns False if nothing could be deleted, because a backup is being made."""
        objects, may_delete = self.objects, self._database.may_delete_files()
        delete = objects.delete if may_delete else lambda _: None
        apply_prune(prune, objects.children, lambda key, content: objects.write(key, [content]), delete)
        return may_delete

    def list_after(self, prefix: str, after: CheckpointId) -> StoreListing:
        return make_listing(prefix, after, self.objects.children(prefix), self.objects.content)


def _skip(chunks: Iterator[bytes], offset: int) -> Iterator[bytes]:
    for chunk in chunks:
        if offset < len(chunk):
            yield chunk[offset:]
        offset = max(0, offset - len(chunk))
