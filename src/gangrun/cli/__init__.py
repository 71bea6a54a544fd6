"""The `gang` command."""
