"""Snapshots' and results' files, named by their SHA-256. All of it blocks."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from gangrun.model.errors import InvalidError, NotFoundError
from gangrun.model.files import Manifest
from gangrun.model.units import format_size
from gangrun.transport import pack
from gangrun.transport.disk import PartialFile, disk_errors, read_chunks, sync
from gangrun.transport.folders import check_paths

_MAX_MANIFEST = 128 << 20
_SYNC_GROUP = 256


class BlobStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.incoming = root / "incoming"
        root.mkdir(mode=0o700, exist_ok=True)
        shutil.rmtree(self.incoming, ignore_errors=True)
        self.incoming.mkdir(exist_ok=True)

    def path(self, digest: str) -> Path:
        return self.root / digest[:2] / digest

    def size(self, digest: str) -> int | None:
        try:
            return os.stat(f"{self.root}/{digest[:2]}/{digest}").st_size
        except FileNotFoundError:
            return None

    def missing(self, digests: list[str]) -> list[str]:
        return [digest for digest in digests if self.size(digest) is None]

    def sizes(self, digests: list[str]) -> list[int]:
        sizes = []
        for digest in digests:
            if (size := self.size(digest)) is None:
                raise NotFoundError(f"The server has no blob {digest}: submit the job again to send it.")
            sizes.append(size)
        return sizes

    def packed(self, digests: list[str], sizes: list[int]) -> Iterator[bytes]:
        for digest, size in zip(digests, sizes, strict=True):
            yield pack.header(digest, size)
            yield from read_chunks(self.path(digest))

    def check_whole(self, manifest: Manifest) -> None:
        check_paths(manifest)
        for entry in manifest.files:
            if self.size(entry.digest) != entry.size:
                raise InvalidError(f"The server lacks the content of {entry.path!r}: upload it first.")

    def check_snapshot(self, digest: str, limit: int) -> None:
        size = self.size(digest)
        if size is None:
            raise InvalidError(f"The server has no snapshot {digest}: upload it first.")
        if size > _MAX_MANIFEST:
            raise InvalidError("The snapshot lists too many files: add its data folders to .gitignore.")
        try:
            manifest = msgspec.json.decode(self.path(digest).read_bytes(), type=Manifest)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidError(f"Blob {digest} is no snapshot ({error}): upload a manifest.") from None
        sizes: Counter[str] = Counter()
        for entry in manifest.files:
            sizes["".join(entry.path.partition("/")[:2])] += entry.size
        if sizes.total() > limit:
            largest = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.most_common(3))
            raise InvalidError(
                f"The snapshot holds {format_size(sizes.total())}, above the limit of {format_size(limit)} "
                f"(largest: {largest}): add what is not code to .gitignore, or use --workdir."
            )
        self.check_whole(manifest)


class BlobUpload:
    """Takes in one pack. A blob gets its name only once its content is on disk."""

    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self._unpacker = pack.Unpacker(store.incoming, self._received)
        self._unsynced: list[tuple[str, PartialFile]] = []
        self._folders: set[Path] = set()
        self._doing = f"store files in the server's folder {store.root}"

    def feed(self, data: bytes) -> None:
        with disk_errors(self._doing):
            self._unpacker.feed(data)

    def finish(self) -> None:
        if not self._unpacker.whole:
            raise InvalidError("The upload ends in the middle of a blob: send it again.")
        with disk_errors(self._doing):
            self._publish()
            for folder in (*self._folders, self._store.root):
                sync(folder)

    def close(self) -> None:
        self._unpacker.close()
        for _, file in self._unsynced:
            file.discard()

    def _received(self, digest: str, file: PartialFile) -> None:
        self._unsynced.append((digest, file))
        if len(self._unsynced) == _SYNC_GROUP:
            self._publish()

    def _publish(self) -> None:
        # Starting all the writes before waiting for any lets the file system commit them together.
        for _, file in self._unsynced:
            with suppress(OSError), file.path.open("rb", buffering=0) as written:
                os.posix_fadvise(written.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for _, file in self._unsynced:
            sync(file.path)
        for digest, file in self._unsynced:
            path = self._store.path(digest)
            if path.parent not in self._folders:
                path.parent.mkdir(exist_ok=True)
                self._folders.add(path.parent)
            file.publish(path)
        self._unsynced.clear()
