"""A chat front end has one token, and names in each request the person whom it asks for."""

import asyncio

import openai
import pytest

from kajitori import Agent, Guards, Knowledge, Recall, UsageError, memory, workflow
from kajitori.server import Limits, create_app
from kajitori.testing import ScriptedModel
from tests.helpers import until
from tests.server.parts import ALICE, BOB, TOKENS, Halting, bearer, mailer, ok, parrot, refusal, start
from tests.server.test_openai import official

HEADER = "X-OpenWebUI-User-Id"
WAYS = {
    "user": lambda name: {"user": name},
    "safety_identifier": lambda name: {"safety_identifier": name, "user": "the front end"},
    "header": lambda name: {"extra_headers": {HEADER: name}, "user": "what anyone may type"},
}


@pytest.fixture(autouse=True)
def no_embeddings(monkeypatch):
    monkeypatch.setenv("KAJITORI_EMBEDDINGS", "none")


def teller(*use):
    """Answers with all that it was shown."""
    model = ScriptedModel(lambda request: " | ".join(message.text for message in request.messages))
    return Agent("teller", model=model, use=use or [Recall()])


async def ask(client, token, text, model="teller", **more):
    async with official(client, token, max_retries=0) as ai:
        messages = [{"role": "user", "content": text}]
        reply = await ai.chat.completions.create(model=model, messages=messages, **more)
    return reply.choices[0].message.content, reply.kajitori


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [TOKENS, None])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_what_one_person_said_is_recalled_for_them_alone(api, way, tokens):
    client = await api(teller(), tokens=tokens)
    await ask(client, ALICE, "金庫の暗証番号は zanzibar です。", **way("u-1"))
    for other in (way("u-2"), way("U-1"), way("u-1/end-user:u-1"), {}):
        assert "zanzibar" not in (await ask(client, ALICE, "金庫の暗証番号は?", **other))[0]
    assert "zanzibar" in (await ask(client, ALICE, "金庫の暗証番号は?", **way("u-1")))[0]


@pytest.mark.slow
async def test_no_name_reaches_another_tokens_end_user_or_a_real_user(api):
    near = "near-" + "n" * 20
    client = await api(agent := teller(), tokens={**TOKENS, near: "alice/end-user"})
    await ask(client, ALICE, "The safe code is zanzibar.", user="end-user:x")
    await ask(client, ALICE, "The safe code is zanzibar.")
    await agent.run("The safe code is zanzibar.", user="carol")
    for token in (BOB, near):
        for name in ("alice", "carol", "x", "end-user:x", "alice/end-user:end-user:x", "../alice", ""):
            assert "zanzibar" not in (await ask(client, token, "The safe code?", user=name))[0]
        theirs = {"user": "alice/end-user:end-user:x"}
        assert refusal(await client.get("/api/runs", params=theirs, headers=bearer(token)))[1] == "other_user"
        assert "zanzibar" not in (await client.get("/api/runs", headers=bearer(token))).text
    with pytest.raises(UsageError, match="end user"):
        create_app(agent, tokens={BOB: "alice/end-user:x"})


@pytest.mark.both_stores
async def test_the_tokens_holder_lists_reads_approves_cancels_and_deletes_their_runs(api):
    client = await api(mailer(sent := [], use=[Guards()]), tokens=TOKENS)
    client.headers.update(bearer(ALICE))
    first, second = [
        (await ask(client, ALICE, f"To {name}@example.com", "mailer", user=name))[1]
        for name in ("ann", "ben")
    ]
    listed = ok(await client.get("/api/runs"))["runs"]
    assert [run["user"] for run in listed] == ["alice/end-user:ben", "alice/end-user:ann"]
    for params in ({"end_user": "ann"}, {"user": "alice/end-user:ann"}):
        assert [run["id"] for run in ok(await client.get("/api/runs", params=params))["runs"]] == [
            first["run"]
        ]
    waiting = ok(await client.get("/api/approvals"))
    assert [each["placeholders"] for each in waiting] == [
        {"<EMAIL_1>": f"{name}@example.com"} for name in ("ann", "ben")
    ]
    approve = f"/api/approvals/{waiting[0]['id']}"
    assert (await client.post(approve, json={"choice": "approve"}, headers=bearer(BOB))).status_code == 404
    assert (await client.get(f"/api/runs/{first['run']}", headers=bearer(BOB))).status_code == 404
    assert ok(await client.post(approve, json={"choice": "approve", "wait": True}))["status"] == "completed"
    assert sent == ["To ann@example.com"]
    assert ok(await client.post(f"/api/runs/{second['run']}/cancel"))["status"] == "cancelled"
    assert ok(await client.delete(f"/api/runs/{second['run']}"))["deleted"] == [second["run"]]


