"""ClearML: its queues as an engine, and what the mirror shares with that."""

from gangrun.engines.clearml.engine import ClearML

__all__ = ["ClearML"]
