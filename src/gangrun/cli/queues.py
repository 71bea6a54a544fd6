"""`gang queues`."""

import click

from gangrun.cli import output
from gangrun.cli.context import existing_client, json_option, server_options
from gangrun.cli.nodes import NO_CLUSTER
from gangrun.client.policy_file import changed_settings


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
                ", ".join(changed_settings(queue.policy)),
            )
            for queue in found
        ]
        output.print_table(("NAME", "READY NODES", "FREE GPUS", "RUNNING", "QUEUED", "POLICY"), rows)
    else:
        output.aside("No queues yet: `gang agent --queue NAME` makes one." if client else NO_CLUSTER)
