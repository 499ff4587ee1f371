"""A company network: a proxy that alone knows the way, and a private certificate authority."""

import asyncio
import base64
import contextlib
import os
import ssl
from types import SimpleNamespace

import pytest
import trustme

from kajitori.core.errors import ModelError, UsageError
from kajitori.network import http
from kajitori.testing import faults
from tests.models.kit import CHAT, both_ways, complete, user


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def authority(tmp_path):
    ca = trustme.CA()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("models.test", "127.0.0.1").configure_cert(tls)
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    return SimpleNamespace(tls=tls, file=str(tmp_path / "ca.pem"))


@contextlib.asynccontextmanager
async def proxy_to(server, refuse=False):
    """Whatever host it is asked for, it connects to `server`."""
    heads, writers = [], []

    async def pipe(reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def handle(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        heads.append(head.decode())
        writers.append(writer)
        if refuse:
            writer.write(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server.url.rpartition(":")[2])
        writers.append(far_writer)
        if head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            far_writer.write(head)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async with await asyncio.start_server(handle, "127.0.0.1") as listening:
        try:
            yield SimpleNamespace(address=f"127.0.0.1:{listening.sockets[0].getsockname()[1]}", heads=heads)
        finally:
            for writer in writers:
                writer.close()


@both_ways
@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy"])
async def test_https_goes_through_the_proxy_to_a_private_authority(
    serve, monkeypatch, authority, variable, stream
):
    server = serve("Hi", tls=authority.tls)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://models.test/v1")
    monkeypatch.setenv("SSL_CERT_FILE", authority.file)
    async with proxy_to(server) as proxy:
        monkeypatch.setenv(variable, f"http://me:p%40ss@{proxy.address}")
        assert (await complete(CHAT, stream=stream)).message.text == "Hi"
    assert proxy.heads[0].startswith("CONNECT models.test:443")
    assert base64.b64encode(b"me:p@ss").decode() in proxy.heads[0]
    assert "scripted-key" not in proxy.heads[0]
    assert "proxy-authorization" not in server.headers[0]


async def test_plain_http_goes_through_its_own_proxy_and_loopback_does_not(serve, monkeypatch):
    server = serve("Direct", "Proxied")
    async with proxy_to(server) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.address)
        assert (await complete(CHAT)).message.text == "Direct"
        assert proxy.heads == []
        monkeypatch.setenv("OPENAI_BASE_URL", "http://models.test/v1")
        assert (await complete(CHAT)).message.text == "Proxied"
    assert proxy.heads[0].startswith("POST http://models.test/v1/chat/completions")


async def test_a_proxy_that_refuses_is_named_without_its_password(serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("OPENAI_BASE_URL", "https://models.test/v1")
    async with proxy_to(server, refuse=True) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@{proxy.address}")
        with pytest.raises(ModelError, match=r"407.*HTTPS_PROXY") as caught:
            await complete(CHAT)
    assert "hunter2" not in str(caught.value)
    assert caught.value.fault == "invalid"


async def test_an_unknown_authority_is_refused_with_the_way_to_trust_it(serve, monkeypatch, authority):
    server = serve("Hi", tls=authority.tls)
    with pytest.raises(ModelError, match=r"certificate.*SSL_CERT_FILE") as caught:
        await complete(CHAT)
    assert (caught.value.fault, server.requests) == ("invalid", [])
    monkeypatch.setenv("SSL_CERT_FILE", f"{authority.file}.missing")
    with pytest.raises(ModelError, match="Cannot load certificates"):
        await complete(CHAT)
    monkeypatch.setenv("SSL_CERT_FILE", authority.file)
    assert (await complete(CHAT)).message.text == "Hi"


async def test_the_authority_is_trusted_where_truststore_finds_the_store(serve, monkeypatch, authority):
    serve("Hi", tls=authority.tls)
    monkeypatch.setenv("SSL_CERT_FILE", authority.file)
    no_file = ssl.get_default_verify_paths()._replace(cafile=None)
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: no_file)
    assert (await complete(CHAT)).message.text == "Hi"
    assert type(http.request_options("https://models.test")["ssl"]).__module__.startswith("truststore")


@pytest.mark.parametrize(
    ("url", "no_proxy", "direct"),
    [
        ("http://localhost:8000", "", True),
        ("http://[::1]:8000", "", True),
        ("http://a.corp.test", "", False),
        ("http://a.corp.test", "*", True),
        ("http://a.corp.test", "other.test, .CORP.test", True),
        ("http://corp.test", "*.corp.test", True),
        ("http://notcorp.test", "corp.test", False),
        ("http://corp.test:8000", "corp.test:8000", True),
        ("http://corp.test:8001", "corp.test:8000", False),
        ("http://192.0.2.7", "192.0.2.0/24", True),
        ("http://198.51.100.7", "192.0.2.0/24", False),
    ],
)
def test_no_proxy_exempts_hosts(monkeypatch, url, no_proxy, direct):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert http.request_options(url) == ({} if direct else {"proxy": "http://proxy.test:3128"})


def test_a_socks_proxy_is_refused_and_not_bypassed(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://proxy.test:1080")
    with pytest.raises(UsageError, match="HTTPS_PROXY"):
        http.request_options("https://models.test")


@both_ways
async def test_calls_share_a_connection_and_no_cookies(serve, monkeypatch, stream):
    cookie = faults.raw(b'{"choices":[{"message":{"content":"Hi"}}]}', headers={"Set-Cookie": "user=a"})
    server = serve(cookie, "Hi", "Hi")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://models.test/v1")
    async with proxy_to(server) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.address)
        for _ in range(3):
            await complete(CHAT, stream=stream)
    assert len(proxy.heads) == 1
    assert ["cookie" in headers for headers in server.headers] == [False] * 3


def long_history(messages):
    return [user(f"{n} " + "舵" * (n % 7 * 500)) for n in range(messages)]


@both_ways
async def test_a_long_history_arrives_whole_with_its_length_declared(serve, monkeypatch, authority, stream):
    server = serve("Hi", tls=authority.tls)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://models.test/v1")
    monkeypatch.setenv("SSL_CERT_FILE", authority.file)
    history = long_history(301)
    async with proxy_to(server) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.address)
        reply = await complete(CHAT, *history, stream=stream)
    _instructions, *sent = server.requests[0]["messages"]
    assert [each["content"] for each in sent] == [each.text for each in history]
    assert int(server.headers[0]["content-length"]) == reply.sent_bytes > 1_000_000
    assert "transfer-encoding" not in server.headers[0]  # which some gateways refuse


@pytest.mark.parametrize(("answers", "fault"), [(True, "auth"), (False, "transient")])
async def test_a_server_that_reads_no_more_of_a_long_history_is_not_waited_for(monkeypatch, answers, fault):
    over = asyncio.Event()

    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        if answers:
            writer.write(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n")
            await over.wait()
        writer.transport.abort()

    async with await asyncio.start_server(handle, "127.0.0.1") as listening:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{listening.sockets[0].getsockname()[1]}/v1")
        try:
            with pytest.raises(ModelError) as caught:
                await asyncio.wait_for(complete(CHAT, *long_history(4_000)), 30)
        finally:
            over.set()
    assert caught.value.fault == fault
