"""Several servers on one journal, and what a load balancer asks of each."""

import asyncio
import socket

import httpx2
import pytest

from kajitori import Agent, RunBusy, runs, tool
from kajitori.journal import spending
from kajitori.journal.journal import current_journal
from kajitori.server import create_app, queries
from kajitori.testing import ScriptedModel, call
from tests.helpers import events_of
from tests.server.parts import TOKENS, mailer, ok, reaches, start


async def test_health_needs_no_token_and_no_known_host(api):
    client = await api(mailer([]), tokens=TOKENS, hosts=["agents.example"])
    for path in ("/healthz", "/readyz"):
        assert ok(await client.get(path, headers={"Host": "pod.example"})) == {"status": "ok"}
    assert (await client.get("/api/me")).status_code == 401
    client.app.state.supervisor.interrupt()
    assert (await client.get("/readyz")).status_code == 503
    ok(await client.get("/healthz"))


async def test_a_server_whose_store_is_silent_is_alive_and_not_ready(monkeypatch):
    monkeypatch.setattr("kajitori.server.app.PROBE_SECONDS", 0.1)
    transport = httpx2.ASGITransport(create_app(mailer([])))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("KAJITORI_DB", f"postgresql://ann:sesame@127.0.0.1:{silent.getsockname()[1]}/db")
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
            ok(await client.get("/healthz"))
            answer = await client.get("/readyz")
    assert (answer.status_code, answer.json()) == (503, {"status": "no_store"})


@pytest.mark.both_stores
async def test_a_server_that_comes_late_does_not_resume_a_run_that_another_took_to_its_limit(api):
    agent = mailer(sent := [])
    first, second = await api(agent), await api(agent)
    run = (await start(first, "mailer", budget={"steps": 1}))["id"]
    seq = await current_journal().last_seq(await current_journal().row(run))
    await runs.decide(run, "approve")
    await reaches(second, run, "stopped")
    while await current_journal().is_owned(run):
        await asyncio.sleep(0.01)
    with pytest.raises(RunBusy, match="has gone on"):
        await second.app.state.supervisor.resume(agent, run, "default", {}, at=seq)
    assert len(await events_of(run, "run.started")) == 2 and sent == ["Go."]


@pytest.mark.both_stores
async def test_usage_and_approvals_are_read_from_replies_with_nul_and_nan():
    @tool(effect="destroy")
    def wipe(text: str, share: float) -> str:
        """Wipe."""
        return text

    odd = "a\0b \\u0000 [NaN]"
    model = ScriptedModel([odd, call("wipe", text=odd, share=float("nan"))], usd_per_call=0.25)
    await Agent("odd", model=model, tools=[wipe]).run("Go.", user="ann")
    ((_, agent, _, usage),) = [each async for each in spending.since(current_journal().database, 0, "ann")]
    ((row, pause),) = await queries.open_pauses("ann")
    assert (agent, usage.usd, row.user, pause.arguments["text"]) == ("odd", 0.25, "ann", odd)
    assert not [each async for each in spending.since(current_journal().database, 0, "bob")]
    assert not await queries.open_pauses(None, containing="absent")
