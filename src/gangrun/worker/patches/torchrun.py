"""Makes torchrun span the whole gang, even inside a script or with other flags, or says why it cannot."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from typing import Any

from gangrun.worker.errors import LaunchError

_TORCHS_MONITOR_S, _MONITOR_S = 0.1, 0.02
"""How often torchrun looks for a failed worker. A restart waits for that."""


def patch(api: Any) -> None:
    launch_agent = api.launch_agent

    @functools.wraps(launch_agent)
    def launch_in_gang(config: Any, *args: Any, **kwargs: Any) -> Any:
        if sys.modules["torch.distributed"].is_initialized() and os.environ["GROUP_WORLD_SIZE"] != "1":
            raise LaunchError(
                "the program joined the job's process group, and then started a launcher whose workers need "
                "the same ranks: make the script that it launches the job's command."
            )
        _fit_processes(config.nproc_per_node)
        _span_nodes(config)
        if getattr(config, "monitor_interval", None) == _TORCHS_MONITOR_S:
            config.monitor_interval = _MONITOR_S
        try:
            return launch_agent(config, *args, **kwargs)
        except Exception as error:
            if os.path.basename(sys.argv[0]) in ("torchrun", "accelerate", "accelerate-launch"):
                atexit.register(_exit_at_once, getattr(error, "sigval", 0))
            raise

    api.launch_agent = launch_in_gang


def _exit_at_once(signal: int) -> None:
    """The launcher has ended its workers and printed why. Unloading torch would only delay the restart."""
    sys.stdout.flush()
    sys.stderr.flush()
    uncaught = hasattr(sys, "last_value")
    os._exit(128 + signal if signal and not uncaught else 1)  # the statuses of accelerate and of Python


def _fit_processes(asked: int) -> None:
    env = os.environ
    booked = int(env["LOCAL_WORLD_SIZE"])
    if "PET_NNODES" not in env:
        raise LaunchError(
            f"torchrun was started by each of this node's {booked} ranks, which would multiply them: "
            "add `--framework torchrun` to `gang run`, which then runs the command once on each node."
        )
    if asked == booked:
        return
    advice = f"give `gang run` the options `--procs {asked} --framework torchrun`"
    if booked > 1:
        raise LaunchError(f"torchrun would start {asked} on each node, but the job has {booked}: {advice}.")
    _say(
        f"torchrun starts {asked} processes in place of one rank. For logs by rank and checkpoints, {advice}."
    )
    env["PL_TRAINER_DEVICES"] = env["LOCAL_SIZE"] = str(asked)


def _span_nodes(config: Any) -> None:
    env = os.environ
    nodes, node_rank = int(env["GROUP_WORLD_SIZE"]), int(env["GROUP_RANK"])
    if nodes == 1:
        return
    if config.max_nodes != nodes:
        _say(f"torchrun spans the job's {nodes} nodes, though it was told of {config.max_nodes}.")
    address = env["PET_MASTER_ADDR"]
    config.min_nodes = config.max_nodes = nodes
    config.run_id, config.rdzv_backend = env["PET_RDZV_ID"], "static"
    config.rdzv_endpoint = f"{f'[{address}]' if ':' in address else address}:{env['PET_MASTER_PORT']}"
    config.rdzv_configs["rank"] = node_rank


def _say(text: str) -> None:
    print(f"gangrun: {text}", file=sys.stderr)
