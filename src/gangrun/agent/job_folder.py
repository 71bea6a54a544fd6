"""A job's own folder on a node. It outlives attempts, and goes once the job's results are delivered."""

import asyncio
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from gangrun.agent import acting
from gangrun.agent.accounts import Account
from gangrun.agent.threads import abandonment_check
from gangrun.model.files import FileEntry, Manifest, NodeResults
from gangrun.model.wire import Prepare, RunId
from gangrun.transport import blobs, folders
from gangrun.transport.connection import Connection

_NEVER_RESULTS = {"__pycache__", ".venv"}
Stamps = dict[str, tuple[int, int]]
"""By path: size and modification time."""


class JobFolder:
    def __init__(self, parent: Path, run: RunId) -> None:
        self.id = RunId(run.job, run.uid, 0)
        self.path = parent / f"{run.job}-{run.uid}"
        self.work = self.path / "work"
        self.output = self.path / "output"
        self.payload = self.path / "payload"
        self.own_environment = self.path / "environment"
        self.setup_done = self.path / "setup-done"
        self.undelivered = self.path / "undelivered"
        """Exists while the folder may hold the only copy of something."""
        self._unpacked = self.path / "unpacked.json"
        self.account: Account | None = None
        """Whose it is, if not the agent's."""
        self.collecting: asyncio.Task[None] | None = None
        self.unwanted = False

    def attempt(self, number: int) -> Path:
        return self.path / f"attempt_{number}"

    def unpack(self, connection: Connection, snapshot: str, cache: Path) -> None:
        if self.work.exists():
            return
        draft = self._fetch(connection, snapshot, cache)
        stamps = {relative: _stamp(status) for relative, status in _walk(draft, []).items()}
        self._unpacked.write_bytes(msgspec.json.encode(stamps))
        draft.rename(self.work)

    def unpack_payload(self, connection: Connection, payload: str, cache: Path) -> None:
        if not self.payload.exists():
            self._fetch(connection, payload, cache).rename(self.payload)

    def _fetch(self, connection: Connection, digest: str, cache: Path) -> Path:
        manifest = blobs.get_manifest(connection, digest, cache)
        blobs.download(connection, (entry.digest for entry in manifest.files), cache)
        draft = Path(tempfile.mkdtemp(prefix="unpacking-", dir=self.path))
        folders.unpack(manifest, cache, draft)
        abandonment_check()()
        return draft

    def collect(self, connection: Connection, order: Prepare) -> list[str]:
        """Sends what the job has made. Returns the names of files that could not be sent."""
        unpacked: Stamps = {}
        # If a power failure took the list, the code is sent back too, and nothing is lost.
        with suppress(FileNotFoundError, msgspec.DecodeError):
            unpacked = msgspec.json.decode(self._unpacked.read_bytes(), type=Stamps)
        sources: dict[str, Path] = {}
        skipped: list[str] = []
        workdir = _describe(self.work, unpacked, sources, skipped)
        output_dir = _describe(self.output, {}, sources, skipped)
        if order.run.attempt > 1 or workdir != Manifest() or output_dir != Manifest():
            blobs.upload(connection, sources, abandonment_check())
            node = order.grant.node
            results = NodeResults(
                node=node,
                attempt=order.run.attempt,
                node_rank=order.node_rank,
                workdir=workdir,
                output_dir=output_dir,
            )
            connection.call(
                "PUT", f"/v1/jobs/{self.id.job}/results/{node}", results, params={"uid": self.id.uid}
            )
        return skipped


def remove(path: Path) -> None:
    """Even folders that a job made read-only."""
    shutil.rmtree(path, ignore_errors=True)
    # Root has no need of this, and a link could lead it astray.
    if path.exists() and (os.geteuid() != 0 or acting.current()):
        for parent, children, _ in os.walk(path):
            for child in (Path(parent, name) for name in children):
                with suppress(OSError):
                    if not child.is_symlink():
                        child.chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _walk(root: Path, unreadable: list[str]) -> dict[str, os.stat_result]:
    """Files and links, without following links."""

    def note(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            unreadable.append(os.path.relpath(error.filename, root))

    found = {}
    for parent, children, files in os.walk(root, onerror=note):
        children[:] = sorted(
            name for name in children if not (name in _NEVER_RESULTS or name.endswith(".egg-info"))
        )
        for name in (*children, *sorted(files)):
            path = os.path.join(parent, name)
            with suppress(FileNotFoundError):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    found[os.path.relpath(path, root)] = status
    return found


def _describe(root: Path, unchanged: Stamps, sources: dict[str, Path], skipped: list[str]) -> Manifest:
    check_wanted = abandonment_check()
    files, links = [], {}
    for relative, status in _walk(root, skipped).items():
        if unchanged.get(relative) == _stamp(status):
            continue
        check_wanted()
        # A name that is not UTF-8 cannot travel as it is, but its file must.
        name = os.fsencode(relative).decode(errors="backslashreplace")
        try:
            if stat.S_ISLNK(status.st_mode):
                links[name] = os.fsencode(os.readlink(root / relative)).decode(errors="backslashreplace")
            else:
                digest = blobs.digest_file(root / relative)
                sources[digest] = root / relative
                files.append(FileEntry(name, digest, status.st_size, bool(status.st_mode & stat.S_IXUSR)))
        except OSError:
            skipped.append(name)
    return Manifest(files, links)
