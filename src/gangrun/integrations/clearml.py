"""Makes a gang of a ClearML task, with no gangrun server."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from gangrun.worker.identity import run_folder

__all__ = ["become_gang"]


def become_gang(nodes: int, **options: Any) -> None:
    """Call it just after `Task.init`. When a ClearML worker runs the task, it then runs on so many workers.

    The script starts again as the ranks, and only in them does this call return. Anywhere else it records its
    arguments as the task's `Gang` parameters, which a clone may change, and returns.

    The options are those of `gang launch`, such as `gpus`, `procs`, `retries` and `hang_timeout`; `queue`,
    where the other workers come from; and `gather`, how long a part of the gang is kept waiting for the rest.
    """
    from clearml import Task

    task = Task.current_task()
    if task is None:
        raise RuntimeError("There is no ClearML task yet: call become_gang() after Task.init().")
    settings = {"nodes": nodes, "gpus": "all", "procs": "", "queue": "", **options}
    # As text, or ClearML would hold an edited value to the type of the script's.
    texts = {name: "" if value is None else str(value) for name, value in settings.items()}
    chosen = dict(task.connect(texts, name="Gang"))
    if task.running_locally() or run_folder() is not None:
        return
    task.close()
    sys.stdout.flush()
    sys.stderr.flush()
    command = [sys.executable, *sys.orig_argv[1:]]
    os.execv(sys.executable, [sys.executable, "-m", "gangrun.launch.clearml", json.dumps(chosen), *command])
