import asyncio
import base64
from datetime import UTC, datetime
from urllib.parse import quote
from zoneinfo import ZoneInfo

import pytest

from kajitori import Agent, Budget, Files, Gate, Guards, Recall, UsageError, ask_person, runs, sleep, workflow
from kajitori.journal.vault import Vault
from kajitori.server import create_app
from kajitori.testing import ScriptedModel, call
from tests.helpers import PNG, echo, events_of
from tests.server.parts import ALICE, TOKENS, Halting, bearer, mailer, ok, parrot, reaches, refusal, start


@pytest.mark.both_stores
async def test_the_same_key_gives_the_same_run_even_at_once(api):
    client = await api(agent := parrot())
    same = await asyncio.gather(*(start(client, "parrot", "見積", idempotency_key="k") for _ in range(5)))
    assert {(run["id"], run["output"]) for run in same} == {(same[0]["id"], "You said: 見積")}
    assert len(agent.model[0].requests) == 1
    other = await client.post("/api/runs", json={"agent": "parrot", "input": "else", "idempotency_key": "k"})
    assert other.status_code == 400 and "another input" in other.text


async def test_a_workflows_arguments_are_checked_and_cannot_pass_for_options(api):
    @workflow
    async def double(number: int, user: str = "nobody") -> str:
        """Twice as much."""
        return f"{number * 2} {user}"

    client = await api(double)
    (listed,) = ok(await client.get("/api/agents"))
    assert (listed["description"], listed["input_schema"]["required"]) == ("Twice as much.", ["number"])
    run = await start(client, "double", {"number": 2, "user": "eve"})
    assert (run["output"], run["user"]) == ("4 eve", "default")
    assert (await start(client, "double", "3"))["output"] == "6 nobody"
    for wrong in ({"number": "x"}, {}, {"number": 1, "model": "local/x.gguf"}):
        response = await client.post("/api/runs", json={"agent": "double", "input": wrong})
        assert refusal(response) == (400, "invalid_request")


@pytest.mark.both_stores
async def test_runs_are_filtered_and_paged(api):
    client = await api(parrot(), parrot("other"))
    ids = [(await start(client, "parrot", str(number)))["id"] for number in range(3)]
    await start(client, "other")
    first = ok(await client.get("/api/runs", params={"agent": "parrot", "limit": 2}))
    second = ok(await client.get("/api/runs", params={"agent": "parrot", "before": first["next"]}))
    assert [run["id"] for run in (*first["runs"], *second["runs"])] == ids[::-1] and second["next"] is None
    assert ok(await client.get("/api/runs?status=failed"))["runs"] == []


@pytest.mark.both_stores
async def test_the_first_decision_wins_and_is_signed_by_the_token(api):
    client = await api(mailer(sent := []), tokens=TOKENS)
    client.headers.update(bearer(ALICE))
    run = await start(client, "mailer", "draft", thread="a/見積")
    (approval,) = ok(await client.get("/api/approvals"))
    assert (approval["run"], approval["arguments"]) == (run["id"], {"body": "draft"})
    edit = {"choice": "edit", "arguments": {"body": "final"}, "wait": True}
    answers = await asyncio.gather(
        *(client.post(f"/api/approvals/{approval['id']}", json=edit) for _ in range(4))
    )
    assert sorted(answer.status_code for answer in answers) == [200, 409, 409, 409]
    assert sent == ["final"] and ok(await client.get("/api/approvals")) == []

    assert (await client.patch("/api/threads/a/見積", json={"title": "Quote"})).status_code == 204
    assert [(each["title"], each["agent"]) for each in ok(await client.get("/api/threads"))] == [
        ("Quote", "mailer")
    ]
    (turn,) = ok(await client.get("/api/threads/a/見積"))["turns"]
    assert [message["role"] for message in turn["messages"]] == ["user", "assistant", "assistant"]
    (shown,) = turn["messages"][1]["calls"]
    assert (shown["status"], shown["decision"]["by"], shown["step"]) == ("done", "alice", approval["step"])


