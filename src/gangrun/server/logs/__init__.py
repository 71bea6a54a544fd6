"""Jobs' output: one append-only file a job, outside the database."""
