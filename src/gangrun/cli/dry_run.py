"""`gang run --dry-run`."""

import re
import shlex
from collections.abc import Mapping

from gangrun.cli import output
from gangrun.client.dry_run import Process, preview
from gangrun.model.spec import JobSpec
from gangrun.model.units import count

_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_LONGEST_VALUE = 400


def show(spec: JobSpec) -> None:
    processes = preview(spec)
    common = {
        name: value
        for name, value in processes[0].env.items()
        if len(processes) > 1 and all(process.env.get(name) == value for process in processes)
    }
    output.note("Nothing is submitted. Addresses, ports, folders and GPU numbers are placeholders.")
    if spec.gpus == "all":
        output.note("With --gpus all, the nodes decide how many ranks there are. This shows one GPU a node.")
    output.say(f"Framework {spec.framework}, on {count(spec.max_nodes, 'node')}.")
    if common:
        output.say("\nEvery process:")
        _show_variables(common)
    for process in processes:
        output.say(f"\n{_title(process)} on node{process.node_rank}: {shlex.join(process.argv)}")
        _show_variables({name: value for name, value in process.env.items() if name not in common})
    if left_out := spec.max_nodes - len({process.node_rank for process in processes}):
        output.say(f"\nThe other {count(left_out, 'node')} are not shown.")


def _title(process: Process) -> str:
    ranks = process.ranks
    if len(ranks) > 1:
        return f"Launcher of ranks {ranks[0]} to {ranks[-1]}"
    return f"Rank {ranks[0]}" if ranks else "Helper"


def _show_variables(variables: Mapping[str, str]) -> None:
    for name, value in sorted(variables.items()):
        shown = "(hidden)" if _SECRET.search(name) else output.shorten(value, _LONGEST_VALUE)
        output.say(f"  {name}={shown}")
