"""The options that say where a cluster's state is."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def storage_options(command: F) -> F:
    database = click.option(
        "--db",
        metavar="URL",
        envvar="GANG_DB",
        show_envvar=True,
        help="PostgreSQL, like postgresql://gang@db/gang, in place of SQLite in the data folder.",
    )
    blobs = click.option(
        "--blobs",
        metavar="DIR|URL",
        callback=_place,
        help="A shared folder or s3://bucket/prefix, for code, results, checkpoints and keys.",
    )
    return database(blobs(command))


def _place(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    if text.startswith("s3://"):
        return text.rstrip("/") if text.removeprefix("s3://").strip("/") else text
    if "://" in text or not text.strip():
        raise click.BadParameter("give a folder, or s3://bucket/prefix")
    return os.path.abspath(os.path.expanduser(text))
