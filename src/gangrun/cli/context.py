"""Options that commands share, and the way from them to a client."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def _remember(ctx: click.Context, param: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.meta[f"gang.{param.name}"] = value


def server_options(command: F) -> F:
    """--server and --token, which may stand before or after the command's name."""
    for name, metavar, text in (
        ("--token", "TOKEN", "The token, in place of GANG_TOKEN or the saved login."),
        ("--server", "URL", "The server, in place of GANG_SERVER or the saved login."),
    ):
        option = click.option(name, metavar=metavar, help=text, expose_value=False, callback=_remember)
        command = option(command)
    return command
