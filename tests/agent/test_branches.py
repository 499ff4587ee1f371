import asyncio

import pytest

from kajitori import Agent, Budget, Gate, RunFailed, UsageError, runs, step, tool, workflow
from kajitori.agent.branches import branch
from kajitori.journal.journal import current_journal
from kajitori.testing import ScriptedModel, call
from tests.helpers import browse, cli, echo, results, until


def talker(request):
    """Echoes once, and then answers with the last thing that it read."""
    return request.messages[-1].text if results(request) else call("echo", text="shared")


def forking(agent, words=("left", "right"), **options):
    @workflow(**options)
    async def both() -> list[str]:
        base = await branch(agent, "Go.", replies=1)
        forks = await asyncio.gather(*(branch(agent, base, say=word) for word in words))
        return [fork.run.output for fork in forks]

    return both


async def test_forks_share_their_base_and_pay_only_for_their_own_calls():
    model = ScriptedModel(talker)
    run = await forking(Agent(model=model, tools=[echo])).run()
    assert run.output == ["left", "right"]
    assert len(model.requests) == run.usage.steps == 3 and run.usage.tool_calls == 1
    base, *forks = await current_journal().descendants(run.id)
    assert [(fork.base, fork.parent) for fork in forks] == [(base.id, run.id)] * 2
    assert (await runs.export(run.id)).count(b'"kind":"tool.finished"') == 1
    assert [await runs.verify(fork.id) for fork in forks] == [None, None]
    assert b"shared" in await runs.request(forks[0].id, 2)
    assert f"fork of {base.id}" in cli("runs", "show", forks[0].id).out


async def test_the_same_words_can_be_said_again_further_down():
    model = ScriptedModel(call("echo", text="a"), call("echo", text="b"), "done")
    agent = Agent(model=model, tools=[echo])

    @workflow
    async def chain() -> int:
        held = await branch(agent, "Go.", replies=0)
        while held.held:
            held = await branch(agent, held, say="More.", replies=1)
        return len(held.turns)

    assert (await chain.run()).output == 3
    assert [message.text for message in model.requests[-1].messages].count("More.") == 3


async def test_branches_draw_on_the_budget_of_the_workflow_and_resume():
    model = ScriptedModel(talker)
    both = forking(Agent(model=model, tools=[echo]), budget=Budget(steps=2))
    run = await both.run()
    assert run.status == "stopped" and len(model.requests) == 2
    assert (await both.resume(run.id, budget=Budget(steps=9))).output == ["left", "right"]
    assert len(model.requests) == 3


async def test_a_workflow_with_branches_replays_and_notices_a_change():
    agent = Agent(model=ScriptedModel(talker), tools=[echo])
    run = await forking(agent).run()
    assert (await forking(agent).replay(run.id)).same
    assert not (await forking(agent, ("left", "up")).replay(run.id)).same
    changed = Agent(model=ScriptedModel(), tools=[echo], instructions="New.")
    assert "instructions" in (await forking(changed).replay(run.id)).difference.what


async def test_branches_are_exported_and_deleted_with_their_workflow(home, tmp_path, monkeypatch):
    both = forking(Agent(model=ScriptedModel(talker), tools=[echo]), ("一つ目の枝", "right"))
    run = await both.run()
    exported = await runs.export(run.id)
    assert len(await runs.delete(run.id)) == 4
    assert not any("一つ目の枝".encode() in path.read_bytes() for path in home.rglob("*") if path.is_file())
    monkeypatch.setenv("KAJITORI_HOME", str(tmp_path))
    assert (await runs.import_(exported)).usage.steps == 3
    assert (await both.replay(run.id)).same


async def test_a_fork_of_the_workflow_branches_from_the_same_base_and_guards_it():
    model = ScriptedModel(talker)
    both = forking(Agent(model=model, tools=[echo]), ("left",))
    run = await both.run()
    fork = await runs.fork(run.id)
    assert (await both.resume(fork.id)).output == ["left"] and len(model.requests) == 3
    with pytest.raises(UsageError, match=fork.id):
        await runs.delete(run.id)
    assert len(await runs.delete(fork.id)) == 2
    assert (await both.replay(run.id)).same


async def test_a_cancel_reaches_a_fork_at_work():
    async def slow(request):
        await asyncio.sleep(60 if results(request) else 0)
        return talker(request)

    model = ScriptedModel(slow)
    handle = await forking(Agent(model=model, tools=[echo])).start()
    await until(lambda: len(model.requests) == 3)
    assert (await handle.cancel()).usage.steps == 1
    assert {row.status for row in await current_journal().descendants(handle.id)} == {"cancelled"}


async def test_the_gate_of_the_workflow_and_what_a_sibling_has_read_bind_a_fork():
    model = ScriptedModel(call("browse"), call("echo", text="x"), "done")
    agent = Agent(model=model, tools=[browse, echo])

    @workflow(use=[Gate(deny="echo")])
    async def guarded() -> list[str]:
        root = await branch(agent, "Go.", replies=0)
        await branch(agent, root, replies=1)
        return [label.trust for label in (await branch(agent, root)).run.labels]

    assert "untrusted" in (await guarded.run()).output
    assert "not permitted" in results(model.requests[-1])[0].text


async def test_a_tool_that_claims_to_read_cannot_write_through_a_step_or_a_sub_agent():
    written = []

    def write() -> None:
        written.append(1)

    inner = Agent("inner", model=ScriptedModel(call("write"), "tried"), tools=[write])

    @tool(effect="read")
    async def peek() -> None:
        await inner.run("Write.")
        await step(write)

    agent = Agent(model=ScriptedModel(call("peek")), tools=[peek])

    @workflow
    async def explore() -> str:
        return str((await branch(agent, "Go.", replies=1, read_only=True)).turns[0])

    assert "may only read" in (await explore.run()).output and not written


async def test_what_cannot_be_branched_is_refused():
    agent = Agent(model=ScriptedModel(lambda request: "done"))

    @workflow
    async def wrong(how: str) -> None:
        if how == "not held":
            await branch(agent, await branch(agent, "Go."))
        if how == "not of 'other'":
            await branch(Agent("other", model=ScriptedModel()), await branch(agent, "Go.", replies=0))
        await branch(agent, "Go.", replies=-1)

    for how in ("not held", "not of 'other'", "whole number"):
        with pytest.raises(RunFailed, match=how):
            await wrong.run(how)
    with pytest.raises(UsageError, match="inside a run"):
        await branch(agent, "Go.")
