"""A program chooses its runtime, and everything that the run touches follows that choice."""

import asyncio
import copy
from unittest import mock

import httpx2
import pytest

from kajitori import (
    Agent,
    Budget,
    Decision,
    Gate,
    Guards,
    Journal,
    RunNotFound,
    Runtime,
    UsageError,
    ask_person,
    current_runtime,
    evals,
    runs,
    tool,
    using,
    workflow,
)
from kajitori.core.capability import Capability
from kajitori.mcp.server import AgentServer
from kajitori.server import create_app
from kajitori.testing import ScriptedModel, call


def parrot(**options):
    return Agent("parrot", model=ScriptedModel(lambda request: request.messages[-1].text), **options)


@pytest.fixture
def runtime(tmp_path, home):
    yield Runtime(Journal(tmp_path / "chosen"))
    assert not [*home.iterdir()], "something went to the default journal"


async def test_two_runtimes_keep_the_same_id_and_thread_apart(runtime, tmp_path):
    other, agent = Runtime(Journal(tmp_path / "other")), parrot()
    await asyncio.gather(
        runtime.run(agent, "first", id="same", thread="t"), other.run(agent, "second", id="same", thread="t")
    )
    assert [(await each.get("same")).output for each in (runtime, other)] == ["first", "second"]
    await other.run(agent, "again", thread="t")
    assert [message.text for message in agent.model[0].requests[-1].messages] == ["second", "second", "again"]


async def test_sub_agents_and_the_runs_module_inside_a_run_use_its_runtime(runtime):
    @workflow
    async def outer(text: str) -> str:
        inner = await parrot().run(text)
        await (await parrot().start(text, id="beside")).wait()
        return (await runs.get(inner.id)).output

    assert (await runtime.run(outer, "hello", user="aiko")).output == "hello"
    assert (await runtime.get("beside")).user == "aiko"


async def test_a_sub_agent_cannot_be_in_another_journal(runtime, tmp_path):
    @workflow
    async def outer() -> str:
        try:
            await Runtime(Journal(tmp_path / "other")).run(parrot(), "hi")
        except UsageError as error:
            return str(error)
        return "it ran"

    assert "another journal" in (await runtime.run(outer)).output


async def test_a_guarded_pause_is_answered_steered_replayed_and_forked_through_the_runtime(runtime):
    sent = []

    @tool(effect="send")
    def mail(to: str) -> str:
        """Send a mail."""
        sent.append(to)
        return "sent"

    model = ScriptedModel(
        lambda request: "done" if len(request.messages) > 1 else call("mail", to="<EMAIL_1>")
    )
    agent = Agent(model=model, tools=[mail], use=[Guards(), Gate(ask=["mail"])])
    paused = await runtime.run(agent, "Write to sato@example.jp")
    assert paused.status == "paused"
    await runtime.send(paused.id, "Be brief.")
    assert await runtime.decide(paused.id, "approve")
    assert (await runtime.resume(agent, paused.id)).output == "done"
    assert sent == ["sato@example.jp"]
    assert "Be brief." in [message.text for message in model.requests[-1].messages]
    assert (await runtime.replay(agent, paused.id)).same
    fork = await runtime.fork(paused.id)
    assert (await runtime.cancel(fork.id)).status == "cancelled"


async def test_a_stream_and_a_handle_stay_with_their_runtime_after_the_block(runtime):
    @workflow
    async def asks() -> str:
        return await ask_person("Which?", str)

    with runtime.as_current():
        assert current_runtime() is runtime
        stream, handle = parrot().stream("hi"), await asks.start()
    assert [event.kind async for event in stream][-1] == "run.completed"
    assert (await handle.wait()).status == "paused"
    assert (await handle.cancel()).status == "cancelled"


async def test_the_default_runtime_does_not_see_a_chosen_one(tmp_path):
    run = await Runtime(Journal(tmp_path)).run(parrot(), "hi")
    with pytest.raises(RunNotFound):
        await runs.get(run.id)


@pytest.mark.parametrize("is_named", [True, False])
async def test_a_server_keeps_the_runtime_that_it_was_made_with(runtime, is_named):
    tokens = {"a" * 32: "aiko"}
    if is_named:
        app = create_app(parrot(), tokens=tokens, runtime=runtime)
    else:
        with runtime.as_current():
            app = create_app(parrot(), tokens=tokens)
    headers = {"Authorization": f"Bearer {'a' * 32}"}
    client = httpx2.AsyncClient(
        transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1", headers=headers
    )
    async with app.router.lifespan_context(app), client:
        run = (await client.post("/api/runs", json={"agent": "parrot", "input": "hi", "wait": True})).json()
        assert [each["id"] for each in (await client.get("/api/runs")).json()["runs"]] == [run["id"]]
    assert (await runtime.get(run["id"])).output == "hi"


