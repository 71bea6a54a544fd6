import http.server
import socket
import ssl
import threading
from contextlib import contextmanager

import pytest
from server.harness import refusal

from gangrun.model.errors import DeniedError, InvalidError, UnreachableError
from gangrun.server.certificates import issue, make_ca
from gangrun.transport.connection import Connection

TOKEN = f"gang1_{'a' * 32}_{'b' * 40}"


@pytest.fixture
def dead_url():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@contextmanager
def stranger(status, body=b"", tls=None):
    """A web server that is not gangrun. Yields its port and the tokens that it was sent."""
    tokens = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as web:
        if tls:
            web.socket = tls.wrap_socket(web.socket, server_side=True)
        threading.Thread(target=web.serve_forever, args=[0.01]).start()
        try:
            yield web.server_port, tokens
        finally:
            web.shutdown()


def info(servers, token):
    return Connection(servers, token).call("GET", "/v1/info")


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("localhost:80", "http://localhost:80"),
        ("127.0.0.2", "http://127.0.0.2:7411"),
        ("[::1]:9", "http://[::1]:9"),
        ("127.example.org:9", "https://127.example.org:9"),
        (" https://example.org/gang/ , other", "https://example.org:443/gang"),
    ],
)
def test_only_loopback_is_plain_by_default(given, url):
    assert Connection(given, TOKEN).url == url


@pytest.mark.parametrize("given", ["", "ftp://head", "head:port", "head:99999", "two words", "[::1"])
def test_a_bad_address_gets_an_example(given):
    with pytest.raises(InvalidError, match="write it like"):
        Connection(given, TOKEN)


@pytest.mark.parametrize(
    ("token", "says"), [("", "No token"), (TOKEN[:-1], "not a whole"), ("gang2_x", "newer")]
)
def test_a_bad_token_is_caught_before_it_is_sent(token, says):
    with pytest.raises(DeniedError, match=says):
        Connection("localhost", token)


def test_servers_are_tried_in_turn_and_proxy_variables_are_ignored(server, dead_url, monkeypatch):
    monkeypatch.setenv("http_proxy", dead_url)
    connection = Connection(f"{dead_url},{server.url}", server.admin_token)
    assert connection.call("POST", "/v1/blobs/missing", []) == []
    assert connection.url == server.url
    with pytest.raises(UnreachableError, match=r"Connection refused.*`gang server` is running"):
        info(dead_url, TOKEN)


@pytest.mark.parametrize(
    ("status", "says"), [(200, "not a gangrun"), (404, "not a gangrun"), (502, "The proxy")]
)
def test_another_web_server_is_not_taken_for_ours(status, says):
    with stranger(status, b"{}") as (port, _), pytest.raises(UnreachableError, match=says):
        info(f"127.0.0.1:{port}", TOKEN)


def test_https_to_a_plain_server_says_so(server):
    with pytest.raises(UnreachableError, match="write the address with http://"):
        info(server.url.replace("http", "https"), server.admin_token)


@pytest.mark.slow
def test_the_token_alone_makes_tls_trusted(start_server, tmp_path):
    server = start_server(host="0.0.0.0")
    assert server.url.startswith("https://")
    assert info(f"https://127.0.0.9:{server.port}", server.admin_token)["role"] == "admin"
    server.agent().run()

    with pytest.raises(UnreachableError, match="not the one that issued this token"):
        info(server.url, TOKEN)
    with pytest.raises(UnreachableError, match="write the address with https://"):
        info(f"127.0.0.1:{server.port}", server.admin_token)

    # Showing the cluster's CA is not enough: a server's own certificate must come from it.
    other_key, other_ca = make_ca()
    (tmp_path / "other.pem").write_bytes(issue(other_key, other_ca, ["127.0.0.1"]))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "other.pem")
    real_ca = (server.data / "ca.crt").read_bytes()
    for shown in (real_ca, real_ca + other_ca, other_ca):
        with stranger(200, shown, tls) as (port, tokens), pytest.raises(UnreachableError):
            info(f"https://127.0.0.1:{port}", server.admin_token)
        assert tokens == [None]

    kept = Connection(server.url, server.admin_token)
    kept.call("GET", "/v1/info")
    server.restart()
    assert kept.call("POST", "/v1/blobs/missing", []) == []


@pytest.mark.slow
def test_a_sites_certificate_needs_the_systems_trust_and_the_right_name(start_server, tmp_path, monkeypatch):
    key, ca = make_ca()
    (tmp_path / "ca.crt").write_bytes(ca)
    (tmp_path / "site.pem").write_bytes(issue(key, ca, ["127.0.0.1"]))
    server = start_server("--tls-cert", tmp_path / "site.pem")
    with pytest.raises(UnreachableError, match=r"not trusted.*SSL_CERT_FILE"):
        info(server.url, server.admin_token)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
    assert info(server.url, server.admin_token)["role"] == "admin"
    with pytest.raises(UnreachableError, match="mismatch"):
        info(f"https://localhost:{server.port}", server.admin_token)
    assert "--tls-key" in refusal(
        tmp_path / "keyless", "--listen", "127.0.0.1:0", "--tls-cert", tmp_path / "ca.crt"
    )


def test_behind_a_proxy_it_speaks_plain_http_on_any_address(start_server):
    server = start_server("--behind-proxy", host="0.0.0.0")
    assert info(f"http://127.0.0.1:{server.port}", server.admin_token)["role"] == "admin"
