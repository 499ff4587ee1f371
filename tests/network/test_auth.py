"""Who the API, Studio and the MCP server let in. The other account is a real one: `nobody`."""

import asyncio
import contextlib
import json
import os
import socket
import struct
import subprocess
import sys

import httpx2
import psutil
import pytest
import uvicorn
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount
from starlette.testclient import TestClient

from kajitori import runs
from kajitori.mcp.server import AgentServer
from kajitori.network import peers
from kajitori.network.auth import AuthMiddleware
from kajitori.network.listening import WebServer
from kajitori.server import create_app
from kajitori.studio.app import create_studio
from tests.helpers import NOBODY, needs_root, until
from tests.server.parts import ALICE, TOKENS, mailer, parrot

JSON = ("-H", "Content-Type: application/json", "-H", "Accept: application/json, text/event-stream")
CLIENT = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
HELLO = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": CLIENT}
HOSTS = {
    "api": (lambda: create_app(parrot()), "/api/me", ()),
    "studio": (lambda: create_studio([parrot()]), "/", ()),
    "mcp": (lambda: AgentServer(parrot()).streamable_http_app(), "/mcp", (*JSON, "-d", json.dumps(HELLO))),
}
GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(autouse=True)
def no_tokens(monkeypatch, home):
    monkeypatch.delenv("KAJITORI_TOKENS", raising=False)
    monkeypatch.delenv("KAJITORI_MCP_TOKEN", raising=False)


@pytest.fixture(params=["sock_diag", "as on Windows", "as on macOS"])
def each_way(request, monkeypatch):
    def denied(kind):
        raise psutil.AccessDenied

    if request.param == "sock_diag":
        assert peers._has_sock_diag() or sys.platform != "linux"
    else:
        monkeypatch.setattr(peers, "_has_sock_diag", lambda: False)
    if request.param == "as on macOS":
        monkeypatch.setattr(psutil, "net_connections", denied)


@contextlib.asynccontextmanager
async def serving(app, host="127.0.0.1", *, ours=True):
    """Gives the port. A server that is not `ours` is uvicorn as anyone would start it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family, dualstack_ipv6="ffff" in host) as listener:
        server = (
            WebServer(app, lambda: None) if ours else uvicorn.Server(uvicorn.Config(app, log_config=None))
        )
        server.capture_signals = contextlib.nullcontext
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await task


async def curl(url, *arguments, **account):
    line = ["curl", "-qsg", "--noproxy", "*", "-m", "60", "-w", "%{http_code}", url, *arguments]
    done = await asyncio.to_thread(subprocess.run, line, capture_output=True, cwd="/", **account)
    return int(done.stdout[-3:]), done.stdout[:-3].decode()


def guarded(outcomes):
    """An app that notes whether each request was let in."""

    async def app(scope, receive, send):
        if scope["type"] == "http":
            outcomes.append("let in")
            await PlainTextResponse("in")(scope, receive, send)

    def refuse(status, code, message, headers):
        outcomes.append(code)
        return PlainTextResponse(message, status)

    return AuthMiddleware(app, refuse=refuse, way_in="Knock.")


def from_a_port_of_its_own(port):
    """`connect` alone may share its port with another test's connection, and then nobody can bind it next."""
    return socket.create_connection(("127.0.0.1", port), source_address=("127.0.0.1", 0))


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


@pytest.mark.slow
@needs_root
@pytest.mark.parametrize("name", HOSTS)
async def test_each_server_lets_in_its_owner_and_no_other_account_proxy_or_site(name):
    make, path, request = HOSTS[name]
    async with serving(make()) as port:
        url = f"http://127.0.0.1:{port}{path}"
        assert (await curl(url, *request))[0] == 200
        status, said = await curl(url, *request, "-H", "Authorization: Bearer " + ALICE, **NOBODY)
        assert status == 403 and "another account" in said
        assert {"api": "--tokens", "studio": "--link", "mcp": "KAJITORI_MCP_TOKEN"}[name] in said
        for sign in (("-H", "Via: 1.1 proxy"), ("-H", "X-Forwarded-For: 127.0.0.1"), ("--http1.0",)):
            status, said = await curl(url, *request, *sign)
            assert status == 403 and "through a proxy" in said
        for header in ("Host: rebound.test", "Host: testserver", "Origin: http://localhost:1"):
            assert (await curl(url, *request, "-H", header))[0] in (403, 421)


@pytest.mark.slow
@needs_root
async def test_another_account_gets_no_route_of_studio_and_cannot_approve():
    agent = mailer(sent := [])
    run = await agent.run("給与は 42 万円")
    app = create_studio([agent], key="k" * 32)
    paths = app.openapi()["paths"]
    routes = [(method.upper(), path) for path in paths for method in paths[path]]
    routes += [("GET", path) for path in ("/", "/page/main.js", "/api/openapi.json", f"/{'k' * 31}/api/me")]
    names = {"run_id": run.id, "approval_id": run.pauses[0].id}
    async with serving(app) as port:
        for method, path in routes:
            path = path.format_map({**dict.fromkeys(("name", "thread", "number", "eval_id"), "1"), **names})
            body = (*JSON, "-d", '{"choice": "approve", "wait": true}')
            status, said = await curl(f"http://127.0.0.1:{port}{path}", "-X", method, *body, **NOBODY)
            assert (status, json.loads(said)["error"]["code"]) == (403, "not_owner"), path
        assert sent == [] and (await runs.get(run.id)).status == "paused"
        approve = f"http://127.0.0.1:{port}/{'k' * 32}/api/approvals/{run.pauses[0].id}"
        assert (await curl(approve, *body, "-H", "Via: 1.1 relay", **NOBODY))[0] == 200
    assert sent == ["給与は 42 万円"]