async def test_a_servers_sweeper_probes_and_other_routes_stay_in_its_runtime(runtime, monkeypatch):
    @workflow
    async def asks() -> str:
        return await ask_person("Which?", str)

    monkeypatch.setattr("kajitori.server.supervisor.SWEEP_SECONDS", 0.01)
    app = create_app([asks, parrot(use=[Guards()])], tokens={"a" * 32: "aiko"}, runtime=runtime)
    headers = {"Authorization": f"Bearer {'a' * 32}", "x-stainless-retry-count": "0"}
    client = httpx2.AsyncClient(
        transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1", headers=headers
    )
    async with app.router.lifespan_context(app), client:
        run = (await client.post("/api/runs", json={"agent": "asks", "wait": True})).json()
        await runtime.decide(run["id"], Decision("answer", result="this"))
        stream = await client.get(f"/api/runs/{run['id']}/stream?follow=true")  # only the sweeper resumes it
        assert "run.completed" in stream.text
        chat = {"model": "parrot", "messages": [{"role": "user", "content": "I am sato@example.jp"}]}
        assert (await client.post("/v1/chat/completions", json=chat)).is_success
        assert (await client.patch("/api/memory/notes/n", json={"changes": {"a": 1}})).is_success
        for path in ("/readyz", "/api/usage", "/api/threads", "/api/approvals", "/api/memory/notes"):
            assert (await client.get(path)).is_success
        assert (await client.post("/api/memory/forget", json={"confirm": True})).json() == {"runs": 2}


async def test_an_mcp_server_resumes_in_its_runtime(runtime):
    @workflow
    async def asks() -> str:
        return await ask_person("Which?", str)

    server = AgentServer(asks, runtime=runtime)
    run_id = (await server.call_tool("asks", {})).meta["kajitori"]["run"]
    assert not await runtime.can_go_on(await runtime.get(run_id))
    await runtime.decide(run_id, Decision("answer", result="this"))
    assert await runtime.can_go_on(await runtime.get(run_id))
    assert (await server.call_tool("resume_run", {"run": run_id})).content[0].text == "this"


async def test_an_eval_keeps_its_trials_verdicts_and_result_in_the_current_runtime(runtime):
    judge = ScriptedModel(lambda request: call("final_answer", reason="It is.", choice="yes"))
    with runtime.as_current():
        result = await evals.evaluate([{"input": "hi", "rubric": "It greets."}], parrot(), judge=judge)
        assert (await evals.load(result.id)).trials[0].scores[0].why == "It is."
    assert (await runtime.get(result.trials[0].run_id)).output == "hi"


async def test_an_mcp_server_keeps_its_runtime(runtime):
    result = await AgentServer(parrot(), runtime=runtime).call_tool("parrot", {"input": "hi"})
    assert not result.is_error
    with runtime.as_current():
        assert [run.status for run in await runs.recent()] == ["completed"]


async def test_a_fleet_refuses_a_journal_that_its_workers_cannot_share(tmp_path):
    from kajitori.fleet import Fleet

    with pytest.raises(UsageError, match="PostgreSQL"):
        await Runtime(Journal(tmp_path), Fleet()).run(parrot(), "hi")


async def test_mistakes_in_using_a_runtime_are_named(runtime):
    with pytest.raises(UsageError, match="takes a Journal"):
        Runtime("postgresql://user:hunter2@localhost/db")
    with pytest.raises(UsageError, match="an agent or a workflow"):
        await runtime.run("hi", parrot())
    with pytest.raises(UsageError, match="takes one input"):
        await runtime.run(parrot())
    with pytest.raises(UsageError, match="no option 'thred'"):
        await runtime.run(parrot(), "hi", thred="t")
    with pytest.raises(UsageError, match="takes a Fleet"):
        Runtime(runtime.journal, "queue")
    for swapped in (
        runtime.get(parrot(), "id"),
        runtime.cancel(parrot(), "id"),
        runtime.resume("id", parrot()),
    ):
        with pytest.raises(UsageError, match="arguments' order"):
            await swapped
    assert (await runtime.run(parrot(), input="hi")).output == "hi"


def test_an_agent_and_a_workflow_cannot_be_changed_but_for_their_description():
    @workflow
    async def flow() -> None: ...

    agent = parrot()
    for program in (agent, flow):
        with pytest.raises(AttributeError, match="immutable"):
            program.budget = Budget(steps=1)
        with pytest.raises(AttributeError, match="immutable"):
            program.output = int
        with pytest.raises(AttributeError, match="immutable"):
            del program.budget
        program.__doc__ = "It helps."
        with mock.patch.object(program, "run_sync", return_value="patched"):
            assert program.run_sync("hi") == "patched"
        assert copy.deepcopy(program) is program
    extended = using(agent, added := Capability())
    assert (extended.use, agent.use) == ((added,), ())
