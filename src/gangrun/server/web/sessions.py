"""Browsers' sessions, and the one-time codes that begin them.

A session is a cookie and a key, and neither counts alone. Scripts cannot read the cookie. The key lies in
the page's own storage, so another site cannot forge a request, and another port of the same host, which
browsers do send the cookie to, gains nothing by it. Both are signed and not stored: they outlive a restart
of the server, and end with the token that signed them.
"""

import hmac
import secrets
import time
from urllib.parse import parse_qs

from litestar.enums import ScopeType
from litestar.types import Scope

from gangrun.model.errors import DeniedError

CODE_S = 300
SESSION_S = 7 * 86400
KEY_NAME = "gang-session-key"
"""A header; for a download, which cannot have one, a query parameter."""
_PENDING_CODES = 1000


class Sessions:
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()
        self._codes: dict[str, tuple[str, float]] = {}
        # Clusters that are reached through one host name share a cookie jar.
        self.cookie_name = f"gang-{self._sign('name', '')[:12]}"

    def make_code(self, user: str, now: float) -> str:
        if len(self._codes) >= _PENDING_CODES:
            del self._codes[next(iter(self._codes))]
        code = secrets.token_urlsafe(24)
        self._codes[code] = (user, now + CODE_S)
        return code

    def redeem(self, code: str, now: float) -> tuple[str, str, str]:
        """The user, the cookie's value and the key."""
        user, deadline = self._codes.pop(code, ("", 0.0))
        if now >= deadline:
            raise DeniedError("This link has been used, or has expired: `gang ui` makes a new one.")
        claim = f"{int(now + SESSION_S)}.{secrets.token_hex(16)}"
        return user, f"{claim}.{self._sign('cookie', claim)}", self._sign("key", claim)

    def is_valid(self, cookie: str, key: str, now: float) -> bool:
        claim, _, signature = cookie.rpartition(".")
        expected = f"{self._sign('cookie', claim)} {self._sign('key', claim)}"
        signed = hmac.compare_digest(f"{signature} {key}".encode(), expected.encode())
        return signed and now < int(claim.partition(".")[0])

    def admits(self, scope: Scope) -> bool:
        if scope["type"] != ScopeType.HTTP:
            return False
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        key = headers.get(KEY_NAME, "")
        if not key and scope.get("method") == "GET":
            key = parse_qs(scope["query_string"].decode("latin-1")).get(KEY_NAME, [""])[0]
        cookies = (pair.strip().partition("=") for pair in headers.get("cookie", "").split(";"))
        return any(
            name == self.cookie_name and self.is_valid(value, key, time.time()) for name, _, value in cookies
        )

    def _sign(self, purpose: str, claim: str) -> str:
        return hmac.new(self._secret, f"dashboard {purpose} {claim}".encode(), "sha256").hexdigest()
