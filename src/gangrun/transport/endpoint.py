"""One server's address: whom to trust there, and the idle connections to it."""

import http.client
import os
import select
import socket
import ssl  # http.client loads it anyway
import threading
import time
from contextlib import suppress
from urllib.parse import quote, urlsplit
from weakref import WeakKeyDictionary

from gangrun.model.errors import InvalidError, UnreachableError
from gangrun.transport.protocol import DEFAULT_PORT, KEEP_ALIVE_S, host_port, is_loopback
from gangrun.transport.token import hash_ca

NETWORK_ERRORS = (OSError, http.client.HTTPException)
_CONNECT_S = 5.0
_MAX_IDLE = 8


class Endpoint:
    def __init__(self, address: str, ca_hash: str, *, wary: bool = False) -> None:
        """`wary`: there are others to try, so a frozen server should not be sent a request."""
        try:
            parts = urlsplit(address if "://" in address else f"//{address}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
            if not host or parts.scheme not in ("", "http", "https") or min(address) <= " ":
                raise ValueError(address)
        except ValueError:
            raise InvalidError(
                f"{address!r} is not a server's address: write it like https://head:{DEFAULT_PORT}."
            ) from None
        scheme = parts.scheme or ("http" if is_loopback(host) else "https")
        self.secure = scheme == "https"
        self.prefix = quote(parts.path.rstrip("/"), safe="/%")
        self._host = host
        self._port = port or {"": DEFAULT_PORT, "http": 80, "https": 443}[parts.scheme]
        self.url = f"{scheme}://{host_port(host, self._port)}{self.prefix}"
        self.tls: ssl.SSLContext | None = None
        """Set once a secure server has been verified."""
        self._ca_hash, self._wary = ca_hash, wary
        self._idle: list[tuple[http.client.HTTPConnection, float, int]] = []
        self._dialled_by: WeakKeyDictionary[http.client.HTTPConnection, int] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def take(self, timeout: float) -> tuple[http.client.HTTPConnection, bool]:
        """A verified connection, and whether it was used before."""
        link = self._take_idle()
        reused = link is not None
        try:
            link = link or self._dial(min(timeout, _CONNECT_S))
        except NETWORK_ERRORS as error:
            raise self.unreachable(error) from None
        link.sock.settimeout(timeout)
        with self._lock:
            self._dialled_by[link] = os.getpid()
        return link, reused

    def cut_off(self) -> None:
        """Wakes the threads that wait for this server, which may be frozen, now that another answers."""
        with self._lock:
            sockets = [link.sock for link, pid in self._dialled_by.items() if pid == os.getpid()]
        for own in filter(None, sockets):
            with suppress(OSError):  # Below TLS, whose state another thread is using.
                socket.socket.shutdown(own, socket.SHUT_RDWR)

    def give_back(self, link: http.client.HTTPConnection) -> None:
        with self._lock:
            if link.sock is not None and len(self._idle) < _MAX_IDLE:
                self._idle.append((link, time.monotonic(), os.getpid()))
                return
        link.close()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop()[0].close()

    def unreachable(self, error: Exception) -> UnreachableError:
        detail = getattr(error, "strerror", None) or "the connection was cut"
        advice = "check the address, and that `gang server` is running there"
        if isinstance(error, ssl.SSLCertVerificationError):
            detail = f"its certificate is not trusted: {error.verify_message}"
            advice = "use a name that is on the certificate, or point SSL_CERT_FILE at your site's CA"
        elif isinstance(error, ssl.SSLError) and error.reason in _NOT_TLS:
            detail, advice = "it does not speak HTTPS", "check the port, or write the address with http://"
        elif isinstance(error, TimeoutError):
            detail = "no answer in time"
        elif not self.secure and isinstance(error, ConnectionResetError | http.client.BadStatusLine):
            advice += ", or write the address with https:// if it uses TLS"
        return UnreachableError(f"Cannot reach the server at {self.url} ({detail}): {advice}.")

    def _take_idle(self) -> http.client.HTTPConnection | None:
        with self._lock:
            while self._idle:
                link, since, pid = self._idle.pop()
                closed = select.poll()
                closed.register(link.sock, select.POLLIN)
                if pid == os.getpid() and time.monotonic() - since < KEEP_ALIVE_S / 2 and not closed.poll(0):
                    return link
                link.close()
        return None

    def _dial(self, timeout: float) -> http.client.HTTPConnection:
        if not self.secure:
            link = self._connect(None, timeout)
            if self._wary:  # Its kernel would accept the connection all the same. TLS has a handshake.
                self._greet(link)
            return link
        if self.tls is not None:
            try:
                return self._connect(self.tls, timeout)
            except ssl.SSLCertVerificationError:
                pass  # The site may have changed between its own certificate and the cluster's.
        ca = self._fetch_ca(timeout)
        if ca is not None and hash_ca(ca) == self._ca_hash:
            # This CA signs nothing but the cluster's servers, so any name that reaches one will do.
            trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            trust.check_hostname = False
            trust.load_verify_locations(cadata=ca)
        else:
            trust = ssl.create_default_context()
        try:
            link = self._connect(trust, timeout)
        except ssl.SSLCertVerificationError:
            if ca is None or not trust.check_hostname:
                raise
            raise UnreachableError(
                f"The server at {self.url} is not the one that issued this token (its certificate authority "
                "differs): check the address, or take the token from that server's data folder."
            ) from None
        self.tls = trust
        return link

    def _greet(self, link: http.client.HTTPConnection) -> None:
        try:
            link.request("GET", f"{self.prefix}/healthz")
            link.getresponse().read()
            if link.sock is None:
                link.connect()
        except BaseException:
            link.close()
            raise

    def _fetch_ca(self, timeout: float) -> bytes | None:
        """From a server that is not verified yet, so no token goes along."""
        anyone = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        anyone.check_hostname = False
        anyone.verify_mode = ssl.CERT_NONE
        link = self._connect(anyone, timeout)
        try:
            link.request("GET", f"{self.prefix}/v1/ca")
            reply = link.getresponse()
            return ssl.PEM_cert_to_DER_cert(reply.read(16384).decode()) if reply.status == 200 else None
        except ValueError:
            return None
        finally:
            link.close()

    def _connect(self, trust: ssl.SSLContext | None, timeout: float) -> http.client.HTTPConnection:
        link = (
            http.client.HTTPConnection(self._host, self._port, timeout)
            if trust is None
            else http.client.HTTPSConnection(self._host, self._port, timeout=timeout, context=trust)
        )
        try:
            link.connect()
            link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        except BaseException:
            link.close()
            raise
        return link


_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")
