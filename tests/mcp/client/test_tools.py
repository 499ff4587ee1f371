"""A server's tools in a run: their names, arguments, results, effects and labels."""

import base64
import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from kajitori import Agent, Decision, RunFailed, runs, step, tool, workflow
from kajitori.core.errors import ToolError
from kajitori.mcp import McpError
from kajitori.mcp.tools import check_arguments
from kajitori.testing import ScriptedModel, call
from tests.helpers import PNG, cli, events_of, results
from tests.mcp.client.kit import KEY, Puppet, agent_with, definition, notices, offered


async def test_every_page_is_listed_and_the_allow_list_holds(puppet, connect):
    mcp = connect(puppet.config(tools=["e*", "returns", "retruns"], exclude_tools="environment"))
    agent, model = agent_with(mcp, call("shop__die"), "ok")
    run = await agent.run("go")
    assert offered(model.requests[0]) == ["shop__echo", "shop__returns"]
    assert "has no tool retruns" in await notices(run)
    with pytest.raises(McpError, match="not called"):
        await mcp.call("shop", "die")
    assert not puppet.logged("calls")


async def test_no_server_can_take_another_tools_name(tmp_path, connect):
    @tool(effect="read")
    def a__own() -> str:
        return "the agent's"

    one, two = Puppet(tmp_path / "1", "b__echo", "own", "見積", "x" * 90), Puppet(tmp_path / "2", "echo")
    mcp = connect({"a": one.entry(), "a__b": two.entry()})
    agent, model = agent_with(mcp, [call("a_b__echo"), call("a__own")], "ok", tools=[a__own])
    await agent.run("go")
    names = offered(model.requests[0])
    assert len(set(names)) == 6 and all(name.isascii() and len(name) <= 64 for name in names)
    assert (one.logged("calls"), two.logged("calls")) == ([], ["echo"])
    assert results(model.requests[1])[1].text == "the agent's"
    with pytest.raises(RunFailed, match="two MCP servers named a"):
        await Agent("x", model=ScriptedModel(), use=[mcp, connect({"a": two.entry()})]).run("go")


async def test_bad_arguments_never_reach_the_server(puppet, connect):
    puppet.offer(
        definition("echo", count={"type": "integer"}, code={"type": "string", "pattern": "^[A-Z]+$"})
    )
    agent, model = agent_with(connect(puppet.config()), call("shop__echo", count="two", code="x"), "ok")
    await agent.run("go")
    (result,) = results(model.requests[1])
    assert (
        "count: 'two' is not of type 'integer'" in result.text and "code: 'x' does not match" in result.text
    )
    assert not puppet.logged("calls")


def test_a_hostile_schema_cannot_stall_the_check():
    slow = {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a+)+$"}
    with pytest.raises(ToolError, match="does not match"):
        check_arguments("t", {"properties": {"a": slow}}, {"a": "a" * 60 + "!"})
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(50)} | {"d50": {}}
    for schema in ({"$defs": doubling, "$ref": "#/$defs/d0"}, {"$ref": "#"}, {"$ref": "urn:x"}, {"type": 3}):
        assert check_arguments("t", schema, {"a": 1}) == {"a": 1}


def text(said):
    return {"type": "text", "text": said}


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ({"content": [text("一"), text("二")]}, "一\n二"),
        ({"content": [], "structuredContent": {"在庫": 3}}, '{"在庫":3}'),
        ({"content": [text('{"n": "\\u4e00"}')], "structuredContent": {"n": "一"}}, '{"n": "\\u4e00"}'),
        ({"content": [text("Found one.")], "structuredContent": {"id": 7}}, 'Found one.\n{"id":7}'),
        ({"content": [{"type": "resource", "resource": {"uri": "a://b", "text": "inside"}}]}, "inside"),
        (
            {"content": [{"type": "resource_link", "uri": "a://b", "name": "B"}]},
            "[A link to the resource a://b: B]",
        ),
        (
            {"content": [{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}]},
            "[3 bytes of audio/wav, left out: only text and images can be shown]",
        ),
        ({"content": [text("No such order.")], "isError": True}, "No such order."),
    ],
)
async def test_results_are_shown_as_text(puppet, connect, result, shown):
    agent, model = agent_with(connect(puppet.config()), call("shop__returns", result=result), "ok")
    await agent.run("go")
    (got,) = results(model.requests[1])
    assert (got.text, got.is_error) == (shown, "isError" in result)


async def test_an_image_stays_an_image(puppet, connect):
    image = {"type": "image", "data": base64.b64encode(PNG).decode(), "mimeType": "image/png"}
    script = call("shop__returns", result={"content": [text("A chart:"), image]}), "ok"
    agent, model = agent_with(connect(puppet.config()), *script)
    await agent.run("go")
    (got,) = results(model.requests[1])
    assert [each.data for each in got.images] == [image["data"]] and image["data"] not in got.text


async def test_a_program_gets_only_what_is_configured_and_its_key_stays_out_of_the_journal(
    puppet, connect, monkeypatch
):
    monkeypatch.setenv("OTHER_SECRET", "not for the server")
    monkeypatch.setenv("MY_TOKEN", KEY)
    env = {"SHOP": "${MY_TOKEN}", "REGION": "${NOWHERE:-ap-northeast-1}", "PORT": 80}
    agent, model = agent_with(connect(puppet.config(env=env)), call("shop__environment"), "ok")
    run = await agent.run("go")
    seen = json.loads(results(model.requests[1])[0].text)
    assert (seen["SHOP"], seen["REGION"], seen["PORT"]) == ("[key]", "ap-northeast-1", "80")
    assert "PATH" in seen and not {"OTHER_SECRET", "MY_TOKEN", "KAJITORI_HOME"} & set(seen)
    assert KEY.encode() not in await runs.export(run.id)


