"""`kajitori mcp serve` in a process of its own, called by the SDK's client."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from kajitori import runs
from kajitori.mcp.server import AgentServer
from kajitori.mcp.server.stdio import MAX_MESSAGE_BYTES
from kajitori.testing import call
from tests.helpers import cli, until, until_sync

ROOT = Path(__file__).parents[3]
SHOP = Path(__file__).with_name("shop.py")
SERVE = ["-m", "kajitori", "mcp", "serve", *(f"{SHOP}:{name}" for name in ("noisy", "mailer", "slow"))]
TOKEN = "a-long-" + "enough-token"
HELLO = {
    "jsonrpc": "2.0",
    "id": 0,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "t", "version": "1"},
    },
}
ACCEPT = {"Accept": "application/json, text/event-stream"}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("KAJITORI_MCP_TOKEN", raising=False)


@contextlib.contextmanager
def process(*flags):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *SERVE, *flags], **pipes) as server:
        try:
            yield server
        finally:
            server.kill()


@contextlib.contextmanager
def listening():
    with process("--port", "0", "--json") as server:
        server.stdin.close()
        server.url = next(json.loads(line)["url"] for line in server.stdout if line.startswith(b"{"))
        yield server


@contextlib.asynccontextmanager
async def connect(transport, mode="auto", command=SERVE):
    if transport == "stdio":
        parameters = StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ))
        with open(os.devnull, "w", encoding="utf-8") as log:
            async with Client(stdio_client(parameters, errlog=log), mode=mode) as client:
                yield client
    else:
        with listening() as server:
            async with Client(server.url, mode=mode) as client:
                yield client


def marks(home):
    return (home / "marks").read_text(encoding="utf-8").split() if (home / "marks").exists() else []


def send(server, *messages):
    for message in messages:
        server.stdin.write(message if isinstance(message, bytes) else json.dumps(message).encode() + b"\r\n")
    server.stdin.flush()


def greet(server):
    send(server, HELLO)
    assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "kajitori"
    send(server, {"jsonrpc": "2.0", "method": "notifications/initialized"})


def calling(number, name, **arguments):
    params = {"name": name, "arguments": arguments}
    return {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_client_calls_hears_progress_and_cancels(transport, mode, home):
    heard = []

    async def hear(progress, total, message):
        heard.append(message)

    async with connect(transport, mode) as client:
        result = await client.call_tool("noisy", {"input": "話して"}, progress_callback=hear)
        assert result.content[0].text == "済み" and "chatter" in heard
        calling = asyncio.create_task(client.call_tool("slow"))
        await until(lambda: "waiting" in marks(home))
        calling.cancel()
        async with asyncio.timeout(30):
            while (run := (await runs.recent(1))[0]).status == "running":
                await asyncio.sleep(0.01)
        assert (run.name, run.status) == ("slow", "cancelled")
        assert "was cancelled" in (await client.call_tool("resume_run", {"run": run.id})).content[0].text


async def test_a_person_approves_at_the_terminal_and_a_restarted_server_has_the_result(home):
    async with connect("stdio") as client:
        paused = (await client.call_tool("mailer", {"input": "Mail Sato."})).meta["kajitori"]
    assert marks(home) == []
    assert '"sent": true' in cli("approvals", "approve", paused["pauses"][0]["id"]).out
    async with connect("http") as client:
        result = await client.call_tool("resume_run", {"run": paused["run"]})
    assert result.structured_content == {"sent": True} and marks(home) == ["sato@example.com"]


def test_stdout_carries_nothing_but_the_protocol():
    with process() as server:
        greet(server)
        send(server, b"\n", b"not json\n", calling(1, "noisy", input="Talk."))
        replies = [json.loads(server.stdout.readline())]
        while replies[-1]["id"] != 1:
            replies.append(json.loads(server.stdout.readline()))
        rest, errors = server.communicate()
    assert replies[-1]["result"]["content"][0]["text"] == "済み" and rest == b"" and server.returncode == 0
    assert all(word in errors for word in (b"a banner", b"a print", b"a write", b"a child", b"a farewell"))


def test_a_line_that_is_too_long_is_refused_and_the_next_is_read():
    big = calling(1, "noisy", input="x" * MAX_MESSAGE_BYTES, id=9)
    with process() as server:
        greet(server)
        send(server, big, {"params": big["params"], "jsonrpc": "2.0", "id": "last"}, calling(3, "noisy"))
        first, last, third = (json.loads(server.stdout.readline()) for _ in range(3))
    assert (first["id"], last["id"]) == (1, "last") and "4 MiB" in first["error"]["message"]
    assert "input is required" in third["result"]["content"][0]["text"]


@posix
@pytest.mark.parametrize("ending", ["end of input", "SIGINT", "SIGKILL"])
async def test_a_run_outlives_its_server(ending, home):
    with process() as server:
        greet(server)
        send(server, calling(1, "slow"))
        until_sync(lambda: "waiting" in marks(home))
        server.stdin.close() if ending == "end of input" else server.send_signal(signal.Signals[ending])
        server.wait(30)
        assert b"Traceback" not in server.stderr.read()
    (run,) = await runs.recent()
    (home / "go").touch()
    if ending == "end of input":
        assert "gone" in cli("runs", "resume", run.id).out
    else:
        async with connect("stdio") as client:
            assert (await client.call_tool("resume_run", {"run": run.id})).content[0].text == "gone"
    assert marks(home).count("began") == 1


@posix
async def test_shutting_down_an_http_server_does_not_cancel_its_runs(home):
    with listening() as server:
        async with Client(server.url) as client:
            calling = asyncio.create_task(client.call_tool("slow"))
            await until(lambda: "waiting" in marks(home))
            server.send_signal(signal.SIGINT)
            result = await calling
        await asyncio.to_thread(server.wait, 30)
        assert b"Traceback" not in server.stderr.read()
    (run,) = await runs.recent()
    assert run.status == "stopped" and f'call resume_run with run="{run.id}"' in result.content[0].text


def test_http_checks_host_origin_and_size():
    with listening() as server, httpx2.Client(headers=ACCEPT, trust_env=False, timeout=60) as http:
        assert server.url.startswith("http://127.0.0.1:")
        assert http.post(
            server.url, json=HELLO, headers={"Origin": server.url.removesuffix("/mcp")}
        ).is_success
        assert http.post(server.url, json=HELLO, headers={"Host": "other.example"}).status_code == 421
        assert (
            http.post(server.url, json=HELLO, headers={"Origin": "http://other.example"}).status_code == 403
        )
        assert http.post(server.url, json={**HELLO, "pad": "x" * MAX_MESSAGE_BYTES}).status_code == 413


async def test_a_token_is_demanded_once_it_is_set(monkeypatch):
    monkeypatch.setenv("KAJITORI_MCP_TOKEN", TOKEN)
    with listening() as server:
        async with httpx2.AsyncClient(headers=ACCEPT, trust_env=False, timeout=60) as http:
            for given in (b"", b"Bearer", f"Bearer {TOKEN}x".encode(), "Bearer 鍵".encode(), TOKEN.encode()):
                refused = await http.post(server.url, json=HELLO, headers={"Authorization": given})
                assert (refused.status_code, refused.headers["WWW-Authenticate"]) == (401, "Bearer")
            http.headers.update({"Authorization": f"Bearer {TOKEN}", "Host": "behind-a-proxy.example"})
            async with Client(streamable_http_client(server.url, http_client=http)) as client:
                assert (await client.call_tool("noisy", {"input": "Talk."})).content[0].text == "済み"


async def test_a_mounted_app_with_no_token_refuses_other_machines():
    transport = httpx2.ASGITransport(AgentServer().streamable_http_app(), client=("192.0.2.1", 1))
    async with httpx2.AsyncClient(transport=transport) as http:
        refused = await http.post("http://localhost/mcp", json=HELLO)
    assert refused.status_code == 403 and "KAJITORI_MCP_TOKEN" in refused.text


def test_an_address_beyond_loopback_needs_a_good_token():
    with pytest.raises(ValueError, match="Set KAJITORI_MCP_TOKEN"):
        AgentServer().streamable_http_app(host="0.0.0.0")
    with pytest.raises(ValueError, match="16 to 1,000"):
        AgentServer(token="short").streamable_http_app(host="0.0.0.0")
    assert AgentServer(token=TOKEN).streamable_http_app(host="0.0.0.0").routes


def test_mistakes_on_the_command_line_are_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in cli("mcp", "serve", "--port", taken.getsockname()[1], expect=2).err
    several = cli("mcp", "serve", SHOP, expect=2)
    assert "shop.py:mailer" in several.err and several.out == ""


async def test_the_assistant_is_served_with_a_folder_a_model_and_a_user(serve, tmp_path):
    model = serve("Nothing.")
    flags = ["--dir", str(tmp_path), "--model", "openai/m", "--user", "sato", "--trust-input"]
    async with connect("stdio", command=[*SERVE[:4], *flags]) as client:
        assert tmp_path.name in (await client.list_tools()).tools[0].description
        assert (await client.call_tool("assistant", {"input": "What is new?"})).content[0].text == "Nothing."
    assert b"search_files" in model.bodies[0] and (await runs.recent())[0].user == "sato"
    assert {label.trust for label in (await runs.recent())[0].labels if label.source == "mcp client"} == {
        "trusted"
    }


async def test_the_example_serves_and_its_runs_can_be_approved(serve, monkeypatch):
    serve(call("refund", order_id="1042"), "Refunded.")
    monkeypatch.setenv("KAJITORI_MODEL", "openai/m")
    async with connect("stdio", command=[str(ROOT / "examples" / "mcp_server.py")]) as client:
        assert "30 days" in (await client.read_resource("shop://policy")).contents[0].text
        run = (await client.call_tool("support", {"input": "Refund 1042."})).meta["kajitori"]["run"]
        await asyncio.to_thread(cli, "approvals", "approve", run)
        assert (await client.call_tool("resume_run", {"run": run})).content[0].text == "Refunded."
