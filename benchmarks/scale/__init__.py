"""The server and the core alone, at a size and at ten times that size."""
