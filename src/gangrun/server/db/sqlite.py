"""The database as a file in the data folder."""

import fcntl
import logging
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError

from gangrun.model.errors import GangError, StorageError
from gangrun.server.db.database import Database, refuse_newer
from gangrun.server.db.sqlite_repair import mark_damaged
from gangrun.util.atomic_files import PartialFile, disk_errors

FILE = "state.db"
_log = logging.getLogger(__name__)


class SqliteDatabase(Database):
    """A database in one SQLite file, used by one server."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._backup_lock = path.with_name("backup.lock")
        self._looking_for_backup = threading.Lock()  # Two threads would take each other for a backup.
        if not path.exists():  # Jobs' variables may hold secrets.
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        engine = create_engine(
            URL.create("sqlite", database=str(path)), pool_size=4, max_overflow=-1, pool_use_lifo=True
        )
        event.listen(engine, "connect", _configure)
        event.listen(engine, "handle_error", self._note_damage)
        super().__init__(engine, _describe(path.parent))

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with super().writing() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def migrate(self) -> None:
        super().migrate()
        with self.reading() as connection:  # `check_format` ignores the WAL, and must see the new format.
            connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)")

    @contextmanager
    def backing_up(self) -> Iterator[Connection]:
        with disk_errors(f"write {self._backup_lock}"):
            lock = os.fdopen(os.open(self._backup_lock, os.O_RDONLY | os.O_CREAT, 0o644))
        with lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            with self.reading() as connection:
                connection.exec_driver_sql("BEGIN")
                yield connection

    def may_delete_files(self) -> bool:
        with self._looking_for_backup, disk_errors(f"read {self._backup_lock}"):
            try:
                with self._backup_lock.open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except FileNotFoundError:
                pass
            except BlockingIOError:
                return False
        return True

    def _before_migrating(self, revision: str) -> None:
        copy = self._path.with_name(f"state-format-{revision}.db")
        with disk_errors(f"back up {self._path} before upgrading it"):
            copy_file(self._path, copy)
        _log.warning("Upgrading the database. The old one is kept as %s.", copy)

    def _note_damage(self, context: ExceptionContext) -> None:
        if type(context.original_exception) is sqlite3.DatabaseError:
            mark_damaged(self._path)

    def _explain(self, verb: str, error: DBAPIError) -> GangError:
        advice = "free some space there, or check the disk"
        if type(error.orig) is sqlite3.DatabaseError:
            advice = "restart the server, which rebuilds the database, or restore it from a backup"
        return StorageError(
            f"The server cannot {verb} its database {self._path} ({error.orig}), "
            f"so nothing was changed: {advice}."
        )


def check_format(data: Path) -> None:
    """Refuses a newer release's data folder. Writes nothing there, not even a lock file."""
    address = f"{(data / FILE).absolute().as_uri()}?mode=ro&immutable=1"
    with suppress(sqlite3.Error, UnicodeError), closing(sqlite3.connect(address, uri=True)) as connection:
        for (revision,) in connection.execute("SELECT version_num FROM alembic_version"):
            refuse_newer(revision, _describe(data))


def copy_file(source: Path, destination: Path) -> None:
    """Makes a consistent copy of an SQLite file, which may be in use."""
    # Reading a database in WAL mode creates files beside it, which a backup's disk may not allow.
    frozen = not os.access(source.parent, os.W_OK) and not Path(f"{source}-wal").exists()
    address = f"{source.absolute().as_uri()}?{'immutable=1' if frozen else 'mode=rw'}"
    with PartialFile(destination.parent, 0o600) as draft:
        try:
            with (
                closing(sqlite3.connect(address, uri=True)) as original,
                closing(sqlite3.connect(draft.path)) as copy,
            ):
                original.backup(copy)
        except (sqlite3.Error, UnicodeError) as error:
            raise StorageError(
                f"Cannot copy {source} to {destination} ({error}): check both disks, and their free space."
            ) from None
        draft.publish(destination, durable=True)


def _describe(data: Path) -> str:
    return f"The data folder {data}"


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # By default, the driver would run DDL outside the transaction.
    # One damaged byte in a value must not fail the whole query.
    connection.text_factory = partial(bytes.decode, errors="replace")
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
    connection.execute(f"PRAGMA journal_size_limit={16 << 20}")
