"""Opening the database, and bringing it up to date."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, create_engine, event, inspect, text
from sqlalchemy.exc import DBAPIError, IntegrityError, ProgrammingError

from gangrun.model.errors import ConflictError, StorageError
from gangrun.server.db.schema import REVISION


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        if not path.exists():  # Jobs' variables may hold secrets.
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        self._engine = create_engine(
            URL.create("sqlite", database=str(path)), pool_size=4, max_overflow=-1, pool_use_lifo=True
        )
        event.listen(self._engine, "connect", _configure)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """From any thread. Each statement sees the latest commit."""
        with self._errors("read"), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction, on disk when the block ends. Only the event loop's thread writes."""
        with self._errors("write"), self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def migrate(self) -> None:
        with self.reading() as connection:
            stamped = inspect(connection).has_table("alembic_version")
            revision = connection.scalar(text("SELECT version_num FROM alembic_version")) if stamped else None
        if revision == REVISION:
            return
        if revision is not None and revision > REVISION:
            raise ConflictError(
                f"The data folder {self._path.parent} was written by a newer gangrun: upgrade gangrun here."
            )
        from alembic import command, config  # Slow to import, and seldom needed.

        with self.writing() as connection:
            setup = config.Config(attributes={"connection": connection})
            setup.set_main_option("script_location", "gangrun.server.db:migrations")
            command.upgrade(setup, "head")

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (IntegrityError, ProgrammingError):
            raise
        except DBAPIError as error:
            damaged = type(error.orig) is sqlite3.DatabaseError
            advice = "restore it from a backup" if damaged else "free some space there, or check the disk"
            raise StorageError(
                f"The server cannot {verb} its database {self._path} ({error.orig}), "
                f"so nothing was changed: {advice}."
            ) from None


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # Left to itself, the driver would run DDL outside the transaction.
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
    connection.execute(f"PRAGMA journal_size_limit={16 << 20}")
