"""Servers that die, chatter and hang, and the processes that must not be left behind."""

import asyncio
import gc
import os
import signal
import subprocess
import sys

import pytest

from kajitori import Decision, RunFailed, runs
from kajitori.core.error_kinds import fate_of
from kajitori.mcp import Mcp, McpError
from kajitori.testing import call
from tests.helpers import results, until, until_sync
from tests.mcp.client.kit import KEY, agent_with, notices, posix_only


async def test_a_death_in_a_read_quotes_stderr_and_the_next_call_gets_a_new_process(puppet, connect):
    mcp = connect(puppet.config(env={"SHOP_TOKEN": KEY}))
    agent, model = agent_with(mcp, call("shop__die"), call("shop__echo"), "ok")
    run = await agent.run("go")
    died, echoed = results(model.requests[-1])
    assert died.is_error and "the disk is full (token [key])" in died.text
    assert (echoed.text, puppet.logged("calls"), len(puppet.logged("pids"))) == (
        "echo {}",
        ["die", "echo"],
        2,
    )
    assert KEY.encode() not in await runs.export(run.id)


@pytest.mark.parametrize(
    ("tool", "said"), [("die", "the disk is full"), ("hang", "waiting for the database")]
)
async def test_no_answer_from_a_write_is_an_unknown_outcome(puppet, connect, tool, said):
    mcp = connect(puppet.config(effects={tool: "write"}, timeout=3))
    agent, _ = agent_with(mcp, call(f"shop__{tool}"), "ok")
    run = await agent.run("go")
    assert (run.status, run.pauses[0].choices) == ("paused", ("happened", "retry", "failed"))
    assert said in await notices(run)
    await until(lambda: not puppet.alive())
    assert (await agent.resume(run.id, Decision("happened"))).output == "ok"
    assert puppet.logged("calls") == [tool]


@pytest.mark.parametrize(("code", "fate"), [(-32602, "failed"), (-32603, "unknown"), (7, "doubtful")])
async def test_only_a_refusal_proves_that_a_call_did_nothing(puppet, connect, code, fate):
    with pytest.raises(McpError, match="No luck") as raised:
        await connect(puppet.config()).call("shop", "echo", {"error_code": code})
    assert fate_of(raised.value) == fate


async def test_a_write_that_reported_an_error_is_not_repeated_without_a_person(puppet, connect):
    failing = call("shop__returns", result={"content": [{"type": "text", "text": "Reset"}], "isError": True})
    mcp = connect(puppet.config(effects={"returns": "write"}))
    agent, model = agent_with(mcp, failing, failing, "ok")
    run = await agent.run("go")
    assert results(model.requests[1])[0].text == "Reset"
    assert (run.status, puppet.logged("calls")) == ("paused", ["returns"])


async def test_a_read_that_never_answers_is_an_error_once(puppet, connect):
    agent, model = agent_with(connect(puppet.config(timeout=3)), call("shop__hang"), "ok")
    await agent.run("go")
    (result,) = results(model.requests[-1])
    assert result.is_error and "did not answer in 3 s" in result.text and "the database" in result.text
    assert puppet.logged("calls") == ["hang"]


@pytest.mark.parametrize("habit", ["banner", "noisy"])
async def test_a_banner_or_a_flood_on_stderr_does_no_harm(puppet, connect, habit, capfd):
    assert (
        await connect(puppet.config(habit)).call("shop", "echo", {"a": "見積"})
    ).value == 'echo {"a": "見積"}'
    assert capfd.readouterr().err == ""


async def test_a_server_that_cannot_start_fails_the_run_with_its_words(puppet, connect):
    (puppet.folder / "broken").touch()
    agent, model = agent_with(connect(puppet.config(env={"SHOP_TOKEN": KEY})), "ok")
    with pytest.raises(
        RunFailed, match=r"(?s)shop ended as it started.*the token \[key\] was refused"
    ) as failed:
        await agent.run("go")
    assert not model.requests
    (puppet.folder / "broken").unlink()
    assert (await agent.resume(failed.value.run.id)).output == "ok"


async def test_a_server_that_never_greets_is_ended(puppet, connect):
    with pytest.raises(McpError, match=r"(?s)did not start in 4 s.*still loading"):
        await connect(puppet.config("mute", start_timeout=4)).list_tools("shop")
    await until(lambda: not puppet.alive())


