import asyncio
import contextlib
import enum
import errno
import imaplib
import json
import os
import smtplib
import socket
import sqlite3
import ssl
import subprocess
import sys
import threading
from concurrent.futures import Future

import pytest
import trustme

from kajitori import ToolError
from kajitori.core.error_kinds import fate_of, is_network_error, is_timeout
from tests import faulty_service as clients
from tests.faulty_service import CLIENTS, raised, refusing, serving

each_client = pytest.mark.parametrize("client", CLIENTS)


@pytest.fixture(scope="module")
def url():
    with serving() as address:
        yield address


@contextlib.contextmanager
def dialogue(*replies):
    """A server that greets, answers one line or mail with each further reply, and hangs up at the next."""

    def serve():
        with listener.accept()[0] as peer, peer.makefile("rb") as lines:
            for reply in replies:
                peer.sendall(reply)
                line = lines.readline()
                while reply.startswith(b"354") and line not in (b".\r\n", b""):
                    line = lines.readline()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


def caused(error, cause):
    error.__cause__ = cause
    return error


@each_client
@pytest.mark.parametrize("fault", ["reset", "close", "cut", "babble"])
def test_a_lost_reply_is_unknown(url, client, fault):
    assert fate_of(raised(client, f"{url}/{fault}")) == "unknown"


@pytest.mark.slow
@each_client
def test_a_reply_that_never_comes_is_unknown(url, client):
    error = raised(client, f"{url}/silent", timeout=0.5)
    assert (fate_of(error), is_timeout(error), is_network_error(error)) == ("unknown", True, True)


@pytest.mark.parametrize("client", [each for each in CLIENTS if each is not clients.with_http_client])
def test_a_status_is_a_failure_only_if_it_says_that_nothing_was_done(url, client):
    errors = {status: raised(client, f"{url}/{status}") for status in (404, 429, 503, 500, 502, 504)}
    assert [fate_of(error) for error in errors.values()] == ["failed"] * 3 + ["unknown"] * 3
    assert not any(map(is_network_error, errors.values()))


@pytest.mark.parametrize("client", [clients.with_requests, clients.with_httpx, clients.with_aiohttp])
@pytest.mark.parametrize("fault", ["html", "moved"])
def test_an_error_after_a_successful_reply_is_unknown(url, client, fault):
    assert fate_of(raised(client, f"{url}/{fault}")) == "unknown"


def test_slack_refuses_with_a_200(url):
    assert fate_of(raised(clients.with_slack, f"{url}/slack-channel_not_found")) == "failed"
    assert fate_of(raised(clients.with_slack, f"{url}/slack-fatal_error")) == "unknown"
    assert fate_of(raised(clients.with_slack, f"{url}/html")) == "unknown"


@each_client
def test_a_refused_connection_is_a_failure(client):
    with refusing() as port:
        error = raised(client, f"http://127.0.0.1:{port}/x")
    assert (fate_of(error), is_network_error(error), is_timeout(error)) == ("failed", True, False)


