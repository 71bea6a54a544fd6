"""A long history for a server that is stopped."""

from msgspec.structs import replace

from gangrun.server.db import history, state
from gangrun.server.db.sqlite import SqliteDatabase

_BATCH = 5000


def add_finished_jobs(data, amount):
    """Copies of the newest job, which has ended, spread over the days before it."""
    database = SqliteDatabase(data / "state.db")
    (real,) = history.list_jobs(database, history.JobFilter(limit=1))
    serials = range(real.serial + 1, real.serial + 1 + amount)
    for first in range(0, amount, _BATCH):
        jobs = {
            str(serial): replace(
                real, id=str(serial), serial=serial, ended_at=real.ended_at - 10 * (serials[-1] - serial)
            )
            for serial in serials[first : first + _BATCH]
        }
        state.save(database, state.Changes(jobs=jobs, last_serial=serials[-1]))
    database.close()
