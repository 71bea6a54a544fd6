"""Jobs' metrics and use of resources: one SQLite file a job, outside the database."""
