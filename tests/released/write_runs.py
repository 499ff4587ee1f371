"""Fills the journal with runs in every state that a deploy may find. `write.py` runs this on the release's code."""

import asyncio
import json
import signal
import subprocess
import sys
from datetime import date
from pathlib import Path
from unittest import mock

from kajitori import Agent, Budget, Decision, Knowledge, RunFailed, memory, runs
from kajitori.testing import ModelServer, ScriptedModel, call
from tests.released import programs as p

WIRES = ("openai-chat", "openai-responses", "anthropic")
TEN_YEARS = 3_650 * 86_400
sent = {}


async def answered(program, run, decision, *, resume=True):
    run = await run
    await (program.resume(run.id, decision) if resume else runs.decide(run.id, decision))


async def faulty(run, faults):
    p.faults.update(faults)
    try:
        await run
    except RunFailed as error:
        assert "refused" in str(error) or "Connect call failed" in str(error), error
    assert not any(p.faults.values())


async def forked(id, base):
    await runs.fork((await base).id, id=id)


async def forked_and_paused(id):
    base = await p.order.run(id=f"{id}-base")
    await runs.fork(base.id, id=id)
    await runs.cancel(base.id)
    await p.order.resume(id)
    await p.order.resume(id, Decision("answer", result=2))


async def killed_in_the_wait(id):
    p.faults["connect photos"] = [p.refused]
    await p.back_up.start(2.0, id=id)
    while not any(event.kind == "value" for event in await runs.events(id)):  # the start of the wait
        await asyncio.sleep(0.01)
    p.killed("")


async def third_turn(id):
    for number, text in enumerate(("Hello, I am 佐藤.", "Swap the bowl."), 1):
        await p.clerk.run(text, id=f"{id}-{number}", user="sato", thread="shop")
    await p.clerk.run("Ship the tea.", id=id, user="sato", thread="shop")
    await memory.rename("shop", "お茶の注文", user="sato")


async def over_the_wire(id):
    options = {"model": f"{id}/m", "thread": id}
    with (
        ModelServer("Good morning.", call("reserve", item="tea"), p.MAIL) as server,
        mock.patch.dict("os.environ", server.env),
    ):
        await p.hosted.run("Hello, I am 佐藤.", id=f"{id}-1", **options)
        await p.hosted.run("Ship the tea.", id=id, **options)
    sent[f"{id}-1"], sent[id] = server.requests[:1], server.requests[1:]


async def remembered(id):
    await p.friend.run("甲殻類が食べられません。", id=f"{id}-1", user="mori", thread="monday")
    await p.friend.run("My cat is called Tama.", id=id, user="mori", thread="monday")
    await memory.search("cat", user="mori", embeddings=p.Words())  # which embeds the last turn
    await memory.edit({"Hobbies": "bouldering"}, user="mori")
    model = ScriptedModel(call("update_profile", changes={"city": "Osaka", "pets": ["Tama"]}), "Noted.")
    await Agent(model=model, use=[p.typed_note]).run("I moved.", id=f"{id}-2", user="kato", thread="move")
    for number in range(4):
        text = "I live in Osaka." + " And so on, at some length." * 10
        await p.diarist.run(text, id=f"{id}-diary-{number}", user="ito", thread="diary")
        await p.observations.wait()


async def deleted(id):
    await runs.delete((await p.clerk.run("Swap the bowl.", id=id)).id)