async def test_a_second_approval_is_taken_while_the_run_works_on_the_first(api):
    model = Halting("", call("mail", body="one"), "Done.")
    slow, sent = Agent("slow", model=model, tools=mailer([]).tools), []
    quick = mailer(sent)

    @workflow
    async def both() -> None:
        await asyncio.gather(slow.run("one"), quick.run("two"))

    client = await api(both)
    model.go.set()
    run = await start(client, "both", "")
    model.go.clear()
    one, two = sorted(ok(await client.get("/api/approvals")), key=lambda each: each["arguments"]["body"])
    ok(await client.post(f"/api/approvals/{one['id']}", json={"choice": "approve"}))
    await reaches(client, run["id"], "running")
    assert [each["id"] for each in ok(await client.get("/api/approvals"))] == [two["id"]]
    ok(await client.post(f"/api/approvals/{two['id']}", json={"choice": "approve"}))
    model.go.set()
    await reaches(client, run["id"], "completed")
    assert sent == ["two"]


@pytest.mark.slow
@pytest.mark.both_stores
async def test_an_approval_from_elsewhere_and_a_sleep_that_is_over_are_resumed(api):
    @workflow
    async def nap() -> str:
        await sleep(0.3, pause=True)
        return await ask_person("Awake?")

    client = await api(agent := mailer(sent := []), nap)
    not_ours, run = await agent.run("from a script"), await start(client, "mailer", "hello")
    await runs.decide(not_ours.id, "approve")
    await runs.decide(run["id"], "approve")
    await reaches(client, run["id"], "completed")
    assert sent == ["hello"]

    run = await start(client, "nap", "")
    while not run["pauses"] or run["pauses"][0]["kind"] != "input":
        run = await reaches(client, run["id"], "paused")
    answer = {"decision": {"choice": "answer", "result": "yes"}, "wait": True}
    assert ok(await client.post(f"/api/runs/{run['id']}/resume", json=answer))["output"] == "yes"


async def test_a_budget_is_raised_only_up_to_the_servers(api):
    agent = Agent(
        "a", model=ScriptedModel(call("echo", text="x"), "Done."), tools=[echo], budget=Budget(steps=1)
    )
    client = await api(agent, max_budget=Budget(steps=5, tokens=9_000))
    run = await start(client, "a")
    assert (run["status"], run["budget"]["tokens"]) == ("stopped", 9_000)
    resume = f"/api/runs/{run['id']}/resume"
    for budget in ({"steps": 6}, {"steps": None}, {"tokens": None}):
        assert refusal(await client.post(resume, json={"budget": budget})) == (403, "budget_not_allowed")
    assert ok(await client.post(resume, json={"budget": {"steps": 5}, "wait": True}))["output"] == "Done."


@pytest.mark.slow
async def test_only_offered_models_are_chosen_and_a_fork_may_switch(api, serve):
    server = serve("Hosted.")
    client = await api(parrot(), models=["openai/m"])
    assert ok(await client.get("/api/agents/parrot"))["models"] == ["scripted", "openai/m"]
    run = await start(client, "parrot", model="scripted")
    for path, body in (("", {"agent": "parrot", "input": "x"}), (f"/{run['id']}/fork", {})):
        response = await client.post(f"/api/runs{path}", json={**body, "model": "local/x.gguf"})
        assert refusal(response) == (403, "model_not_allowed")
    body = {"model": "openai/m", "wait": True, "idempotency_key": "f"}
    fork, again = [ok(await client.post(f"/api/runs/{run['id']}/fork", json=body)) for _ in range(2)]
    assert (fork["output"], fork["base"], again["id"]) == ("Hosted.", run["id"], fork["id"])
    assert [(await client.get(f"/api/runs/{fork['id']}/requests/1")).content] == server.bodies
    deleted = ok(await client.delete(f"/api/runs/{run['id']}?forks=true"))["deleted"]
    assert set(deleted) == {run["id"], fork["id"]}
    assert (await client.get(f"/api/runs/{fork['id']}")).status_code == 404
    assert ok(await client.delete(f"/api/runs/{run['id']}"))["deleted"] == [run["id"]]


