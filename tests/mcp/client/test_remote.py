"""Servers over HTTP: headers, resources, prompts, destinations and OAuth."""

import asyncio
import json
import socket
import sys

import pytest

from kajitori import runs
from kajitori.mcp import Mcp, McpError
from kajitori.testing import call
from tests.helpers import browse, cli, results, until
from tests.mcp.client.kit import KEY, agent_with, notices, offered, posix_only
from tests.mcp.client.remote import Remote, visit


@pytest.fixture
def remote():
    with Remote().running() as server:
        yield server


async def test_headers_are_sent_and_their_keys_are_not_kept(remote, monkeypatch):
    monkeypatch.setenv("CRM", KEY)
    headers = {"Authorization": "Bearer ${CRM}", "X-Team": "sales"}
    async with Mcp.http("crm", remote.url, headers=headers, trust_level="approved") as mcp:
        script = [call("crm__header", name=name) for name in ("authorization", "x-team")], "ok"
        agent, model = agent_with(mcp, *script)
        run = await agent.run("go")
    assert [each.text for each in results(model.requests[1])] == ["Bearer [key]", "sales"]
    assert KEY.encode() not in await runs.export(run.id)


async def test_a_remote_read_has_a_destination(remote):
    async with Mcp.http("crm", remote.url, trust_level="approved") as mcp:
        script = call("browse"), call("crm__header", name="x"), "ok"
        run = await agent_with(mcp, *script, tools=[browse])[0].run("go")
        assert f"carries data to {remote.origin}" in run.pauses[0].reason
        assert (await agent_with(mcp, *script, tools=[browse], allow="crm__*")[0].run("go")).output == "ok"


async def test_resources_and_prompts(remote):
    async with Mcp.http("crm", remote.url, trust_level="approved") as mcp:
        script = call("crm__list_resources"), call("crm__read_resource", uri="crm://terms"), "ok"
        agent, model = agent_with(mcp, *script)
        await agent.run("go")
        listed, read = results(model.requests[2])
        assert "crm://terms" in listed.text and "crm://customers/{number}" in listed.text
        assert read.text == "支払いは月末締め"
        customer = await mcp.read_resource("crm", "crm://customers/7")
        assert (customer.value, customer.label.source) == ("customer 7", "mcp:crm")
        assert [each["name"] for each in await mcp.list_prompts("crm")] == ["greet"]
        (message,) = (await mcp.get_prompt("crm", "greet", {"name": "佐藤"})).value
        assert (message.role, message.text) == ("user", "Greet 佐藤.")
        with pytest.raises(McpError, match="crm answered with an error"):
            await mcp.read_resource("crm", "crm://nothing")


async def test_a_change_is_heard_on_the_newest_protocol(remote):
    async with Mcp.http("crm", remote.url) as mcp:

        async def once_heard(request):
            await mcp.call("crm", "grow")
            await until(lambda: mcp._connection("crm").known("default") is None)
            return call("browse")

        agent, model = agent_with(mcp, once_heard, "ok", tools=[browse])
        assert "is new since the first use: sprout" in await notices(await agent.run("go"))
        assert "crm__sprout" not in offered(model.requests[1])


async def test_a_cancel_reaches_a_remote_tool(remote):
    async with Mcp.http("crm", remote.url) as mcp:
        handle = await agent_with(mcp, call("crm__hang"), allow="crm__hang")[0].start("go")
        await until(lambda: remote.happened)
        assert (await handle.cancel()).status == "cancelled"
        await until(lambda: remote.happened == ["began", "stopped"])


@pytest.mark.slow
@pytest.mark.parametrize(("status", "ending"), [(504, "paused"), (429, "completed"), (503, "completed")])
async def test_a_gateways_error_leaves_a_writes_outcome_unknown(remote, status, ending):
    remote.refuse_calls_with = status
    async with Mcp.http("crm", remote.url) as mcp:
        run = await agent_with(mcp, call("crm__grow"), "ok", allow="crm__grow")[0].run("go")
    assert run.status == ending and f"HTTP {status}".encode() in await runs.export(run.id)


@pytest.mark.slow
async def test_a_wrong_address_is_named_without_its_key(remote):
    with pytest.raises(McpError, match=r"HTTP 404\. Check its url"):
        await Mcp.http("crm", f"{remote.origin}/wrong").list_tools("crm")
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{unserved.getsockname()[1]}"
        with pytest.raises(McpError, match=f"crm at {origin} gave no answer") as raised:
            await Mcp.http("crm", f"{origin}/{KEY}/mcp").list_tools("crm")
    assert KEY not in str(raised.value)


async def test_an_older_server_is_reached_over_sse():
    with Remote(sse=True).running() as remote:
        async with Mcp.http("crm", remote.url, type="sse", headers={"X-Team": "sales"}) as mcp:
            assert (await mcp.call("crm", "header", {"name": "x-team"})).value == "sales"


async def test_oauth_logs_in_refreshes_and_logs_out(guarded, home):
    remote, authority = guarded
    async with Mcp.http("crm", remote.url) as mcp:
        with pytest.raises(McpError, match="kajitori mcp login crm"):
            await mcp.list_tools("crm")
        await mcp.login("crm", open_url=visit)
        assert await mcp.list_tools("crm")
    (token,) = authority.access
    assert not any(token.encode() in file.read_bytes() for file in home.rglob("*") if file.is_file())

    authority.access.clear()
    async with Mcp.http("crm", remote.url) as mcp:
        echoed = await mcp.call("crm", "header", {"name": "authorization"})
        assert authority.grants == ["code", "refresh"] and echoed.value == "Bearer [key]"
        remote.refuse_calls_with = 403
        with pytest.raises(McpError, match="Add the scopes `crm:write`"):
            await mcp.call("crm", "grow")
        await mcp.logout("crm")
        with pytest.raises(McpError, match="kajitori mcp login crm"):
            await mcp.list_tools("crm")


@posix_only
async def test_the_login_command_opens_a_browser(guarded, tmp_path):
    remote, authority = guarded
    (tmp_path / "mcp.json").write_text(
        json.dumps({"mcpServers": {"crm": {"url": remote.url}}}), encoding="utf-8"
    )
    (browser := tmp_path / "browser.py").write_text(
        "import sys, urllib.request as web\nweb.build_opener(web.ProxyHandler({})).open(sys.argv[1]).read()",
        encoding="utf-8",
    )
    options = {"cwd": tmp_path, "env": {"BROWSER": f"{sys.executable} {browser} %s"}}
    sato = "mcp.json", "--user", "sato"
    done = await asyncio.to_thread(cli, "mcp", "login", "crm", *sato, **options)
    assert "Logged in to crm, which has 3 tools" in done.err and authority.grants == ["code"]
    with pytest.raises(McpError, match="kajitori mcp login crm"):
        await Mcp(tmp_path / "mcp.json").list_tools("crm")
    await asyncio.to_thread(cli, "mcp", "logout", "crm", *sato, **options)
    assert "--user sato" in (await asyncio.to_thread(cli, "mcp", "tools", *sato, expect=1, **options)).err