async def test_threads_and_notes_are_an_end_users_own_and_sub_agents_can_be_looked_into(api):
    agent = teller()

    @workflow
    async def outer() -> None:
        await agent.run("Hi")

    client = await api(agent, outer, tokens=TOKENS)
    client.headers.update(bearer(ALICE))
    client.params = {"end_user": "ann"}
    await start(client, "teller", "I am in Kobe.", thread="t")
    ok(await client.patch("/api/memory/notes/n", json={"changes": {"city": "Kobe"}}))
    run = await start(client, "outer", "")
    for params in ({"end_user": "ben"}, {}):
        client.params = params
        assert ok(await client.get("/api/threads")) == ok(await client.get("/api/memory/notes")) == []
        assert "Kobe" not in (await start(client, "teller", "Where am I?", thread="t"))["output"]
    assert "model" in [span["kind"] for span in ok(await client.get(f"/api/runs/{run['id']}/timeline"))]


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_one_idempotency_key_is_a_run_for_each_end_user(api, way):
    client = await api(parrot())
    ids = []
    for name in ("ann", "ben", "ann"):
        named = way(name)
        named["extra_headers"] = {**named.get("extra_headers", {}), "Idempotency-Key": "k"}
        ids.append((await ask(client, "none", "Hi", "parrot", **named))[1]["run"])
    assert ids[0] == ids[2] != ids[1]


async def test_a_retry_does_not_take_the_place_of_another_end_users_try(api):
    model = Halting("", lambda request: "Done.")
    client = await api(Agent("slow", model=model))
    body = {"model": "slow", "messages": [{"role": "user", "content": "Hi"}]}

    def attempt(name, count):
        headers = {HEADER: name, "x-stainless-retry-count": str(count)}
        return client.post("/v1/chat/completions", json=body, headers=headers)

    given_up = asyncio.create_task(attempt("ann", 0))
    await until(lambda: client.app.state.supervisor.live)
    (hers,) = client.app.state.supervisor.live
    given_up.cancel()
    await asyncio.wait([given_up])
    bens = asyncio.create_task(attempt("ben", 1))
    await until(lambda: len(client.app.state.supervisor.live) == 2)
    anns = asyncio.create_task(attempt("ann", 1))
    await asyncio.sleep(0.3)
    model.go.set()
    assert ok(await bens)["kajitori"]["run"] != hers == ok(await anns)["kajitori"]["run"]


async def test_new_names_do_not_raise_a_tokens_limit_on_runs(api):
    model = Halting("", lambda request: "Done.")
    client = await api(Agent("slow", model=model), tokens=TOKENS, limits=Limits(runs=1))
    first = asyncio.create_task(ask(client, ALICE, "Hi", "slow", user="ann"))
    await until(lambda: client.app.state.supervisor.live)
    for other in ({"user": "ben"}, {}):
        with pytest.raises(openai.RateLimitError):
            await ask(client, ALICE, "Hi", "slow", **other)
    model.go.set()
    await first


async def test_a_name_that_cannot_be_kept_apart_is_refused(api):
    client = await api(parrot())
    for name in ("x" * 484, "a\0b", {"id": "ann"}, ["ann"], True):
        with pytest.raises(openai.BadRequestError):
            await ask(client, "none", "Hi", "parrot", user=name)
    with pytest.raises(openai.BadRequestError, match="twice"):
        await ask(client, "none", "Hi", "parrot", user="ann", extra_query={"end_user": "ben"})
    for name in ("x" * 483, 0, "佐藤 太郎"):
        run = (await ask(client, "none", "Hi", "parrot", user=name))[1]["run"]
        assert ok(await client.get(f"/api/runs/{run}"))["user"] == f"default/end-user:{name}"


async def test_an_end_user_finds_the_documents_of_their_own_token(api, tmp_path):
    (tmp_path / "hours.md").write_text("The canteen opens at 11:40.", encoding="utf-8")
    await Knowledge(user="alice").add(tmp_path / "hours.md")
    for user, is_found in (("alice/end-user:ann", True), ("bob/end-user:alice", False)):
        assert bool(await Knowledge(user=user).search("canteen")) == is_found


@pytest.mark.both_stores
async def test_usage_counts_end_users_and_forgetting_reaches_one_or_all_of_them(api):
    model = ScriptedModel(lambda request: "Noted.", usd_per_call=0.25)
    client = await api(Agent("teller", model=model, use=[Recall()]), tokens=TOKENS)
    client.headers.update(bearer(ALICE))
    for token, name in ((ALICE, "ann"), (ALICE, "ann/end-user:x"), (ALICE, "ben"), (BOB, "ann")):
        await ask(client, token, "Hi", user=name)
    ok(await client.patch("/api/memory/notes/n?end_user=runless", json={"changes": {"city": "Kobe"}}))
    for params, usd in (({}, 0.75), ({"end_user": "ann"}, 0.25)):
        assert sum(each["usage"]["usd"] for each in ok(await client.get("/api/usage", params=params))) == usd
    assert ok(await client.post("/api/memory/forget?end_user=ann", json={"confirm": True})) == {"runs": 1}
    assert ok(await client.post("/api/memory/forget", json={"confirm": True})) == {"runs": 2}
    assert ok(await client.get("/api/runs"))["runs"] == await memory.notes("alice/end-user:runless") == []
    assert len(ok(await client.get("/api/runs", headers=bearer(BOB)))["runs"]) == 1
