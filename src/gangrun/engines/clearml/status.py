"""What a task's status means."""

from gangrun.engines.clearml.api import Document

FIELDS = ("status", "status_reason", "status_message")
OUR_REASON = "gangrun"
"""Given for each change that gangrun makes, so that it does not take one of them for a user's."""
WAITING = ("created", "queued")
_WATCHDOG_REASON = "Forced stop (non-responsive)"


def aborted(task: Document) -> bool:
    """By a user. ClearML itself stops a task of which it has heard nothing for two hours."""
    if task["status"] == "in_progress":
        return bool(task.get("status_message") == "stopping")
    return task["status"] == "stopped" and task.get("status_reason") not in (OUR_REASON, _WATCHDOG_REASON)
