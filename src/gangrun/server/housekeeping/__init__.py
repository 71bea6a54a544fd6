"""Deleting what is no longer wanted, and backups."""