async def test_a_run_of_other_code_under_the_same_name_is_shown_and_never_resumed(api):
    other = mailer(sent := [])
    other = other.with_origin(entry="elsewhere.py:agent")
    run = await other.run("hello")
    client = await api(mailer(sent))
    assert refusal(await client.post(f"/api/runs/{run.id}/resume")) == (409, "not_served")
    shown = ok(
        await client.post(f"/api/approvals/{run.pauses[0].id}", json={"choice": "approve", "wait": True})
    )
    assert (shown["status"], shown["served"], sent) == ("paused", False, [])
    assert "elsewhere.py" not in (await client.get(f"/api/runs/{run.id}/events")).text


async def test_a_run_takes_an_image_a_message_and_a_cancel(api):
    model = Halting("", "First.", "Second.")
    client = await api(Agent("a", model=model))
    image = "data:image/png;base64," + base64.b64encode(PNG).decode()
    doomed, run = [await start(client, "a", wait=False, images=[image]) for _ in range(2)]
    assert ok(await client.post(f"/api/runs/{doomed['id']}/cancel"))["status"] == "cancelled"
    ok(await client.post(f"/api/runs/{run['id']}/send", json={"text": "Also this."}))
    model.go.set()
    await reaches(client, run["id"], "completed")
    messages = ok(await client.get(f"/api/runs/{run['id']}/messages"))["messages"]
    assert [each["text"] for each in messages] == ["Go.", "First.", "Also this.", "Second."]
    assert messages[0]["images"] == [image]


@pytest.mark.both_stores
async def test_the_timeline_the_context_and_the_usage_add_up_through_a_sub_agent(api):
    helper = Agent(
        "helper", model=ScriptedModel(call("echo", text="x"), "Found.", usd_per_call=0.25), tools=[echo]
    )

    @workflow
    async def job() -> str:
        return (await helper.run("Look.")).output

    client = await api(job)
    run = await start(client, "job", "")
    top, *under = ok(await client.get(f"/api/runs/{run['id']}/timeline"))
    assert [(each["kind"], each["parent"]) for each in under] == [("model", 0), ("tool", 0), ("model", 0)]
    assert (top["kind"], top["usd"], top["input_tokens"]) == ("agent", 0.5, run["usage"]["input_tokens"])
    child = f"/api/runs/{top['child']}"
    step = ok(await client.get(f"{child}/step", params={"key": under[1]["step"]}))
    assert [event["kind"] for event in step] == ["gate.decided", "tool.started", "tool.finished"]
    first, second = ok(await client.get(f"{child}/context"))
    assert first["tokens"]["results"] == 0 < second["tokens"]["results"]
    assert [[label["source"] for label in each["labels"]] for each in (first, second)] == [
        ["user"],
        [echo.label.source],
    ]
    assert [part["kind"] for part in ok(await client.get(f"{child}/context/2"))["parts"]] == [
        "input",
        "reply",
        "results",
    ]

    finished = (await events_of(top["child"], "model.finished"))[-1]
    for zone in ("Pacific/Kiritimati", "Pacific/Pago_Pago"):  # never on the same day
        rows = ok(await client.get("/api/usage", params={"timezone": zone}))
        day = datetime.fromtimestamp(finished.time, UTC).astimezone(ZoneInfo(zone)).date()
        assert (rows[-1]["day"], rows[-1]["model"], sum(row["usage"]["usd"] for row in rows)) == (
            str(day),
            "scripted",
            0.5,
        )
    assert (await client.get("/api/usage?timezone=../x")).status_code == 400


