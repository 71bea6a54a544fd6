"""Deleting the blobs that nothing names. It blocks."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
from sqlalchemy import select, union

from gangrun.model.errors import DamagedError
from gangrun.model.files import Manifest, NodeResults
from gangrun.server.db import schema
from gangrun.server.db.database import Database
from gangrun.server.shelves.blobs import BlobShelf


def collect(database: Database, blobs: BlobShelf, stopped: Callable[[], bool]) -> int:
    """Returns how many went. A job that comes meanwhile has wanted its blobs, which spares them."""
    doomed = blobs.unwanted()
    for names in _named(database, blobs) if doomed else ():
        doomed.difference_update(names)
        if stopped() or not doomed:
            return 0
    if not database.may_delete_files():
        return 0
    return sum(blobs.delete_if_unwanted(digest) for digest in doomed if not stopped())


def _named(database: Database, blobs: BlobShelf) -> Iterator[list[str]]:
    jobs = schema.jobs.c
    with database.reading() as connection:
        folders = connection.scalars(union(select(jobs.snapshot), select(jobs.payload))).all()
        places = connection.execute(select(schema.results.c.job).distinct()).scalars().all()
    for digest in filter(None, folders):
        yield [digest]
        with suppress(DamagedError):  # A job without its manifest has no use for the files.
            yield _files(msgspec.json.decode(b"".join(blobs.read(digest)), type=Manifest))
    for job in places:
        with database.reading() as connection:
            documents = connection.scalars(select(schema.results.c.document).filter_by(job=job)).all()
        for document in documents:
            results = msgspec.json.decode(document, type=NodeResults)
            yield _files(results.workdir) + _files(results.output_dir)


def _files(manifest: Manifest) -> list[str]:
    return [entry.digest for entry in manifest.files]