async def test_a_child_that_holds_the_pipes_does_not_hide_a_death(puppet, connect):
    with pytest.raises(McpError, match="ended before it answered"):
        await connect(puppet.config("stubborn")).call("shop", "die")
    await until(lambda: not puppet.alive())


async def test_a_missing_program_and_endless_pages_are_named(puppet, connect):
    with pytest.raises(McpError, match=r"no program 'npx -y thing'\. Put its arguments under"):
        await Mcp.stdio("shop", "npx -y thing").list_tools("shop")
    with pytest.raises(McpError, match="lists its tools without end"):
        await connect(puppet.config("endless")).list_tools("shop")


@posix_only
async def test_a_server_that_died_while_idle_is_started_again_even_for_a_write(puppet, connect):
    mcp = connect(puppet.config(effects={"echo": "write"}))

    async def kill_it(request):
        os.kill(puppet.alive()[0], signal.SIGKILL)
        await until(lambda: not puppet.alive())
        return call("shop__echo")

    assert (await agent_with(mcp, kill_it, "ok")[0].run("go")).status == "completed"
    assert puppet.logged("calls") == ["echo"]


async def test_a_cancel_in_mid_call_ends_the_server_and_its_children(puppet, connect):
    mcp = connect(puppet.config("stubborn", effects={"hang": "write"}))
    agent, _ = agent_with(mcp, call("shop__hang"))
    handle = await agent.start("go")
    await until(lambda: puppet.logged("calls"))
    assert len(puppet.alive()) == 2
    run = await handle.cancel()
    await until(lambda: not puppet.alive())
    assert run.status == "cancelled" and run.usage.input_tokens > 0 and puppet.logged("cancels")
    assert (await agent.resume(run.id)).status == "cancelled"


async def test_a_cancel_spares_another_runs_call_to_the_same_server(puppet, connect):
    mcp = connect(puppet.config())
    other, model = agent_with(mcp, call("shop__wait"), "ok")
    waiting = await other.start("go")
    hanging = await agent_with(mcp, call("shop__hang"))[0].start("go")
    await until(lambda: len(puppet.logged("calls")) == 2)
    await hanging.cancel()
    await until(lambda: puppet.logged("cancels"))
    (puppet.folder / "go").touch()
    assert (await waiting.wait()).output == "ok" and results(model.requests[-1])[0].text == "wait {}"
    await until(lambda: not puppet.alive())


async def test_a_cancel_while_the_server_starts_ends_it(puppet, connect):
    handle = await agent_with(connect(puppet.config("mute")), "ok")[0].start("go")
    await until(puppet.alive)
    assert (await handle.cancel()).status == "cancelled"
    await until(lambda: not puppet.alive())


def test_one_process_serves_runs_on_several_loops_until_it_is_closed(puppet):
    mcp = Mcp(puppet.config("stubborn"))
    agent, _ = agent_with(mcp, *[call("shop__echo"), "ok"] * 3)
    agent.run_sync("one")
    agent.run_sync("two")
    assert len(puppet.logged("pids")) == 2  # the server and its child
    asyncio.run(mcp.close())
    until_sync(lambda: not puppet.alive())
    assert agent.run_sync("three").output == "ok" and len(puppet.logged("calls")) == 3
    asyncio.run(mcp.close())


def test_a_capability_that_nobody_holds_ends_its_servers(puppet):
    agent_with(Mcp(puppet.config()), call("shop__echo"), "ok")[0].run_sync("go")
    until_sync(lambda: gc.collect() >= 0 and not puppet.alive())
    assert puppet.logged("calls") == ["echo"]


@posix_only
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_no_process_outlives_ours(puppet, ending):
    code = (
        "import asyncio, os, sys; from kajitori.mcp import Mcp\n"
        f"mcp = Mcp(sys.argv[1]); asyncio.run(mcp.call('shop', 'echo')); {ending}"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, puppet.config("stubborn", "banner")], capture_output=True
    )
    assert (done.stderr, len(puppet.logged("pids"))) == (b"", 2)
    until_sync(lambda: not puppet.alive())
