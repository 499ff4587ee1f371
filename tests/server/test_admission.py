import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from kajitori import UsageError, runs
from kajitori.server import Limits, create_app
from kajitori.server.caller import tokens_from
from tests.server.parts import ALICE, BOB, TOKENS, bearer, frames, mailer, ok, parrot, reaches, refusal, start

JSON = {"Content-Type": "application/json"}


async def test_another_site_a_rebound_name_and_a_proxy_are_refused(api):
    client = await api(parrot(), hosts=["agents.test"], origins=["https://app.test"])
    for headers, code in (
        ({"Host": "rebound.test"}, "host_not_allowed"),
        ({"Host": "localhost.rebound.test"}, "host_not_allowed"),
        ({"Origin": "https://other.test"}, "origin_not_allowed"),
        ({"Origin": "http://127.0.0.1:1"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"X-Forwarded-For": "127.0.0.1"}, "tokens_required"),
        ({"Forwarded": "for=192.0.2.1"}, "tokens_required"),
    ):
        assert refusal(await client.get("/api/runs", headers=headers)) == (403, code)
    for headers in ({"Host": "Agents.test:80"}, {"Host": "[::1]:8000"}, {"Origin": client.url}):
        ok(await client.get("/api/runs", headers=headers))
    asking = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}
    assert (await client.options("/api/runs", headers=asking)).headers[
        "access-control-allow-origin"
    ] == "https://app.test"
    for headers in ({"Content-Type": "text/plain"}, {}):
        response = await client.post("/api/runs", content='{"agent":"parrot","input":"x"}', headers=headers)
        assert refusal(response) == (415, "not_json")
    assert await runs.recent() == []


async def test_without_tokens_another_machine_is_refused_whatever_was_bound(api):
    def from_afar(app):
        async def wrapped(scope, receive, send):
            await app({**scope, "client": ("192.0.2.1", 1)}, receive, send)

        return wrapped

    assert refusal(await (await api(parrot(), wrap=from_afar)).get("/api/me")) == (403, "tokens_required")


async def test_bad_bodies_get_a_clear_refusal(api):
    async def chunks():
        for _ in range(30):
            yield b" " * 1_000

    client = await api(parrot(), limits=Limits(body_bytes=20_000))
    for content, expected in (
        (b" " * 20_001, (413, "too_large")),
        (chunks(), (413, "too_large")),
        (b"[" * 65 + b"]" * 65, (400, "too_deep")),
        (b"[" * 10_000, (400, "too_deep")),
        (b"[" * 64 + b"]" * 64, (400, "invalid_request")),
        (b'{"agent": "parrot", "input": "\\ud800"}', (400, "not_json")),
        ('{"agent": "見積"}'.encode("cp932"), (400, "not_json")),
        (b'{"agent": "parrot", "input": " "}', (400, "invalid_request")),
        (b'{"agent": "parrot", "input": "x", "thred": "t"}', (400, "invalid_request")),
        (b'{"agent": "examples/serve.py:support", "input": "x"}', (404, "not_found")),
    ):
        assert refusal(await client.post("/api/runs", content=content, headers=JSON)) == expected
    ok(
        await client.post(
            "/api/runs", content='{"agent":"parrot","input":"x"}'.encode("utf-8-sig"), headers=JSON
        )
    )
    assert refusal(await client.get("/docs")) == (404, "not_found")


@pytest.mark.slow
async def test_a_small_body_of_very_many_values_is_refused_but_a_text_about_them_is_not(api):
    client = await api(parrot())
    for many in ([1] * 100_001, [[]] * 100_001, dict.fromkeys(map(str, range(100_001)), "\\")):
        response = await client.patch("/api/memory/notes/n", json={"remove": many})
        assert refusal(response) == (413, "too_large") and "100,000 values" in response.text
    text = '\\",[{' * 100_001
    assert not ok(await client.post("/api/guards/check", json={"text": text}))["blocked"]


async def test_one_users_rate_does_not_hold_up_another(api):
    client = await api(parrot(), tokens=TOKENS, limits=Limits(requests_per_minute=2))
    answers = [await client.get("/api/me", headers=bearer(token)) for token in (ALICE, ALICE, ALICE, BOB)]
    assert [answer.status_code for answer in answers] == [200, 200, 429, 200]
    assert int(answers[2].headers["retry-after"]) > 0


async def test_mounted_with_no_lifespan_it_serves_streams_and_resumes(api):
    outer = await api(mailer(sent := []), wrap=lambda app: Starlette(routes=[Mount("/agents", app)]))
    async with httpx2.AsyncClient(base_url=f"{outer.url}/agents", trust_env=False) as client:
        assert ok(await client.get("/api/openapi.json"))["servers"] == [{"url": "/agents"}]
        run = await start(client, "mailer")
        assert [frame async for frame in frames(client, run["id"])][-1].data["status"] == "paused"
        await runs.decide(run["id"], "approve")
        await reaches(client, run["id"], "completed")
    assert sent == ["Go."]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp932"])
def test_a_file_of_tokens_is_read_as_people_save_it(tmp_path, encoding):
    (tmp_path / "t").write_bytes(
        f"# staff\r\n\r\n{ALICE}\u3000佐藤 太郎\r\n {BOB}\tbob  # ops\r\n".encode(encoding)
    )
    assert tokens_from(str(tmp_path / "t")) == {ALICE: "佐藤 太郎", BOB: "bob"}


@pytest.mark.parametrize("given", [f"alice {ALICE}", ALICE, f"{ALICE} alice,{ALICE} bob", f"# {ALICE} alice"])
def test_wrong_tokens_refuse_to_start_and_are_not_repeated(monkeypatch, given):
    monkeypatch.setenv("KAJITORI_TOKENS", given)
    with pytest.raises(UsageError) as error:
        create_app(parrot())
    assert ALICE not in str(error.value)
