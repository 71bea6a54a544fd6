"""`gang queues`."""

import click
import msgspec

from gangrun.cli import output
from gangrun.cli.context import existing_client, json_option, server_options
from gangrun.cli.nodes import NO_CLUSTER
from gangrun.model.policy import QueuePolicy
from gangrun.model.units import format_duration


@click.command()
@json_option
@server_options
def queues(as_json: bool) -> None:
    """List the queues, with their nodes, jobs and rules.

    \b
    Example:
      gang queues
    """
    client = existing_client()
    found = client.queues() if client else []
    if as_json:
        output.print_json(found)
    elif found:
        rows = [
            (
                queue.name,
                f"{queue.ready_nodes}/{queue.nodes}",
                f"{queue.free_gpus}/{queue.gpus}" if queue.gpus else "-",
                queue.running,
                queue.queued,
                _rules(queue.policy),
            )
            for queue in found
        ]
        output.print_table(("NAME", "READY NODES", "FREE GPUS", "RUNNING", "QUEUED", "POLICY"), rows)
    else:
        output.aside("No queues yet: `gang agent --queue NAME` makes one." if client else NO_CLUSTER)


def _rules(policy: QueuePolicy) -> str:
    """What differs from the defaults, under the keys of `gang policy`."""
    usual = msgspec.to_builtins(QueuePolicy())
    rules = []
    for name, value in msgspec.to_builtins(policy).items():
        if value == usual.get(name):
            continue
        if name.endswith("_s") and value is not None:
            name, value = name.removesuffix("_s"), format_duration(value)
        rules.append(f"{name}={value}")
    return ", ".join(rules)
