"""The server as a process of its own."""

import asyncio
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import suppress

import uvloop

from gangrun.server.server import Server
from gangrun.server.settings import ServerSettings


def serve(settings: ServerSettings, on_listening: Callable[[Server], None]) -> None:
    """Until SIGTERM or SIGINT."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    with suppress(OSError, ValueError):  # Each node holds several sockets.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with Server(settings).running() as server:
            on_listening(server)
            await stop.wait()

    uvloop.run(run())
