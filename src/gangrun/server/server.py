"""A server that runs inside the caller's event loop."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, closing

import uvicorn
from litestar.types import ASGIApp

from gangrun import __version__
from gangrun.core.core import Core
from gangrun.model.accounts import Role
from gangrun.model.spec import JobSpec
from gangrun.server import folder, listener
from gangrun.server.accounts.audit import AuditLog
from gangrun.server.accounts.job_tokens import JobTokens
from gangrun.server.accounts.sessions import Sessions
from gangrun.server.accounts.tokens import Tokens
from gangrun.server.accounts.vault import Vault
from gangrun.server.accounts.visits import Visits
from gangrun.server.api.app import make_app
from gangrun.server.api.gate import Gate
from gangrun.server.api.requests import MAX_MESSAGE_BYTES
from gangrun.server.blobs import BlobStore
from gangrun.server.db.database import Database
from gangrun.server.engines.driver import Driver
from gangrun.server.health import with_health
from gangrun.server.logs.writing import Logs
from gangrun.server.metrics.files import MetricFiles
from gangrun.server.services import Services
from gangrun.server.settings import ServerSettings
from gangrun.server.writer import Writer
from gangrun.transport.disk import disk_errors, sync, write_file
from gangrun.transport.protocol import KEEP_ALIVE_S, VERSION_HEADER
from gangrun.transport.stores.folder import FolderStore
from gangrun.transport.token import NO_CA

__all__ = ["Server", "ServerSettings"]


class Server:
    """Its URL, tokens and core are there inside `async with server.running()`. It handles no signals."""

    url: str
    admin_token: str
    agent_token: str

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.on_commit: list[Callable[[], None]] = []
        """Called after each batch of events."""
        self.before_submit: Callable[[JobSpec], Awaitable[None]] | None = None
        """Awaited before a job is submitted, rerun or resumed. It may refuse with a GangError."""
        self.in_front: Callable[[ASGIApp], ASGIApp] = lambda application: application
        """Given the server's ASGI application, returns the one to serve."""

    @property
    def core(self) -> Core:
        """To read only, and not to keep: a failed commit replaces it."""
        return self._writer.core

    @property
    def last_request_at(self) -> float:
        """When a client was last served, by `time.monotonic()`; now, while one is."""
        return self._gate.last_request_at

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Server"]:
        settings, data = self.settings, self.settings.data
        with folder.locked(data), ExitStack() as cleanup:
            with disk_errors(f"set up the data folder {data}"):
                (data / "url").unlink(missing_ok=True)
                socket = cleanup.enter_context(listener.bind(settings))
                self.url = listener.url_of(settings, socket)
                self._open(cleanup)
                tls = listener.tls_context(settings, self.url) if settings.tls else None
            web = await self._web_server(tls)
            await web.startup([socket])
            try:
                with disk_errors(f"write in the data folder {data}"):
                    write_file(data / "url", f"{self.url}\n".encode(), 0o644)
                yield self
            finally:
                (data / "url").unlink(missing_ok=True)
                self._writer.stop()
                await _shut_down(web)

    def _open(self, cleanup: ExitStack) -> None:
        settings, data = self.settings, self.settings.data
        database = cleanup.enter_context(closing(Database(data / "state.db")))
        database.migrate()
        ca, ca_hash = (None, NO_CA) if settings.private and not settings.tls else folder.ensure_ca(data)
        visits, vault = Visits(), Vault(data)
        tokens = Tokens(database, data, ca_hash, visits)
        self.admin_token, self.agent_token = tokens.in_folder[Role.ADMIN], tokens.in_folder[Role.AGENT]
        job_tokens = JobTokens(vault.derive("job tokens"), ca_hash, visits, lambda: self.core.cluster.jobs)
        self.on_commit.append(job_tokens.cut_off_ended)
        cleanup.callback(self.on_commit.remove, job_tokens.cut_off_ended)
        logs, blobs, checkpoints = (
            Logs(data / "logs"),
            BlobStore(data / "blobs"),
            FolderStore(data / "checkpoints"),
        )
        checkpoints.root.mkdir(mode=0o700, exist_ok=True)
        sync(data)
        self._writer = Writer(database, logs, checkpoints, self.on_commit)
        cleanup.callback(self._writer.stop)
        engines = Driver(self._writer, self.url, job_tokens.issue)
        self.on_commit.append(engines.on_commit)
        cleanup.callback(self.on_commit.remove, engines.on_commit)
        cleanup.callback(engines.stop)
        services = Services(
            settings=settings,
            url=self.url,
            ca=ca if settings.tls and settings.certificate is None else None,
            tokens=tokens,
            job_tokens=job_tokens,
            sessions=Sessions(database, tokens, visits, vault.derive("cookie name").hex()),
            visits=visits,
            audit=AuditLog(database),
            vault=vault,
            database=database,
            writer=self._writer,
            logs=logs,
            metrics=cleanup.enter_context(closing(MetricFiles(data / "metrics"))),
            blobs=blobs,
            checkpoints=checkpoints,
            before_submit=self._before_submit,
        )
        self._gate = Gate(make_app(services), services)

    async def _before_submit(self, spec: JobSpec) -> None:
        if self.before_submit:
            await self.before_submit(spec)

    async def _web_server(self, tls: ssl.SSLContext | None) -> uvicorn.Server:
        """Started without `serve()`, which would take over signals and wake ten times a second."""
        config = uvicorn.Config(
            self.in_front(with_health(self._gate, ready=True)),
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
        return web


async def _shut_down(web: uvicorn.Server) -> None:
    # uvicorn raises if it is asked to close a WebSocket whose peer has just done so.
    for link in web.server_state.connections:
        if hasattr(link, "close_sent") and link.transport.is_closing():
            link.close_sent = True
    await web.shutdown()