SCENES = {
    "approval": lambda id: p.clerk.run("Ship the tea.", id=id),
    "approval-given": lambda id: answered(
        p.clerk, p.clerk.run("Ship the tea.", id=id), "approve", resume=False
    ),
    "default": lambda id: p.clerk.run("Buy rice.", id=id),
    "default-given": lambda id: answered(p.clerk, p.clerk.run("Buy rice.", id=id), "approve", resume=False),
    "step-approval": lambda id: p.announce.run("sale", id=id),
    "step-default": lambda id: p.announce_by_default.run("sale", id=id),
    "step-default-done": lambda id: answered(
        p.announce_by_default, p.announce_by_default.run("sale", id=id), "approve"
    ),
    "question": lambda id: p.order.run(id=id),
    "question-given": lambda id: answered(
        p.order, p.order.run(id=id), Decision("answer", result=2), resume=False
    ),
    "question-second": lambda id: answered(p.order, p.order.run(id=id), Decision("answer", result=2)),
    "asleep": lambda id: p.remind.run(TEN_YEARS, id=id),
    "asleep-due": lambda id: p.remind.run(2, id=id),
    "hold": lambda id: p.watched.run("Count the tea.", id=id),
    "fork": lambda id: forked(id, p.clerk.run("Swap the bowl.", id=f"{id}-base")),
    "fork-paused": forked_and_paused,
    "compacted": lambda id: p.reader.run("Read it. Never skip a page.", id=id),
    "child-finished": lambda id: p.manager.run("Have it swapped.", id=id),
    "child-paused": lambda id: p.manager.run("Have it shipped.", id=id),
    "children": lambda id: p.both_errands.run(id=id),
    "stopped": lambda id: p.clerk.run("Swap the bowl.", id=id, budget=Budget(steps=2)),
    "failed": lambda id: faulty(p.bill_all.run(["a", "b", "c"], id=id), {"note bill b": [p.refused]}),
    "retried": lambda id: faulty(p.back_up.run(0.01, id=id), {"connect photos": [p.refused] * 2}),
    "retried-inside": lambda id: faulty(p.migrate.run(id=id), {"connect photos": [p.refused] * 2}),
    "closures": lambda id: p.close_accounts.run(["a", "b", "c"], id=id),
    "hook-steps": lambda id: p.audited.run("Ship the tea.", id=id),
    "tool-steps": lambda id: p.packer.run("Pack the tea.", id=id),
    "handled": lambda id: faulty(
        p.fall_back.run(id=id), {"note first carrier": [p.refused], "note take 10": [p.sold_out]}
    ),
    "typed-output": lambda id: p.biller.run("Bill 佐藤.", id=id),
    "typed-step": lambda id: p.dispatch.run(date(2030, 4, 1), id=id),
    "placeholders": lambda id: p.discreet.run(
        "Write to mori@home.example: 090-1234-5678", id=id, user="mori"
    ),
    "thread": third_turn,
    "memory": remembered,
    "deleted": deleted,
    **dict.fromkeys(WIRES, over_the_wire),
}
KILLED = {
    "killed-tool": lambda id: faulty(p.clerk.run("Swap the bowl.", id=id), {"release bowl": [p.killed]}),
    "killed-step": lambda id: faulty(p.checkout.run(id=id), {"note charge": [p.killed]}),
    "killed-idempotent": lambda id: faulty(p.sync.run(id=id), {"upsert": [p.killed]}),
    "killed-second-try": lambda id: faulty(p.insist.run(id=id), {"note charge": [p.refused, p.killed]}),
    "killed-between-tries": killed_in_the_wait,
}


async def add_knowledge():
    """A document is stored under its full path, so this one is served over loopback."""
    from aiohttp import web

    async def handbook(request):
        return web.Response(
            text="# Returns\n\nA cat may be returned in 30 days.\n", content_type="text/markdown"
        )

    app = web.Application()
    app.router.add_get("/handbook.md", handbook)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    knowledge = Knowledge("handbook", embeddings=p.Words())
    await knowledge.add(f"http://127.0.0.1:{runner.addresses[0][1]}/handbook.md", allow_private=["127.0.0.1"])
    await runner.cleanup()


async def describe(id, effects):
    """What the release itself says of a run."""
    run, events = await runs.get(id), await runs.events(id)
    calls = len({event.step for event in events if event.kind == "model.started"})
    requests = [json.loads(await runs.request(id, number + 1)) for number in range(calls)]
    assert requests == sent.get(id, requests)
    return {
        "status": run.status,
        "pauses": [[pause.kind, pause.name] for pause in run.pauses],
        "events": len(events),
        "effects": effects,
        "requests": requests,
    }


async def main(target):
    effects = {}
    for id in KILLED:
        done = subprocess.run([sys.executable, "-m", __spec__.name, "--die", id], stdout=subprocess.PIPE)
        assert done.returncode == -signal.SIGKILL, id
        effects[id] = list(filter(None, done.stdout.decode().splitlines()))
    for id, scene in SCENES.items():
        await scene(id)
        effects[id] = p.ledger.copy()
        p.ledger.clear()
    await add_knowledge()
    ids = [events[0].run_id for events in runs.scan() if events[0].data]
    described = {id: await describe(id, effects.get(id, [])) for id in ids}
    Path(target).write_text(json.dumps(described, ensure_ascii=False), encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(KILLED[sys.argv[2]](sys.argv[2]) if sys.argv[1] == "--die" else main(sys.argv[1]))
