import asyncio
import shutil
import socket
import subprocess

import httpx2
import pytest

from kajitori import Agent, runs, step, workflow
from kajitori.core.errors import ModelError
from kajitori.server import Limits, streams
from kajitori.testing import ScriptedModel
from tests import tiers
from tests.helpers import until
from tests.server.parts import (
    ALICE,
    TOKENS,
    Halting,
    bearer,
    frames,
    mailer,
    ok,
    parrot,
    refusal,
    start,
    up_to,
)


def text_of(heard):
    text = ""
    for frame in heard:
        if frame.kind in ("reply", "text.delta"):
            text = text * (frame.kind == "text.delta") + frame.data["text"]
    return text


def speaks(frame):
    return frame.kind in ("reply", "text.delta") and frame.data["text"]


async def test_a_client_that_comes_back_in_mid_reply_gets_the_reply_so_far_and_each_event_once(api):
    client = await api(Agent("a", model=(model := Halting("こんに", "こんにちは"))))
    run = await start(client, "a", wait=False)
    before = await up_to(stream := frames(client, run["id"]), speaks)
    await stream.aclose()
    after = await up_to(stream := frames(client, run["id"], max(frame.id or 0 for frame in before)), speaks)
    assert text_of(before) == text_of(before + after) == "こんに"
    model.go.set()
    after += [frame async for frame in stream]
    assert [frame.id for frame in before + after if frame.id] == [
        event.seq for event in await runs.events(run["id"])
    ]
    assert (after[-1].kind, after[-1].data["output"]) == ("end", "こんにちは")


async def test_a_new_try_replaces_the_text_of_the_one_that_failed(api):
    first, second = Halting("Hel", ModelError("gone", fault="auth")), Halting("Hello", "Hello")
    client = await api(Agent("a", model=[first, second]))
    heard = await up_to(stream := frames(client, (await start(client, "a", wait=False))["id"]), speaks)
    first.go.set()
    assert text_of(heard + await up_to(stream, speaks)) == "Hello"
    await stream.aclose()


@pytest.mark.both_stores
async def test_a_stream_goes_on_from_any_event_and_may_wait_through_a_pause(api, monkeypatch):
    monkeypatch.setattr("kajitori.server.streams._PAGE", 3)
    client = await api(mailer([]))
    run = await start(client, "mailer")
    last = len(await runs.events(run["id"]))
    for seq in range(last + 1):
        assert [frame.id async for frame in frames(client, run["id"], seq)] == [
            *range(seq + 1, last + 1),
            None,
        ]
    assert (await client.get(f"/api/runs/{run['id']}/stream?after={last + 1}")).status_code == 400
    await up_to(stream := frames(client, run["id"], follow=True), lambda frame: frame.kind == "run.paused")
    await runs.decide(run["id"], "approve")
    assert [frame.kind async for frame in stream][-2:] == ["run.completed", "end"]


async def test_a_sub_agent_has_a_stream_of_its_own(api):
    helper = Agent("helper", model=(model := Halting("Hal", "Half.")))

    @workflow
    async def job() -> str:
        return (await helper.run("Go.")).output

    client = await api(job)
    parent = frames(client, (await start(client, "job", "", wait=False))["id"])
    child = (await up_to(parent, lambda frame: frame.kind == "child.started"))[-1].data["data"]["run"]
    assert text_of(await up_to(stream := frames(client, child), speaks)) == "Hal"
    model.go.set()
    assert [frame async for frame in stream][-1].data["output"] == "Half."
    assert [frame.kind async for frame in parent] == ["child.finished", "run.completed", "end"]


async def test_a_run_of_another_process_is_followed(api, command, serve):
    go = asyncio.Event()

    async def held(request):
        while not go.is_set():
            await asyncio.sleep(0.01)
        return "Late."

    serve(held)
    _, url = command("--model", "openai/m")
    async with httpx2.AsyncClient(base_url=url, trust_env=False) as other:
        run = await start(other, "assistant", wait=False)
    stream = frames(await api(parrot()), run["id"])
    await up_to(stream, lambda frame: frame.kind == "model.started")
    go.set()
    assert [frame async for frame in stream][-1].data["output"] == "Late."


async def test_a_client_that_reads_nothing_holds_up_no_run_and_is_not_written_ahead_of(api, monkeypatch):
    made, frame = [], streams.frame
    monkeypatch.setattr(streams, "frame", lambda *given: made.append(1) or frame(*given))

    def bulk(number: int) -> str:
        return "x" * 200_000

    @workflow
    async def flood() -> None:
        for number in range(150):
            await step(bulk, number, effect="read")

    client = await api(flood)
    run = await start(client, "flood", "", wait=False)
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as deaf:
        deaf.sendall(f"GET /api/runs/{run['id']}/stream HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        await until(lambda: made and not client.app.state.supervisor.live)
        assert ok(await client.get(f"/api/runs/{run['id']}"))["status"] == "completed"
        assert len(made) < 200


async def test_streams_and_runs_are_limited_and_given_back(api, monkeypatch):
    monkeypatch.setattr("kajitori.server.streams.KEEP_ALIVE", 0.01)
    client = await api(
        Agent("a", model=(model := Halting("", "One.", "Two."))), limits=Limits(streams=1, runs=1)
    )
    run = await start(client, "a", wait=False, idempotency_key="k")
    assert (await start(client, "a", wait=False, idempotency_key="k"))["id"] == run["id"]
    assert refusal(await client.post("/api/runs", json={"agent": "a", "input": "x"})) == (
        429,
        "too_many_runs",
    )
    path = f"/api/runs/{run['id']}/stream"
    async with client.stream("GET", path) as response:
        lines = response.aiter_lines()
        for _ in range(3):
            while await anext(lines) != ": keep-alive":
                pass
        assert refusal(await client.get(path)) == (429, "too_many_streams")
    await until(lambda: not client.app.state.streams._taken)
    model.go.set()
    assert "event: end" in (await client.get(path)).text
    assert (await start(client, "a"))["output"] == "Two."


@tiers.server
def nginx_program():
    return shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin") or pytest.skip("needs nginx")


@pytest.fixture
def nginx(tmp_path):
    program, started = nginx_program(), []

    async def proxy(url):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        temps = " ".join(
            f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (tmp_path / "n.conf").write_text(
            f"daemon off; master_process off; pid n.pid; events {{}} http {{ access_log off; {temps} "
            f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; }} }} }}"
        )
        started.append(subprocess.Popen([program, "-p", tmp_path, "-c", "n.conf", "-e", "stderr"]))
        await until((tmp_path / "n.pid").exists)
        return httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=20)

    yield proxy
    for process in started:
        process.kill()
        process.wait()


async def test_words_pass_through_a_bare_nginx_as_they_come(api, nginx):
    direct = await api(Agent("a", model=(model := Halting("Hal", "Half."))), tokens=TOKENS)
    async with await nginx(direct.url) as client:
        client.headers.update(bearer(ALICE))
        stream = frames(client, (await start(client, "a", wait=False))["id"])
        assert text_of(await up_to(stream, speaks)) == "Hal"
        model.go.set()
        assert [frame async for frame in stream][-1].kind == "end"


async def test_a_bare_nginx_does_not_open_a_server_that_has_no_tokens(api, nginx):
    async with await nginx((await api(Agent("a", model=ScriptedModel()))).url) as client:
        assert refusal(await client.get("/api/runs")) == (403, "tokens_required")