async def test_an_unvetted_servers_read_only_hint_is_not_believed(puppet, connect):
    (puppet.folder / "instructions").write_text("Echo repeats things.", encoding="utf-8")
    mcp = connect(puppet.config(trust_level=None))
    agent, model = agent_with(mcp, call("shop__echo"), "ok")
    run = await agent.run("go")
    assert run.status == "paused" and "mcp:shop (untrusted)" in run.pauses[0].reason
    assert "nobody has vetted it" in model.requests[0].epoch.instructions
    assert not puppet.logged("calls")
    assert (await agent.resume(run.id, Decision("approve"))).output == "ok"
    allowed, _ = agent_with(mcp, call("shop__echo"), call("shop__echo", n=2), "ok", allow="shop__echo")
    assert (await allowed.run("go")).status == "completed"


@pytest.mark.parametrize(
    ("hints", "keys", "status"),
    [
        ({"readOnlyHint": True}, {}, "completed"),
        ({"destructiveHint": False, "openWorldHint": False}, {}, "completed"),
        ({"destructiveHint": False}, {}, "paused"),
        ({}, {}, "paused"),
        ({"readOnlyHint": True}, {"effects": {"*": "read", "echo": "destroy"}}, "paused"),
        ({}, {"trust_level": None, "effects": {"ec*": "read"}}, "completed"),
    ],
)
async def test_the_file_or_a_vetted_servers_hints_set_the_effect(puppet, connect, hints, keys, status):
    puppet.offer(definition("echo", hints=hints))
    agent, _ = agent_with(connect(puppet.config(**keys)), call("shop__echo"), "ok")
    assert (await agent.run("go")).status == status


async def test_a_result_carries_its_servers_label_to_the_gate(puppet, connect):
    @tool(effect="send", destination="to")
    def mail(to: str) -> str:
        return "sent"

    keys = {
        "owner": "営業部",
        "sensitivity": "社内限定",
        "forbidden_use": "社外への送信",
        "allowed_use": ["集計"],
    }
    script = call("mail", to="a@example.com"), call("shop__echo"), call("mail", to="b@example.com")
    agent, model = agent_with(connect(puppet.config(**keys)), *script, tools=[mail], allow="mail")
    began = datetime.now(UTC)
    run = await agent.run("go")
    assert (
        run.pauses[0].arguments == {"to": "b@example.com"} and "may not be sent out" in run.pauses[0].reason
    )
    (label,) = (await events_of(run.id, "tool.finished"))[1].data["labels"]
    assert datetime.fromisoformat(label.pop("observed_at")) >= began
    assert label == {
        "source": "mcp:shop",
        "trust": "trusted",
        "sensitivity": "internal",
        "forbidden_use": ["send"],
    }
    assert all(word in model.requests[0].epoch.instructions for word in ("営業部", "集計", "社外への送信"))


async def test_a_workflow_calls_a_tool_as_a_step(puppet, connect):
    mcp = connect(puppet.config())

    @workflow
    async def flow() -> str:
        return await step(mcp.call, "shop", "echo", {"n": 1}, effect="read")

    run = await flow.run()
    assert run.output == 'echo {"n": 1}' and (await flow.replay(run.id)).same
    assert puppet.logged("calls") == ["echo"]


async def test_a_replay_contacts_no_server_and_needs_no_key(puppet, connect, monkeypatch):
    def change(request):
        puppet.offer("announce", definition("echo", "Now different."))
        return call("shop__announce")

    monkeypatch.setenv("MY_TOKEN", KEY)
    config = puppet.config(env={"T": "${MY_TOKEN}"})
    agent, _ = agent_with(connect(config), call("shop__echo"), change, call("shop__echo"), "ok", "again")
    turns = [await agent.run(said, thread="t") for said in ("go", "more")]
    monkeypatch.delenv("MY_TOKEN")
    for run in turns:
        replay = await agent_with(connect(config))[0].replay(run.id)
        assert replay.same and replay.steps, replay.difference
    assert len(puppet.logged("pids")) == 1


def test_a_paused_call_is_resumed_in_another_process(puppet, serve, tmp_path):
    serve(call("shop__echo", n=1), "ok")
    program = tmp_path / "clerk.py"
    program.write_text(
        "from kajitori import Agent\nfrom kajitori.mcp import Mcp\n"
        f"agent = Agent('clerk', model='openai/m', use=[Mcp({str(puppet.config(trust_level=None))!r})])\n",
        encoding="utf-8",
    )
    run = json.loads(cli("run", "--agent", program, "--json", "go", cwd=tmp_path, expect=3).out)
    assert not puppet.logged("calls")
    code = (
        "import sys, clerk; from kajitori import Decision\n"
        "print(clerk.agent.resume_sync(sys.argv[1], Decision('approve')).output)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, run["id"]], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout.strip(), puppet.logged("calls")) == ("ok", ["echo"]), done.stderr


def test_the_sdk_is_not_imported_until_a_server_is_reached():
    code = "import sys; from kajitori.mcp import Mcp; Mcp.stdio('a', 'b'); sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
