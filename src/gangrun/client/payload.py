"""Sending files that a job needs beside the user's own."""

import hashlib
from collections.abc import Mapping

from gangrun.client.client import Client
from gangrun.model.errors import InvalidError
from gangrun.model.files import FileEntry, Manifest
from gangrun.model.units import format_size
from gangrun.transport.blobs import put_manifest, upload


def send_payload(client: Client, files: Mapping[str, bytes], what: str) -> str:
    """Returns the spec's `payload`. `what` names it in an error."""
    size, limit = sum(map(len, files.values())), client.info().max_snapshot_bytes
    if size > limit:
        raise InvalidError(
            f"{what} takes {format_size(size)}, over the server's limit of {format_size(limit)}: "
            "put large data where the nodes can read it, and pass its path."
        )
    entries = [FileEntry(path, hashlib.sha256(data).hexdigest(), len(data)) for path, data in files.items()]
    client.patiently(lambda link: upload(link, {entry.digest: files[entry.path] for entry in entries}))
    return client.patiently(lambda link: put_manifest(link, Manifest(entries)))
