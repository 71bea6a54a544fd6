"""Where checkpoint files are kept: on the server, in a shared folder, or in S3."""

from collections.abc import Mapping
from pathlib import Path

from gangrun.model.errors import DamagedError, InvalidError
from gangrun.model.spec import SERVER_STORE
from gangrun.transport.connection import Connection
from gangrun.transport.stores.base import Store
from gangrun.transport.stores.folder import FolderStore
from gangrun.transport.stores.s3 import S3Store
from gangrun.transport.stores.server import ServerStore

__all__ = ["DamagedError", "Store", "open_store"]


def open_store(store: str, connection: Connection, env: Mapping[str, str]) -> Store:
    """`env` is the job's: its AWS_* variables win over this process's."""
    if store == SERVER_STORE:
        return ServerStore(connection)
    if store.startswith("/") and "\0" not in store:
        return FolderStore(Path(store))
    if store.startswith("s3://"):
        return S3Store(store, env)
    raise InvalidError(
        f"{store!r} is not a checkpoint store: give `server`, an absolute path, or s3://bucket/prefix."
    )
