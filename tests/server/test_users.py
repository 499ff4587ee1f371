"""One user's token gets nothing of another's. A route that is not tried here fails the test."""

import re

import pytest

from kajitori import Agent, Observations, Recall, memory, runs, workflow
from kajitori.journal.journal import current_journal
from kajitori.testing import ScriptedModel
from tests.memory.test_observations import observer
from tests.server.parts import ALICE, BOB, TOKENS, bearer, mailer, ok, parrot, start

SECRET = "zanzibar"
RUN = "/api/runs/{run_id}"
START = {"agent": "parrot", "input": "Hi", "wait": True}
# For each route, the requests to try: `<run>`, `<thread>` and so on stand for what is hers, and then for nothing.
TRIES = {
    "GET /api/me": [{}],
    "GET /api/agents": [{}],
    "GET /api/agents/{name}": [{}],
    "GET /v1/models": [{}],
    "GET /v1/models/{name}": [{}],
    "GET /api/runs": [{}, {"params": {"before": "<run>"}}, {"params": {"thread": "<thread>"}}],
    **{f"GET {RUN}{rest}": [{}] for rest in ("", "/stream", "/events", "/timeline", "/messages", "/context")},
    f"GET {RUN}/step": [{"params": {"key": "m1"}}],
    f"GET {RUN}/requests/{{number}}": [{}],
    f"GET {RUN}/context/{{number}}": [{}],
    f"POST {RUN}/cancel": [{}],
    f"POST {RUN}/send": [{"json": {"text": "Hi"}}],
    f"POST {RUN}/resume": [{}, {"json": {"decision": {"choice": "approve", "pause": "<approval>"}}}],
    f"POST {RUN}/fork": [{}, {"json": {"at": 999}}],
    f"DELETE {RUN}": [{"params": {"forks": "true"}}],
    "GET /api/threads": [{}],
    "GET /api/threads/{thread}": [{}, {"params": {"before": "<run>"}}],
    "PATCH /api/threads/{thread}": [{"json": {"title": "Mine"}}],
    "GET /api/approvals": [{}],
    "POST /api/approvals/{approval_id}": [{"json": {"choice": "approve"}}],
    "GET /api/usage": [{}],
    "GET /api/memory/notes": [{}],
    "GET /api/memory/notes/{name}": [{}, {"params": {"version": "1"}}],
    "GET /api/memory/observations": [{}, {"params": {"thread": "<thread>"}}],
    "POST /api/memory/recall": [{"json": {"query": SECRET, "agent": "parrot"}}],
    "POST /api/guards/check": [{"json": {"text": "<EMAIL_1>"}}],
    "PATCH /api/memory/notes/{name}": [{"json": {"changes": {"a": "b"}, "version": 0}}],
    "POST /api/runs": [
        {"json": {**START, "thread": "<thread>"}},
        {"json": {**START, "idempotency_key": "<key>"}},
    ],
    "POST /api/tools/try": [
        {"json": {"agent": "mailer", "tool": "x", "idempotency_key": "<key>", "wait": True}}
    ],
    "POST /v1/chat/completions": [
        {
            "json": {"model": "parrot", "messages": [{"role": "user", "content": "Hi"}]},
            "headers": {"Idempotency-Key": "<key>", "x-stainless-retry-count": "1"},
        }
    ],
    "POST /api/memory/forget": [{"json": {"confirm": True}}],
}
_CHANGING = r"web-[0-9a-f]+|\d{4}-\d\d-\d\dT[\d:.]+|\"(seconds|created|runs)\":[\d.e-]+"


def filled(value, names):
    if isinstance(value, dict):
        return {key: filled(each, names) for key, each in value.items()}
    return names.get(value.strip("<>"), value) if isinstance(value, str) and value[0] == "<" else value


async def send(client, route, names, token, request):
    method, path = route.split()
    name = names["note"] if "notes" in path else "parrot"
    path = path.format(
        run_id=names["run"], approval_id=names["approval"], thread=names["thread"], name=name, number=1
    )
    request = filled(request, names)
    return await client.request(
        method, path, **{**request, "headers": {**request.get("headers", {}), **bearer(token)}}
    )


def likeness(response, names):
    text = response.text
    for kind, value in names.items():
        text = text.replace(value, kind)
    return response.status_code, re.sub(_CHANGING, "", text)


async def all_of_hers():
    ids = [row.id for row in await current_journal().all_rows() if row.user == "alice"]
    inboxes = [await current_journal().waiting(each) for each in ids]
    return [await runs.events(each) for each in ids], inboxes, await memory.export("alice")


