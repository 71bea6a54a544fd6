"""Jobs' output: one append-only log a job, in a file or in PostgreSQL."""
