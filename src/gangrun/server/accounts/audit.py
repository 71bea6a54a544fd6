"""The audit log: who changed what, and who was refused."""

import asyncio
import logging

import msgspec
from sqlalchemy import or_, select

from gangrun.model.accounts import AuditEntry
from gangrun.model.errors import GangError
from gangrun.server.db import schema
from gangrun.server.db.database import Database
from gangrun.server.db.state import append_audit, to_document

_log = logging.getLogger(__name__)


class AuditLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: list[AuditEntry] = []

    async def record(self, entry: AuditEntry) -> None:
        """Entries of one turn of the loop share a commit. What cannot be stored goes in the server's log."""
        self._unwritten.append(entry)
        try:
            await asyncio.sleep(0)
        finally:
            self._write()

    def read(
        self, *, user: str | None, target: str | None, since: float, until: float | None, limit: int
    ) -> list[AuditEntry]:
        """The last `limit` of those that match, oldest first. It blocks."""
        audit = schema.audit.c
        query = select(audit.document).where(audit.time >= since).order_by(audit.serial.desc()).limit(limit)
        if until is not None:
            query = query.where(audit.time < until)
        if user is not None:
            query = query.where(audit.user == user)
        if target is not None:  # An array's id finds its members' entries too, and the reverse.
            array = target.partition(".")[0] if target.replace(".", "").isdigit() else target
            members = audit.target.startswith(f"{target}.", autoescape=True)
            query = query.where(or_(audit.target.in_([target, array]), members))
        with self._database.reading() as connection:
            documents = connection.scalars(query).all()
        return [msgspec.json.decode(document, type=AuditEntry) for document in reversed(documents)]

    def _write(self) -> None:
        entries, self._unwritten = self._unwritten, []
        if not entries:
            return
        try:
            with self._database.writing() as connection:
                append_audit(connection, entries)
        except GangError as error:
            _log.error("%s The audit log lacks: %s", error, " ".join(map(to_document, entries)))
