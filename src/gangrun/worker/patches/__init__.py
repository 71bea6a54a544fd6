"""Files that adapt a library just after a job imports it. See `Framework.patches`."""
