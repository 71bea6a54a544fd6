"""An application on a socket, with uvicorn."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from litestar.types import ASGIApp

from gangrun import __version__
from gangrun.server.api.requests import MAX_MESSAGE_BYTES
from gangrun.transport.protocol import KEEP_ALIVE_S, VERSION_HEADER


@asynccontextmanager
async def serving(app: ASGIApp, listening: socket.socket, tls: ssl.SSLContext | None) -> AsyncIterator[None]:
    """The socket stays open. uvicorn's `serve()` would take over signals, and wake ten times a second."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="httptools",
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=120,
        ws_ping_timeout=120,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        headers=[(VERSION_HEADER, __version__)],
        backlog=4096,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=3,
    )
    config.load()
    config.ssl = tls
    web = uvicorn.Server(config)
    web.lifespan = config.lifespan_class(config)
    await web.on_tick(0)  # Sets the headers.
    with listening.dup() as own:
        await web.startup([own])
        try:
            yield
        finally:
            # uvicorn raises if it is asked to close a WebSocket whose peer has just done so.
            for link in web.server_state.connections:
                if hasattr(link, "close_sent") and link.transport.is_closing():
                    link.close_sent = True
            await web.shutdown()