@each_client
def test_a_name_that_does_not_resolve_is_a_failure(client, monkeypatch):
    def resolve(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setenv("no_proxy", "*")
    assert fate_of(raised(client, "http://shop.invalid/x")) == "failed"


@each_client
def test_a_failed_handshake_is_a_failure(url, client):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with serving(context) as untrusted:
        assert fate_of(raised(client, f"{untrusted}/200")) == "failed"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Linux drops connections beyond the backlog")
@pytest.mark.parametrize(
    "client",
    [
        clients.with_requests,
        clients.with_httpx,
        clients.with_async_httpx,
        clients.with_urllib,
        clients.with_openai,
    ],
)
def test_a_timeout_while_connecting_is_a_failure(client):
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        error = raised(client, f"http://127.0.0.1:{full.getsockname()[1]}/x", timeout=0.2)
    assert (fate_of(error), is_timeout(error)) == ("failed", True)


@pytest.mark.parametrize("client", [clients.with_requests, clients.with_httpx, clients.with_urllib])
def test_an_invalid_url_is_a_failure(client):
    assert fate_of(raised(client, "no scheme")) == "failed"


@pytest.mark.parametrize("second", CLIENTS)
@pytest.mark.parametrize("fault", ["reset", "502"])
def test_a_refused_fallback_does_not_clear_the_first_request(url, second, fault):
    def send(port):
        try:
            clients.with_requests(f"{url}/{fault}")
        except Exception:
            second(f"http://127.0.0.1:{port}/x")

    with refusing() as port:
        assert fate_of(raised(send, port)) == "unknown"


def test_a_refusal_that_was_handled_proves_nothing_about_what_came_next():
    def send(port, error):
        try:
            socket.create_connection(("127.0.0.1", port))
        except OSError:
            raise error  # noqa: B904

    with refusing() as port:
        assert fate_of(raised(send, port, KeyError("id"))) == "doubtful"
        assert fate_of(raised(send, port, ConnectionError("gone"))) == "unknown"


def test_asyncio_streams():
    async def talk(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(b"pay\n")
            await reader.readexactly(10)

    with dialogue(b"hi") as port, refusing() as closed:
        assert fate_of(raised(asyncio.run, talk(port))) == "unknown"
        assert fate_of(raised(asyncio.run, talk(closed))) == "failed"


ACCEPTING = [b"220 hi\r\n", b"250 hi\r\n", b"250 ok\r\n", b"250 ok\r\n", b"354 go\r\n"]


@pytest.mark.parametrize(
    ("replies", "fate"),
    [
        ([], "failed"),
        ([b"554 go away\r\n"], "failed"),
        ([*ACCEPTING[:3], b"550 no such user\r\n"], "failed"),
        ([*ACCEPTING, b"552 too large\r\n"], "failed"),
        (ACCEPTING, "unknown"),
        ([*ACCEPTING, b"250 queued\r\n", b"421 bad goodbye\r\n"], "unknown"),
    ],
)
def test_smtp(replies, fate):
    def send(port):
        with smtplib.SMTP("127.0.0.1", port, local_hostname="test") as smtp:
            smtp.sendmail("a@example.com", "b@example.com", "hello")

    with dialogue(*replies) as port:
        assert fate_of(raised(send, port)) == fate


def test_postgresql(postgres):
    import psycopg

    with refusing() as port:
        assert fate_of(raised(psycopg.connect, host="127.0.0.1", port=port)) == "failed"
    with psycopg.connect(postgres, autocommit=True) as connection:
        assert fate_of(raised(connection.execute, "select 1/0")) == "doubtful"
        assert (
            fate_of(raised(connection.execute, "select pg_terminate_backend(pg_backend_pid())")) == "unknown"
        )
    with contextlib.closing(psycopg.connect(postgres)) as connection:
        with socket.socket(fileno=os.dup(connection.fileno())) as wire:
            wire.shutdown(socket.SHUT_RDWR)
        assert fate_of(raised(connection.execute, "select 1")) == "unknown"


StatusCode = enum.Enum("StatusCode", "NOT_FOUND UNAVAILABLE DEADLINE_EXCEEDED INTERNAL UNAUTHENTICATED")


class RpcError(Exception):
    def code(self):
        return StatusCode[self.args[0]]


def made(name, *args, **attributes):
    return type(name, (Exception,), attributes)(*args)


def after_retries(error):
    attempt = Future()
    attempt.set_exception(error)
    return made("RetryError", attempt)


@pytest.mark.parametrize(
    ("error", "fate"),
    [
        (ValueError("no"), "doubtful"),
        (FileNotFoundError(errno.ENOENT, "no"), "doubtful"),
        (raised(json.loads, "{"), "doubtful"),
        (sqlite3.OperationalError("database is locked"), "doubtful"),
        (subprocess.CalledProcessError(1, "x"), "doubtful"),
        (made("OutOfStock", code=404), "doubtful"),
        (subprocess.CalledProcessError(-9, "x"), "unknown"),
        (subprocess.TimeoutExpired("x", 1), "unknown"),
        (TimeoutError(), "unknown"),
        (ConnectionError(), "unknown"),
        (BrokenPipeError(), "unknown"),
        (OSError(errno.EHOSTUNREACH, "No route to host"), "failed"),
        (imaplib.IMAP4.error("NO"), "failed"),
        (imaplib.IMAP4.abort("EOF"), "unknown"),
        (RpcError("NOT_FOUND"), "failed"),
        (RpcError("UNAVAILABLE", "failed to connect to all addresses"), "failed"),
        (RpcError("UNAVAILABLE", "Socket closed"), "unknown"),
        (RpcError("DEADLINE_EXCEEDED"), "unknown"),
        (caused(made("ServiceUnavailable", status_code=503), RpcError("UNAVAILABLE")), "unknown"),
        (made("CardError", http_status=402), "failed"),
        (made("ShopError", status=502), "unknown"),
        (made("ShopTimeoutError"), "unknown"),
        (made("ConnectionClosedError"), "unknown"),
        (caused(made("ConnectTimeout"), TimeoutError()), "failed"),
        (caused(made("ShopConnectionError"), ConnectionRefusedError()), "failed"),
        (caused(ConnectionRefusedError(), ConnectionResetError()), "unknown"),
        (caused(ToolError("no"), ConnectionResetError()), "doubtful"),
        (caused(RuntimeError(), caused(KeyError(), ConnectionResetError())), "unknown"),
        (made("Wrapper", original_error=TimeoutError()), "unknown"),
        (RuntimeError("failed", ConnectionRefusedError()), "failed"),
        (after_retries(ConnectionResetError()), "unknown"),
        (ExceptionGroup("", [ConnectionRefusedError(), ToolError()]), "failed"),
        (ExceptionGroup("", [ConnectionRefusedError(), KeyError()]), "doubtful"),
        (ExceptionGroup("", [ToolError(), ExceptionGroup("", [TimeoutError()])]), "unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_errors_are_read_by_their_shape(error, fate):
    assert fate_of(error) == fate


def test_a_suppressed_context_still_counts():
    def send():
        try:
            raise ConnectionResetError
        except OSError:
            raise RuntimeError("could not pay") from None

    assert (fate_of(raised(send)), is_network_error(raised(send))) == ("unknown", True)


def test_an_ignored_error_is_not_in_the_chain():
    earlier = caused(RuntimeError(), ConnectionResetError())
    error = ConnectionRefusedError()
    error.__context__ = earlier
    assert fate_of(error) == "unknown"
    assert fate_of(error, {id(earlier)}) == "failed"
    assert fate_of(error, {id(error)}) == "doubtful"


def test_cycles_and_endless_chains_end():
    first = RuntimeError()
    caused(first, caused(KeyError(), first))
    assert (fate_of(first), is_network_error(first)) == ("doubtful", False)
    error = ConnectionResetError()
    for _ in range(5000):
        error = caused(ConnectionRefusedError(), error)
    assert fate_of(error) != "failed"
