"""An agent's data folder: held by one agent at a time, and the source of its identity."""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from gangrun.model.errors import ConflictError, InvalidError
from gangrun.transport.disk import disk_errors, write_file

_FORMAT = 1


class Identity(msgspec.Struct, frozen=True):
    format: int
    agent_id: str
    incarnation: int
    """Rises with each start."""


@contextmanager
def occupy(data: Path) -> Iterator[Identity]:
    with disk_errors(f"use {data} as the agent's data folder"):
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        for private in ("jobs", "blobs"):  # users' code and variables, in a folder that may have existed
            (data / private).mkdir(mode=0o700, exist_ok=True)
        lock = os.open(data / "agent.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(f"Another agent is using {data}: give this one its own --data.") from None
        yield _next_identity(data / "identity.json")
    finally:
        os.close(lock)


def assume(data: Path, agent_id: str) -> None:
    """Makes the agent that next uses this new folder the successor of any earlier one with that id."""
    with disk_errors(f"use {data} as the agent's data folder"):
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_file(data / "identity.json", msgspec.json.encode(Identity(_FORMAT, agent_id, int(time.time()))))


def _next_identity(path: Path) -> Identity:
    try:
        last = msgspec.json.decode(path.read_bytes(), type=Identity)
    except FileNotFoundError:
        last = Identity(_FORMAT, uuid.uuid4().hex, 0)
    except msgspec.DecodeError:
        raise InvalidError(f"{path} is damaged: delete it, and the node joins as a new one.") from None
    if last.format > _FORMAT:
        raise InvalidError(
            f"{path.parent} was written by a newer gangrun: upgrade this one, or use another --data."
        )
    identity = Identity(_FORMAT, last.agent_id, last.incarnation + 1)
    with disk_errors(f"write {path}"):
        write_file(path, msgspec.json.encode(identity))
    return identity