@pytest.fixture
async def hers(api, monkeypatch):
    monkeypatch.setenv("KAJITORI_EMBEDDINGS", "none")
    agent = mailer([], use=[Recall()])

    @workflow
    async def outer() -> None:
        await agent.run(SECRET)

    client = await api(agent, parrot(), outer, tokens=TOKENS)
    client.headers.update(bearer(ALICE))
    done = await start(client, "mailer", SECRET, thread="her-thread")
    ok(
        await client.post(
            f"/api/approvals/{done['pauses'][0]['id']}", json={"choice": "approve", "wait": True}
        )
    )
    waiting = await start(client, "mailer", SECRET, thread="her-thread", idempotency_key="her-key")
    child = (await start(client, "outer", ""))["pauses"][0]
    fork = ok(await client.post(f"/api/runs/{done['id']}/fork", json={"wait": True}))
    gone = await start(client, "parrot", SECRET)
    for _ in range(2):  # she alone may do it again
        ok(await client.delete(f"/api/runs/{gone['id']}"))
    ok(await client.patch("/api/memory/notes/her-note", json={"changes": {"Place": SECRET}}))
    names = {"thread": "her-thread", "key": "her-key", "note": "her-note", "run": "", "approval": ""}
    ok(await send(client, "POST /v1/chat/completions", names, ALICE, TRIES["POST /v1/chat/completions"][0]))
    pairs = [
        (waiting["id"], waiting["pauses"][0]["id"]),
        (done["id"], done["pauses"][0]["id"]),
        (waiting["id"][:-2], waiting["pauses"][0]["id"][:-2]),
        (child["run_id"], child["id"]),
        (fork["id"], waiting["id"]),
        (gone["id"], "none-such"),
    ]
    return client, [{**names, "run": run, "approval": approval} for run, approval in pairs]


@pytest.mark.slow
@pytest.mark.both_stores
async def test_every_route_answers_for_what_is_hers_as_for_what_does_not_exist(hers):
    client, cases = hers
    paths = ok(await client.get("/api/openapi.json"))["paths"]
    assert {f"{method.upper()} {path}" for path in paths for method in paths[path]} == set(TRIES)
    before, her_ids = await all_of_hers(), [row.id for row in await current_journal().all_rows()]
    nothing = {kind: f"no-such-{kind}" for kind in cases[0]}
    for route, requests in TRIES.items():
        for request in requests:
            for names in cases if re.search("run_id|approval_id|<run>", f"{route}{request}") else cases[:1]:
                theirs = await send(client, route, names, BOB, request)
                unknown = await send(client, route, nothing, BOB, request)
                assert likeness(theirs, names) == likeness(unknown, nothing), route
                assert theirs.status_code in (200, 404) or "notes" in route, (
                    route
                )  # so it got past validation
                told = theirs.text.replace(names["run"], "").replace(names["approval"], "")
                assert not any(word in told for word in (SECRET, "alice", 'scripted","agent', *her_ids)), (
                    route
                )
            as_her = {**request, "params": {**request.get("params", {}), "user": "alice"}}
            assert SECRET not in (await send(client, route, cases[0], BOB, as_her)).text, route
            assert (await send(client, route, cases[0], "x" * 20, request)).status_code == 401, route
    assert await all_of_hers() == before


@pytest.mark.slow
async def test_the_same_requests_do_reach_her_data_with_her_own_token(hers):
    client, cases = hers
    reading = [
        route for route in TRIES if re.match("GET /api/(runs|threads|approvals|memory/notes)|.*recall", route)
    ]
    for route in reading:
        response = await send(client, route, cases[0], ALICE, TRIES[route][0])
        assert response.status_code == 200, route
        assert SECRET in response.text or route.endswith(("/timeline", "/context")), route
    assert ok(await client.get("/api/usage")) and not ok(await client.get("/api/usage", headers=bearer(BOB)))


async def test_a_thread_of_the_same_name_shares_no_history_and_no_observations(api):
    observing = Observations(observe_at=250, model=ScriptedModel(observer))
    agent = Agent("noter", model=ScriptedModel(lambda request: "Noted."), use=[observing])
    client = await api(agent, tokens=TOKENS)
    cities = {ALICE: SECRET, BOB: "osaka"}
    for token, city in cities.items():
        client.headers.update(bearer(token))
        agent.model[0].requests.clear()
        for fact in (f"city is {city}", "pet is quokka", "food is ramen"):
            await start(client, "noter", f"fact {fact}." + " And so on." * 60, thread="t")
            await observing.wait()
    his_context = repr(agent.model[0].requests)
    assert "osaka" in his_context and SECRET not in his_context
    for token, city in cities.items():
        for params in ({}, {"thread": "t"}):
            seen = ok(await client.get("/api/memory/observations", params=params, headers=bearer(token)))
            assert [each for each in cities.values() if each in str(seen["t"])] == [city]
