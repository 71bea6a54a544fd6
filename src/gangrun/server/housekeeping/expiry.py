"""Taking things from ended jobs.

The job's record changes first, in one commit with a row for each thing that is left over. The files follow
from those rows, so a crash between the two loses nothing and leaks nothing. These functions run on the event
loop, between the writer's batches, so that no job is resumed while they look at it.
"""

from collections.abc import Iterable

import msgspec
from sqlalchemy import Connection, delete, select

from gangrun.model.job import Belonging, Job
from gangrun.model.policy import Retention
from gangrun.server.db import schema
from gangrun.server.db.database import Database
from gangrun.server.db.state import job_row, mask_of, put, to_document

_AT_ONCE = 100
_jobs = schema.jobs.c


def lifetimes(retention: Retention) -> dict[Belonging | None, float]:
    """None stands for the job itself."""
    spans = {None: retention.jobs_s} | {kind: getattr(retention, f"{kind}_s") for kind in Belonging}
    return {kind: span for kind, span in spans.items() if span is not None}


def find_due(database: Database, kind: Belonging | None, ended_before: float) -> list[str]:
    """Some of the jobs that still have it. It blocks."""
    query = select(_jobs.id).where(_jobs.ended_at < ended_before).limit(_AT_ONCE)
    if kind is not None:
        query = query.where(_jobs.expired.bitwise_and(mask_of([kind])) == 0)
    with database.reading() as connection:
        return list(connection.scalars(query))


def expire(database: Database, ids: list[str], kind: Belonging | None, ended_before: float) -> None:
    still_due = select(_jobs.document).where(_jobs.id.in_(ids), _jobs.ended_at < ended_before)
    with database.reading() as connection:
        jobs = [msgspec.json.decode(document, type=Job) for document in connection.scalars(still_due)]
    if kind is None:
        remove(database, jobs)
        return
    with database.writing() as connection:
        _let_go(connection, jobs, [kind])
        for job in jobs:
            job.expired = [*job.expired, kind]
            if kind is Belonging.CHECKPOINTS:
                job.checkpoints, job.inherited = [], []
        put(connection, schema.jobs, [job_row(job) for job in jobs])


def remove(database: Database, jobs: list[Job]) -> None:
    """What they used stays on the books."""
    with database.writing() as connection:
        _let_go(connection, jobs, Belonging)
        connection.execute(delete(schema.jobs).where(_jobs.id.in_([job.id for job in jobs])))


def _let_go(connection: Connection, jobs: list[Job], kinds: Iterable[Belonging]) -> None:
    for kind in kinds:
        if kind is Belonging.RESULTS:
            ids = [job.id for job in jobs]
            connection.execute(delete(schema.results).where(schema.results.c.job.in_(ids)))
        elif kind is not Belonging.SNAPSHOTS:  # Blobs are shared, and go when nothing names them.
            owners = [job for job in jobs if job.attempts or kind is Belonging.LOGS]
            rows = [
                {"job": job.store_prefix, "kind": kind.value, "document": to_document(job)} for job in owners
            ]
            put(connection, schema.leftovers, rows)