@pytest.mark.slow
@needs_root
@pytest.mark.parametrize(
    ("bound", "called"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
        ("127.0.0.1", "[::ffff:127.0.0.1]"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
        ("::1", "[::1]"),
    ],
)
async def test_the_owner_is_told_from_another_account_at_each_kind_of_address(each_way, bound, called):
    async with serving(guarded(outcomes := []), bound) as port:
        for account in ({}, NOBODY):
            await curl(f"http://{called}:{port}/", **account)
    assert outcomes == ["let in", "not_owner"]


@pytest.mark.slow
@needs_root
@pytest.mark.parametrize("account", [NOBODY, {}])  # kernels differ in whose they say that such a socket is
async def test_a_socket_that_was_closed_is_not_taken_for_roots(each_way, account):
    async with serving(guarded(outcomes := []), ours=False) as port:
        script = f"printf %s '{GET.decode()}' > /dev/tcp/127.0.0.1/{port}"
        subprocess.run(
            ["bash", "-c", script], check=True, cwd="/", **account
        )  # the server's loop waits meanwhile
        await until(lambda: outcomes)
    assert outcomes == ["not_owner"]


@pytest.mark.slow
@needs_root
async def test_a_port_that_was_the_owners_gives_its_next_user_nothing(each_way):
    async with serving(guarded(outcomes := [])) as port:
        first = from_a_port_of_its_own(port)
        first.sendall(GET)
        await until(lambda: outcomes)
        was = first.getsockname()[1]
        reset(first)
        await curl(f"http://127.0.0.1:{port}/", "--local-port", str(was), **NOBODY)
    assert outcomes == ["let in", "not_owner"]


async def test_a_request_is_not_credited_to_a_later_connection_from_its_port():
    inner = guarded(outcomes := [])

    async def overtaken(scope, receive, send):
        if scope["type"] == "http":
            reset(first)
            with socket.create_connection(scope["server"], source_address=scope["client"]):
                await inner(scope, receive, send)

    async with serving(overtaken) as port:
        first = from_a_port_of_its_own(port)
        first.sendall(GET)
        await until(lambda: outcomes)
    assert outcomes == ["not_owner"]


async def test_the_system_is_asked_once_for_a_connection(monkeypatch):
    asked, ask = [], peers.peer_of
    monkeypatch.setattr(peers, "peer_of", lambda *ends: asked.append(ends) or ask(*ends))
    async with serving(guarded(outcomes := []), ours=False) as port:
        await curl(f"http://127.0.0.1:{port}/[1-5]", "--no-globoff")
    assert outcomes == ["let in"] * 5 and len(asked) == 1


@needs_root
async def test_mounted_in_another_server_it_lets_in_the_owner_or_whoever_has_a_token():
    mounts = [Mount("/own", create_app(parrot())), Mount("/shared", create_app(parrot(), tokens=TOKENS))]
    async with serving(Starlette(routes=mounts), ours=False) as port:
        own, shared = (f"http://127.0.0.1:{port}/{name}/api/me" for name in ("own", "shared"))
        assert [(await curl(own, **account))[0] for account in ({}, NOBODY)] == [200, 403]
        assert (await curl(shared))[0] == 401
        assert (await curl(shared, "-H", f"Authorization: Bearer {ALICE}", **NOBODY))[0] == 200


@pytest.mark.parametrize("base", ["http://localhost", "http://localhost:8000", "http://127.0.0.1:8000"])
async def test_a_test_in_the_same_process_needs_no_token(base):
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(guarded([])), base_url=base) as client:
        assert (await client.get("/")).text == "in"


def test_starlettes_test_client_needs_no_token():
    with TestClient(create_app(parrot())) as client:
        run = client.post("/api/runs", json={"agent": "parrot", "input": "Hi", "wait": True}).json()
    assert run["output"] == "You said: Hi"


async def test_a_request_that_no_socket_accounts_for_is_refused_where_this_process_listens():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(guarded([]))) as client:
            answer = await client.get(f"http://127.0.0.1:{listener.getsockname()[1]}/")
    assert answer.status_code == 403 and "cannot be traced" in answer.text and "Knock." in answer.text


async def test_a_websocket_is_closed_before_the_app_sees_it():
    async def note(*seen):
        heard.append(seen[0]["type"])

    heard = []
    scope = {"type": "websocket", "path": "/", "headers": [(b"host", b"localhost")], "client": None}
    await AuthMiddleware(note, refuse=None, way_in="")(scope, None, note)
    assert heard == ["websocket.close"]


async def test_an_account_from_outside_a_user_namespace_is_not_taken_for_the_owner(monkeypatch):
    monkeypatch.setattr(peers, "_unmapped_uid", os.geteuid)
    async with serving(guarded(outcomes := [])) as port:
        await curl(f"http://127.0.0.1:{port}/")
    assert outcomes == ["not_owner" if sys.platform == "linux" else "let in"]


@needs_root
async def test_the_sdks_own_site_rules_replace_ours_and_the_owner_is_still_checked():
    rules = TransportSecuritySettings(allowed_hosts=["shop.test"], allowed_origins=["http://localhost:6274"])
    request = (*HOSTS["mcp"][2], "-H", "Host: shop.test", "-H", "Origin: http://localhost:6274")
    async with serving(AgentServer().streamable_http_app(transport_security=rules)) as port:
        url = f"http://127.0.0.1:{port}/mcp"
        assert [(await curl(url, *request, **account))[0] for account in ({}, NOBODY)] == [200, 403]
        assert (await curl(url, *HOSTS["mcp"][2]))[0] == 421
