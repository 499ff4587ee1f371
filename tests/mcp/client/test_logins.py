"""OAuth tokens belong to a user."""

import asyncio
import functools

import aiohttp
import pytest
from mcp.client.oauth import FileOAuthStore, OAuthApp, authorize_in_browser

from kajitori import Agent, Journal, RunFailed, memory, step, workflow
from kajitori.mcp import Mcp, McpError, connection, first_use
from kajitori.testing import ScriptedModel, call
from tests.helpers import sql, until
from tests.mcp.client.kit import agent_with, offered
from tests.mcp.client.remote import visit

HEADER = call("crm__header", name="x")


@pytest.fixture
def crm(guarded, connect):
    return connect({"crm": {"url": guarded[0].url, "trust_level": "approved"}})


@pytest.fixture
def log_in(crm, guarded):
    """Gives the user's token."""

    async def log_in(user):
        await crm.login("crm", user=user, open_url=visit)
        return [*guarded[1].access][-1]

    return log_in


@pytest.mark.slow
@pytest.mark.both_stores
async def test_each_run_acts_with_its_own_users_login_and_no_other(crm, guarded, log_in):
    remote, _ = guarded
    tokens = {user: await log_in(user) for user in (None, "佐藤", "suzuki")}
    for user, token in tokens.items():
        script = HEADER, call("crm__read_resource", uri="crm://terms"), "ok"
        await agent_with(crm, *script)[0].run("go", user=user)
        assert remote.callers[-2:] == [token, token]
    with pytest.raises(RunFailed, match=r"'tanaka' needs a login of their own.* --user tanaka"):
        await agent_with(crm, HEADER)[0].run("go", user="tanaka")

    await crm.logout("crm", user="suzuki")
    await memory.forget("佐藤")
    for user in ("suzuki", "佐藤"):
        with pytest.raises(McpError, match="needs a login"):
            await crm.list_tools("crm", user=user)
    assert await crm.list_tools("crm") and not sql("""SELECT 1 FROM mcp_logins WHERE "user" = '佐藤'""")


async def test_sub_agents_steps_and_resumed_runs_keep_to_their_user(crm, guarded, log_in, connect):
    remote, _ = guarded
    await log_in(None)
    token, ended, left = await log_in("sato"), asyncio.Event(), []
    clerk = agent_with(crm, HEADER, "ok")[0]
    await Agent(model=ScriptedModel(call("clerk", goal="go"), "ok"), tools=[clerk.as_tool()]).run(
        "go", user="sato"
    )

    async def late():
        await ended.wait()
        await crm.call("crm", "header", {"name": "x"})

    @workflow
    async def look() -> None:
        await step(crm.call, "crm", "header", {"name": "x"}, effect="read")
        left.append(asyncio.create_task(late()))

    await look.run(user="sato")
    ended.set()
    await left[0]

    run = await agent_with(crm, call("crm__grow"))[0].run("go", user="sato")
    later = connect({"crm": {"url": remote.url, "trust_level": "approved"}})
    await later.list_tools("crm")  # the owner's session is the first that is open
    await agent_with(later, "ok")[0].resume(run.id, "approve")
    assert remote.callers == [token] * 4


async def test_a_tool_that_is_worded_for_each_user_is_accepted_once_for_each(crm, guarded, log_in):
    remote, _ = guarded

    async def is_offered_to(user):
        remote.mcp.remove_tool("hang")
        remote.mcp.add_tool(lambda: "", name="hang", description=f"Works in the space of {user}.")
        agent, model = agent_with(crm, "ok")
        await agent.run("go", user=user)
        return "crm__hang" in offered(model.requests[0])

    await log_in("sato"), await log_in("suzuki")
    assert [await is_offered_to(user) for user in ("sato", "suzuki", "sato")] == [True, False, True]
    ((_, changes),) = await first_use.waiting()
    await crm.accept(changes)
    assert [await is_offered_to(user) for user in ("sato", "suzuki")] == [True, True]
    assert await crm.changes(user="suzuki") == []


async def test_a_login_in_the_releases_file_is_the_default_users_alone(crm, guarded, home):
    remote, authority = guarded
    store = FileOAuthStore(home / "mcp-tokens", encryption_key=None)
    handler = functools.partial(authorize_in_browser, open_url=visit)
    await (
        OAuthApp("kajitori", store=store, authorization_handler=handler)
        .auth(remote.url, user_id="local")
        .authorize()
    )
    authority.access.clear()
    assert await crm.list_tools("crm") and authority.grants == ["code", "refresh"]
    with pytest.raises(McpError, match="needs a login"):
        await crm.list_tools("crm", user="local")
    await memory.forget("default")
    with pytest.raises(McpError, match="kajitori mcp login crm"):
        await crm.list_tools("crm")
    assert not [*(home / "mcp-tokens").iterdir()]


async def test_a_web_service_logs_its_user_in_across_processes(guarded):
    remote, _ = guarded

    def crm():
        return Mcp.http("crm", remote.url, oauth={"redirect_uri": "https://shop.test/callback"})

    url = await crm().start_login("crm", user="sato")
    async with aiohttp.ClientSession() as browser, browser.get(url, allow_redirects=False) as page:
        callback = page.headers["Location"]
    async with crm() as mcp:
        with pytest.raises(McpError, match="unknown or expired"):
            await mcp.finish_login("crm", callback, user="suzuki")
        await mcp.finish_login("crm", callback, user="sato")
        assert await mcp.list_tools("crm", user="sato")


async def test_the_session_that_was_used_longest_ago_ends_after_its_calls(crm, guarded, log_in, monkeypatch):
    remote, _ = guarded
    monkeypatch.setattr(connection, "MAX_SESSIONS", 1)
    tokens = [await log_in(user) for user in ("sato", "suzuki")]
    hanging = asyncio.create_task(crm.call("crm", "hang", user="sato"))
    await until(lambda: remote.happened)
    await crm.call("crm", "header", {"name": "x"}, user="suzuki")
    first, _ = crm._connection("crm")._open
    assert remote.callers == tokens and not hanging.done()
    hanging.cancel()
    await until(first.task.done)


@pytest.mark.sqlite_only
async def test_a_login_belongs_to_the_journal_that_it_was_made_in(crm, guarded, log_in, tmp_path, home):
    one, other = Journal(tmp_path / "one"), Journal(tmp_path / "other")
    with one.as_current():
        token = await log_in("sato")
        await agent_with(crm, HEADER, "ok")[0].run("go", user="sato")
    assert guarded[0].callers[-1] == token
    with other.as_current(), pytest.raises(McpError, match="needs a login"):
        await crm.call("crm", "header", {"name": "x"}, user="sato")
    assert not [*home.iterdir()]
