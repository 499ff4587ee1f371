"""`serve` and Studio, with runs that a worker executes."""

import asyncio
import json
import shutil

import httpx2
import pytest
from playwright.async_api import expect

from kajitori import runs
from kajitori.server import Limits
from tests.fleet.doors.shop import clerk
from tests.helpers import until
from tests.server.conftest import api, command  # noqa: F401
from tests.server.parts import frames, ok, reaches, refusal, start, up_to
from tests.studio import parts as studio

pytestmark = pytest.mark.xdist_group("doors")


async def test_a_run_outlives_its_node_and_is_followed_steered_approved_and_cancelled_at_another(
    shop,
    api,
    command,
    tmp_path,
):
    node, url = command(shop, KAJITORI_HOME=str(tmp_path / "a"))
    gate, sent, there = tmp_path / "gate", tmp_path / "sent", await api(clerk)
    async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=30) as here:
        run = (await start(here, "clerk", f"hold {gate}", wait=False))["id"]
        doomed = (await start(here, "clerk", f"hold {tmp_path / 'never'}", wait=False))["id"]
        before = await up_to(frames(here, run), lambda frame: frame.kind == "tool.started")
    node.kill()

    assert ok(await there.post(f"/api/runs/{run}/send", json={"text": f"mail {sent}"}))["served"]
    await asyncio.sleep(0.5)  # for the mail to reach the worker before the tool ends
    gate.touch()
    stream = frames(there, run, before[-1].id, follow=True)
    after = await up_to(stream, lambda frame: frame.kind == "run.paused")
    (approval,) = (await reaches(there, run, "paused"))["pauses"]
    ok(await there.post(f"/api/approvals/{approval['id']}", json={"choice": "approve"}))
    *rest, end = await up_to(stream, lambda frame: frame.kind == "end")

    assert end.data["output"] == "At the worker: mailed" and sent.read_text("utf-8") == "the worker\n"
    assert [frame.id for frame in [*before, *after, *rest]] == [event.seq for event in await runs.events(run)]
    await until((tmp_path / "never.held").exists)
    assert ok(await there.post(f"/api/runs/{doomed}/cancel"))["status"] == "cancelled"


async def test_the_limit_on_runs_counts_what_any_node_has_submitted(shop, api, tmp_path):  # noqa: F811
    nodes = [await api(clerk, limits=Limits(runs=3)) for _ in range(2)]
    asked = {"agent": "clerk", "input": f"hold {tmp_path / 'gate'}"}

    def submit(node, user="eager"):
        return node.post("/api/runs", json=asked, params={"user": user})

    answers = await asyncio.gather(*(submit(nodes[0]) for _ in range(6)))
    assert sorted(answer.status_code for answer in answers) == [200] * 3 + [429] * 3
    assert refusal(await submit(nodes[1])) == (429, "too_many_runs")
    ok(await submit(nodes[1], "another"))
    (tmp_path / "gate").touch()
    for answer in answers:
        if answer.is_success:
            await reaches(nodes[1], answer.json()["id"], "completed")
    ok(await submit(nodes[1]))


async def test_a_stream_without_deltas_has_the_whole_reply(shop, api):  # noqa: F811
    asked = {"model": "clerk", "stream": True, "messages": [{"role": "user", "content": "こんにちは"}]}
    answer = await (await api(clerk)).post("/v1/chat/completions", json=asked)
    *chunks, done = [line[6:] for line in answer.text.splitlines() if line.startswith("data: ")]
    words = [json.loads(chunk)["choices"][0]["delta"].get("content", "") for chunk in chunks]
    assert ("".join(words), done) == ("At the worker: こんにちは", "[DONE]")


async def test_a_decision_a_raised_budget_and_a_fork_reach_the_workers(shop, api, tmp_path):  # noqa: F811
    node = await api(clerk)
    run = await start(node, "clerk", f"mail {tmp_path / 'sent'}", budget={"steps": 1})
    resume, choice = f"/api/runs/{run['id']}/resume", {"decision": {"choice": "approve"}, "wait": True}
    run = ok(await node.post(resume, json={**choice, "budget": {"steps": 5}}))
    assert (run["output"], run["budget"]["steps"]) == ("At the worker: mailed", 5)
    fork = ok(await node.post(f"/api/runs/{run['id']}/fork", json={"wait": True, "model": "scripted"}))
    assert fork["output"] == "At the worker: mailed"

    run = await start(node, "clerk", f"mail {tmp_path / 'sent'}", model="scripted")
    assert ok(await node.post(f"/api/runs/{run['id']}/resume", json=choice))["status"] == "completed"
    assert (tmp_path / "sent").read_text("utf-8") == "the worker\n" * 2


async def test_the_sweeper_leaves_a_fleet_run_alone_while_no_worker_takes_it(shop, api, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TEMPORAL_TASK_QUEUE", "unstaffed")
    run = (await start(await api(clerk), "clerk", wait=False))["id"]
    monkeypatch.delenv("TEMPORAL_ADDRESS")
    supervisor = (await api(clerk)).app.state.supervisor  # which has swept once it is up
    assert not supervisor.live and (await runs.get(run)).status == "queued"
    await runs.cancel(run)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
async def test_studios_chat_shows_the_workers_reply_and_approval(shop, tmp_path):
    with studio.command(shop, env={"KAJITORI_EMBEDDINGS": "none"}) as process:
        async with studio.chromium() as browser:
            page = await browser.new_page(locale="en-US")
            await page.goto(process.url)
            await studio.say(page, "Hello.")
            await expect(page.locator(".markdown")).to_have_text(["At the worker: Hello."], timeout=45_000)
            await studio.say(page, f"mail {tmp_path / 'sent'}")
            await studio.button(page, "Approve").click()
            await expect(page.locator(".markdown").last).to_have_text("At the worker: mailed", timeout=45_000)