async def test_a_tried_tool_passes_the_gate_and_the_journal_and_asks_no_model(api, tmp_path):
    (tmp_path / "a.txt").write_text("hello")
    agent = mailer(sent := [], use=[Files(tmp_path), Gate(deny=["list_files"])])
    client = await api(agent)
    assert {"mail", "read_file"} <= {
        each["name"] for each in ok(await client.get("/api/agents/mailer"))["tools"]
    }

    async def attempt(tool, **arguments):
        body = {"agent": "mailer", "tool": tool, "arguments": arguments, "wait": True}
        return ok(await client.post("/api/tools/try", json=body))

    assert "hello" in (await attempt("read_file", path="a.txt"))["output"]["text"]
    assert "not permitted" in (await attempt("list_files"))["output"]["text"]
    assert (await attempt("mail"))["output"]["is_error"]
    (pause,) = (await attempt("mail", body="hi"))["pauses"]
    assert sent == []
    run = ok(await client.post(f"/api/approvals/{pause['id']}", json={"choice": "approve", "wait": True}))
    assert (run["output"], sent, agent.model[0].requests) == (
        {"text": "sent hi", "is_error": False},
        ["hi"],
        [],
    )


async def test_a_trial_of_the_guards_keeps_nothing(api):
    client = await api(parrot(use=[Guards()]))
    found = ok(
        await client.post("/api/guards/check", json={"text": "Mail sato@example.jp", "agent": "parrot"})
    )
    assert [each["then"] for each in found["verdicts"]] == ["pass", "rewrite", "pass"]
    assert found["text"] == "Mail <EMAIL_1>" and await Vault().values("default", ["<EMAIL_1>"]) == {}


@pytest.mark.slow
async def test_memory_is_edited_by_version_searched_and_forgotten(api):
    client = await api(parrot(use=[Recall(embeddings="none")]))
    note = "/api/memory/notes/memory"
    ok(await client.patch(note, json={"changes": {"User": {"Name": "佐藤", "City": "Kobe"}}}))
    assert ok(await client.patch(note, json={"remove": [["User", "City"]], "version": 1}))["data"] == {
        "User": {"Name": "佐藤"}
    }
    assert refusal(await client.patch(note, json={"changes": {"a": "b"}, "version": 1})) == (409, "stale")
    assert "Kobe" in ok(await client.get(f"{note}?version=1"))["text"]
    await start(client, "parrot", "お見積もりは150万円です", thread="t")
    search = {"query": "見積", "agent": "parrot"}
    assert "150万円" in ok(await client.post("/api/memory/recall", json=search))["hits"][0]["said"]["text"]
    assert (await client.post("/api/memory/forget", json={})).status_code == 400
    assert ok(await client.post("/api/memory/forget", json={"confirm": True})) == {"runs": 1}
    assert ok(await client.post("/api/memory/recall", json=search))["hits"] == []
    assert ok(await client.get("/api/memory/notes")) == []


async def test_a_run_that_interrupts_itself_is_not_resumed_for_ever(api):
    @workflow
    async def quits() -> None:
        raise asyncio.CancelledError

    run = await start(await api(quits), "quits", "")
    assert run["status"] == "stopped" and len(await events_of(run["id"], "run.started")) == 1


async def test_a_thread_or_a_note_of_any_name_is_read_back_as_itself(api):
    client = await api(parrot())
    for name in ("a", "a\n", "a\nb", "見積/一", "50%?#", "a\0b"):
        run, escaped = await start(client, "parrot", thread=name), quote(name, safe="")
        turns = ok(await client.get(f"/api/threads/{escaped}"))["turns"]
        assert [turn["run"]["id"] for turn in turns] == [run["id"]]
    assert ok(await client.get("/api/memory/notes/a%0Ab"))["name"] == "a\nb"


async def test_a_question_is_no_approval(api):
    @workflow
    async def asking() -> str:
        return await ask_person("Go on?")

    client = await api(asking)
    run = await start(client, "asking", "")
    answer = await client.post(f"/api/approvals/{run['pauses'][0]['id']}", json={"choice": "reject"})
    assert refusal(answer) == (404, "not_found")


def test_a_workflow_that_cannot_be_served_is_named():
    @workflow
    async def total(*amounts: int) -> int:
        return sum(amounts)

    with pytest.raises(UsageError, match="The workflow total cannot be served"):
        create_app(total)
