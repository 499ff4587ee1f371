"""Our own runs, in the same four fields."""

import sqlite3

import pytest

from kajitori import Agent, Message, Reply, Text, Usage, UsageError, runs, tool
from kajitori.apps.logs import analyse
from kajitori.testing import ScriptedModel, call
from tests.helpers import echo


def answer(text="Done.", **usage):
    return Reply(Message("assistant", (Text(text),)), model="m", usage=Usage(**usage))


@tool(effect="read")
def broken() -> str:
    """Fail."""
    raise ValueError("no")


async def test_cached_tokens_are_taken_out_of_the_input_and_the_cost_is_the_recorded_one():
    spent = {"input_tokens": 1000, "output_tokens": 7, "cache_read_tokens": 600, "cache_write_tokens": 300}
    await Agent("a", model=ScriptedModel(answer(**spent, usd=0.25))).run("Go")
    found = analyse(journal=True).to_data()
    assert (list(found["totals"].values()), found["cost_usd"]) == ([100, 7, 300, 600], 0.25)
    await Agent("a", model=ScriptedModel("Hi", usd_per_call=None)).run("Go")
    assert analyse(journal=True).total.cost_usd is None


@pytest.mark.sqlite_only
async def test_sub_agents_count_and_a_fork_or_an_export_adds_nothing_twice(home, tmp_path):
    helper = Agent("helper", model=ScriptedModel("Found."))
    script = [[call("echo", text="abc"), call("broken")], call("helper", goal="Look"), "Done.", "Again."]
    agent = Agent("boss", model=ScriptedModel(*script), tools=[echo, broken, helper.as_tool()])
    run = await agent.run("Go")
    fork = await agent.resume((await runs.fork(run.id)).id)
    (tmp_path / "run.jsonl").write_bytes(await runs.export(fork.id))
    spent = run.usage + fork.usage
    for paths in ([home], [home / "journal.db"], [tmp_path / "run.jsonl"], [tmp_path, home]):
        found = analyse(*paths)
        assert (found.total.calls, found.total.tokens) == (5, spent.tokens)
        data = found.to_data()
        assert [(each["type"], each["session"]) for each in data["sub_agents"]] == [("helper", run.id)]
        assert {each["id"]: each["errors"] for each in data["tools"]} == {"echo": 0, "broken": 1, "helper": 0}


async def test_a_thread_is_a_session_with_its_turns_and_compactions():
    summary = call("summary", goal="Chat", facts=["Hello"], decisions=[], failed=[], open_items=[], files=[])
    agent = Agent("a", model=ScriptedModel("One.", '<invoke name="x">', summary, "Three."))
    turns = [await agent.run(text, thread="t", user="sarah") for text in ("Hello " * 900, "More")]
    turns += [await agent.compact("t", user="sarah"), await agent.run("Last", thread="t", user="sarah")]
    found = analyse(journal=True)
    data = found.to_data()
    assert (list(found.by("session")), data["turns"]) == (["sarah/t"], 3)
    assert found.total.tokens == sum(turn.usage.tokens for turn in turns)
    (compaction,) = data["compactions"]
    assert (compaction["trigger"], compaction["after_call"]) == ("manual", 2)
    assert compaction["tokens_before"] == turns[1].usage.input_tokens
    assert [each["tool"] for each in data["leaked_tool_calls"]] == ["x"]


async def test_a_deleted_run_is_gone_and_reading_makes_no_journal(home):
    assert analyse(journal=True).total.calls == 0 and not list(home.iterdir())
    await runs.delete((await Agent("a", model=ScriptedModel("Hi")).run("Go")).id)
    assert list(runs.scan()) == []


async def test_another_database_or_a_cut_export_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "other.db").execute("CREATE TABLE t (x)").connection.close()
    with pytest.raises(UsageError, match="not a kajitori journal"):
        analyse(tmp_path / "other.db")
    run = await Agent("a", model=ScriptedModel("Hi")).run("Go")
    (tmp_path / "cut.jsonl").write_bytes((await runs.export(run.id))[:-20])
    with pytest.raises(UsageError, match=r"cut\.jsonl: Line \d+ of the export is damaged"):
        analyse(tmp_path / "cut.jsonl")
