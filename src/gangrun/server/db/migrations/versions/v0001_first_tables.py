"""The first tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text, text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        Column("id", Text, primary_key=True),
        Column("serial", BigInteger, nullable=False),
        Column("array_id", Text),
        Column("array_index", Integer),
        Column("user", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("queue", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("ended_at", Double),
        Column("expired", Integer, nullable=False),
        Column("snapshot", Text),
        Column("payload", Text),
        Column("borrows", Text),
        Column("document", Text, nullable=False),
    )
    op.create_index("jobs_by_age", "jobs", ["serial", "array_index", "name"])
    op.create_index("jobs_by_state", "jobs", ["state", "serial", "array_index"])
    op.create_index("jobs_by_user", "jobs", ["user", "serial", "array_index", "state", "name"])
    op.create_index("jobs_by_queue", "jobs", ["queue", "serial", "array_index", "state"])
    op.create_index("jobs_by_end", "jobs", ["ended_at", "expired"])
    op.create_index("jobs_by_user_and_end", "jobs", ["user", "ended_at"])
    op.create_index("jobs_by_queue_and_end", "jobs", ["queue", "ended_at"])
    borrows = text("borrows IS NOT NULL")
    op.create_index("jobs_by_loan", "jobs", ["borrows"], sqlite_where=borrows, postgresql_where=borrows)
    op.create_index("jobs_by_array", "jobs", ["array_id", "serial", "array_index"])
    op.create_table(
        "submissions",
        Column("user", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("document", Text, nullable=False),
    )
    op.create_table(
        "results",
        Column("job", Text, primary_key=True),
        Column("node", Text, primary_key=True),
        Column("attempt", Integer, nullable=False),
        Column("document", Text, nullable=False),
    )
    op.create_table(
        "usage",
        Column("job", Text, primary_key=True),
        Column("attempt", Integer, primary_key=True),
        Column("user", Text, nullable=False),
        Column("queue", Text, nullable=False),
        Column("start", Double, nullable=False),
        Column("end", Double, nullable=False),
        Column("gpus", Integer, nullable=False),
        Column("millicpus", BigInteger, nullable=False),
    )
    op.create_index("usage_by_end", "usage", ["end"])
    op.create_table(
        "tokens", Column("digest", Text, primary_key=True), Column("document", Text, nullable=False)
    )
    op.create_table(
        "sessions",
        Column("digest", Text, primary_key=True),
        Column("token", Text, nullable=False),
        Column("user", Text, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
    op.create_table(
        "audit",
        Column("serial", BigInteger, primary_key=True, autoincrement=False),
        Column("time", Double, nullable=False),
        Column("user", Text),
        Column("target", Text, nullable=False),
        Column("document", Text, nullable=False),
    )
    for table in ("nodes", "allocations", "settings"):
        op.create_table(
            table, Column("name", Text, primary_key=True), Column("document", Text, nullable=False)
        )
    op.create_table(
        "leftovers",
        Column("job", Text, primary_key=True),
        Column("kind", Text, primary_key=True),
        Column("document", Text, nullable=False),
    )
    op.create_table(
        "blobs",
        Column("digest", Text, primary_key=True),
        Column("size", BigInteger, nullable=False),
        Column("wanted_at", Double, nullable=False),
    )
    op.create_table(
        "log_pieces",
        Column("log", Text, primary_key=True),
        Column("end", BigInteger, primary_key=True),
        Column("attempt", Integer, nullable=False),
        Column("node", Text, nullable=False),
        Column("spool_end", BigInteger, nullable=False),
        Column("data", LargeBinary, nullable=False),
    )
    op.create_table(
        "metric_pieces",
        Column("job", Text, primary_key=True),
        Column("serial", BigInteger, primary_key=True),
        Column("image", Boolean, nullable=False),
        Column("resumed_step", BigInteger),
        Column("data", LargeBinary, nullable=False),
    )
