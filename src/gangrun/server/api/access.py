"""Who may call what. A route that says nothing is the administrator's alone."""

import hmac
import time
from typing import Any

from litestar.connection import ASGIConnection
from litestar.enums import ScopeType
from litestar.exceptions import NotAuthorizedException, PermissionDeniedException
from litestar.handlers import BaseRouteHandler
from litestar.types import ASGIApp, Receive, Scope, Send

from gangrun.server.web.sessions import Sessions
from gangrun.transport.token import Token

ADMIN, AGENT = "admin", "agent"
FOR_ANYONE = {"roles": (ADMIN, AGENT, None)}
FOR_AGENTS = {"roles": (ADMIN, AGENT)}


class Gate:
    """Wraps the application: finds each caller's role, and keeps track of clients' requests."""

    def __init__(self, app: ASGIApp, tokens: dict[str, Token], sessions: Sessions) -> None:
        self._app = app
        self._sessions = sessions
        self._secrets = {role: token.secret.encode() for role, token in tokens.items()}
        self._in_flight = 0
        self._last_request_at = time.monotonic()

    @property
    def last_request_at(self) -> float:
        return time.monotonic() if self._in_flight else self._last_request_at

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authorization = dict(scope["headers"]).get(b"authorization")
        if authorization is None:
            role = ADMIN if self._sessions.admits(scope) else None
        else:
            role = self._role(authorization)
        scope["state"]["role"] = role
        if role != ADMIN or scope["type"] != ScopeType.HTTP:
            await self._app(scope, receive, send)
            return
        self._in_flight += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._in_flight -= 1
            self._last_request_at = time.monotonic()

    def _role(self, authorization: bytes) -> str | None:
        scheme, _, token = authorization.partition(b" ")
        secret = token.rpartition(b"_")[2].strip()
        for role, expected in self._secrets.items():
            if scheme.lower() == b"bearer" and hmac.compare_digest(secret, expected):
                return role
        return None


def role_of(connection: ASGIConnection[Any, Any, Any, Any]) -> str | None:
    role: str | None = connection.scope["state"]["role"]
    return role


async def check_role(connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
    role = role_of(connection)
    if role in handler.opt.get("roles", (ADMIN,)):
        return
    if role == AGENT:
        raise PermissionDeniedException(
            "This is the agents' token, which only joins nodes: use the server's admin.token."
        )
    problem = "The token is not this server's" if "authorization" in connection.headers else "No token came"
    raise NotAuthorizedException(
        f"{problem}: use admin.token (for an agent, agent.token) from the server's data folder."
    )
