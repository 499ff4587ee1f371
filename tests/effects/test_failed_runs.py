"""Resuming a failed run tries again what ended it, and only that."""

import asyncio
import contextlib
import json
import subprocess
import sys

import pytest

from kajitori import (
    Agent,
    Budget,
    Decision,
    Gate,
    RunFailed,
    ToolContext,
    UsageError,
    WouldRepeat,
    ask_person,
    parallel,
    parallel_some,
    runs,
    step,
    tool,
    workflow,
)
from kajitori.testing import ScriptedModel, call
from tests.helpers import cli, echo, events_of, results

pytestmark = pytest.mark.both_stores


class Shop:
    def __init__(self, *down):
        self.down, self.tried, self.done = set(down), [], []

    async def do(self, what: str) -> str:
        self.tried.append(what)
        await asyncio.sleep(0.01 if what in "pq" else 0.04)
        if what in self.down:
            raise ConnectionRefusedError(what)
        self.done.append(what)
        return what

    async def __call__(self, what):
        return await step(self.do, what, effect="send")


async def fail(starting):
    with pytest.raises(RunFailed) as failure:
        await starting
    return failure.value.run


async def gathered(shop, items):
    await asyncio.gather(*map(shop, items))


async def counted(shop, items):
    found = await asyncio.gather(*map(shop, items), return_exceptions=True)
    if errors := sum(isinstance(each, Exception) for each in found):
        raise RuntimeError(f"{errors} failed")


async def some(shop, items):
    if errors := (await parallel_some(shop, items, limit=1)).errors:
        raise RuntimeError(f"{len(errors)} failed")


async def wrapped(shop, items):
    try:
        await parallel(shop, items, limit=4)
    except OSError:
        raise LookupError("billing is down") from None


async def noted(shop, items):
    missed = []
    for item in items:
        try:
            await shop(item)
        except OSError:
            missed.append(item)
    if missed:
        raise RuntimeError(f"{missed} failed")


async def nested(shop, items):
    async def batch() -> None:
        await gathered(shop, items)

    await step(batch)


async def below(shop, items):
    @workflow
    async def batch() -> None:
        await gathered(shop, items)

    await batch()


@pytest.mark.slow
@pytest.mark.parametrize("fan_out", [gathered, counted, some, noted, wrapped, nested, below])
async def test_one_resume_tries_every_branch_that_failed_and_no_other(fan_out):
    shop = Shop("q", "s")

    @workflow
    async def flow() -> None:
        await fan_out(shop, list("pqrstu"))

    run = await fail(flow.run())
    assert not run.pauses
    await fail(flow.resume(run.id))  # the service is still down
    shop.down.clear()
    assert (await flow.resume(run.id)).status == "completed"
    assert sorted(shop.done) == list("pqrstu")


async def test_a_failure_that_was_handled_stands():
    shop = Shop("card", "ship", "optional")

    async def optional():
        with pytest.raises(OSError, match="optional"):
            await shop("optional")

    @workflow
    async def flow() -> str:
        try:
            return await shop("card")
        except OSError:
            await shop("invoice")
            return (await asyncio.gather(optional(), shop("ship")))[1]

    run = await fail(flow.run())
    shop.down.clear()
    assert (await flow.resume(run.id)).output == "ship"
    assert sorted(shop.tried) == ["card", "invoice", "optional", "ship", "ship"]


async def test_a_resume_that_meets_the_same_bug_leaves_a_fallback_standing():
    shop, bugs = Shop("card"), [1, 2, 3]

    @workflow
    async def flow() -> str:
        try:
            paid = await shop("card")
        except OSError:
            paid = await shop("invoice")
        if bugs:
            raise LookupError(bugs.pop())
        return paid

    run = await fail(flow.run())
    shop.down.clear()
    assert (await flow.resume(run.id)).pauses[0].arguments == {"what": "invoice"}
    bugs.clear()
    assert (await flow.resume(run.id)).output == "invoice" and shop.done == ["invoice"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wait_for", "wait", "sub-agent"])
async def test_a_read_that_timed_out_does_so_again_after_a_resume(how):
    delays = [30, 0]

    async def quote(request=None) -> str:
        await asyncio.sleep(delays.pop(0))
        return "live price"

    async def asked() -> str:
        if how == "sub-agent":
            return (await Agent("quoter", model=ScriptedModel(quote)).run("Quote.")).output
        return await step(quote, effect="read")

    @workflow
    async def flow() -> str:
        if how == "wait":
            finished, _ = await asyncio.wait([task := asyncio.create_task(asked())], timeout=0.2)
            price = task.result() if finished else task.cancel() and "list price"
        else:
            try:
                price = await asyncio.wait_for(asked(), 0.2)
            except TimeoutError:
                price = "list price"
        await ask_person("Charge?")
        return price

    run = await flow.run()
    assert await runs.check(flow) == []
    assert (await flow.resume(run.id, Decision("answer", result="y"))).output == "list price"
    assert (await flow.replay(run.id)).same


@pytest.mark.slow
async def test_an_effect_that_timed_out_between_its_tries_does_so_again_after_a_resume():
    shop = Shop("card")

    @workflow
    async def flow() -> str:
        try:
            paid = await asyncio.wait_for(step(shop.do, "card", retries=1, retry_wait=1.2), 1)
        except TimeoutError:
            paid = await shop("invoice")
        await ask_person("Ship?")
        return paid

    run = await flow.run()
    shop.down.clear()
    assert (await flow.resume(run.id, Decision("answer", result="y"))).output == "invoice"
    assert shop.done == ["invoice"]


async def test_a_timeout_that_ended_the_run_is_not_replayed():
    delays = [30, 0]

    async def quote() -> str:
        return await asyncio.sleep(delays.pop(0), "live price")

    @workflow
    async def flow() -> str:
        return await asyncio.wait_for(step(quote, effect="read"), 0.2)

    assert (await flow.resume((await fail(flow.run())).id)).output == "live price"


@pytest.mark.slow
async def test_model_calls_that_are_cut_off_count_against_the_budget():
    slow = Agent("slow", model=(model := ScriptedModel(lambda request: "Late.", delay=30)))

    @workflow(budget=Budget(tokens=3_000))
    async def flow() -> None:
        for number in range(20):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(slow.run(f"{number} " + "word " * 1_000), 0.2)

    run = await flow.run()
    assert run.status == "stopped" and run.usage.tokens >= 3_000 and len(model.requests) <= 4


async def test_a_finally_block_is_not_repeated_and_a_compensation_is_put_to_a_person():
    shop = Shop("ship")

    @workflow
    async def flow(refunds: bool) -> None:
        try:
            await shop("ship")
        except OSError:
            await (shop("refund") if refunds else asyncio.sleep(0))
            raise
        finally:
            await shop("unlock")
        await shop("receipt")

    plain, refunded = await fail(flow.run(False)), await fail(flow.run(True))
    shop.down.clear()
    assert (await flow.resume(plain.id)).status == "completed"
    (pause,) = (await flow.resume(refunded.id)).pauses
    assert (pause.kind, pause.arguments, pause.choices) == ("diverged", {"what": "refund"}, ("happened",))
    assert "after do had failed" in pause.reason
    assert shop.done == ["unlock", "refund", "unlock", "ship", "receipt"]
    assert (await flow.resume(refunded.id, "happened")).status == "completed"
    assert shop.done[5:] == ["ship", "receipt"]


async def test_a_call_that_was_refused_can_be_corrected_in_the_code():
    shop, address = Shop("nowhere"), "nowhere"

    @workflow
    async def flow() -> str:
        return await shop(address)

    run, address = await fail(flow.run()), "home"
    assert (await flow.resume(run.id)).output == "home"


@pytest.mark.parametrize(
    ("effect", "slips", "asks"), [("write", False, False), ("write", True, True), ("send", False, True)]
)
async def test_an_effect_that_may_have_happened_before_it_raised_is_not_done_again_unasked(
    effect, slips, asks
):
    calls = []

    def save() -> str:
        calls.append(1)
        if len(calls) == 1 and not slips:
            raise RuntimeError("the disk is full")
        return json.loads("{}")["id"] if len(calls) == 1 else "saved"

    @workflow
    async def flow() -> str:
        return await step(save, effect=effect)

    run = await fail(flow.run())
    assert len(run.pauses) == asks
    if asks:
        assert "before it raised" in (await flow.resume(run.id)).pauses[0].reason and len(calls) == 1
    assert (await flow.resume(run.id, "retry" if asks else None)).output == "saved"


async def test_a_result_that_nobody_gave_can_be_given_once_the_code_has_failed_without_it(service):
    @workflow
    async def flow() -> str:
        return (await step(service.post, "pay")).upper()

    service.faults = ["reset"]
    run = await fail(flow.resume((await flow.run()).id, "happened"))
    assert "Say what it returned" in (await flow.resume(run.id)).pauses[0].reason
    assert (await flow.resume(run.id, Decision("happened", result="paid"))).output == "PAID"
    assert service.ledger == ["pay"]


async def test_a_refusal_by_a_person_that_ended_the_run_is_asked_again():
    shop = Shop()

    @workflow(use=[Gate(ask=["do"])])
    async def flow() -> str:
        return await shop(await ask_person("Which?", expires=60))

    run = await flow.run()
    await fail(flow.resume(run.id, "reject"))
    assert (await flow.resume(run.id)).pauses[0].kind == "input"
    await flow.resume(run.id, Decision("answer", result="tea"))
    await fail(flow.resume(run.id, "reject"))
    assert "asked again" in (await flow.resume(run.id)).pauses[0].reason and not shop.tried
    assert (await flow.resume(run.id, "approve")).output == "tea"


async def test_a_sub_agent_that_stopped_at_its_own_budget_can_be_given_more():
    def reply(request):
        return "Done." if len(results(request)) == 3 else call("echo", text=str(len(results(request))))

    worker = Agent("worker", model=(model := ScriptedModel(reply)), tools=[echo], budget=Budget(steps=2))

    @workflow
    async def inner() -> str:
        return (await worker.run("Work.")).output

    @workflow
    async def outer() -> str:
        return await inner()

    run = await fail(outer.run(budget=Budget(steps=100)))
    await fail(outer.resume(run.id))
    assert len(model.requests) == 2
    assert (await outer.resume(run.id, budget=Budget(steps=10))).output == "Done." and len(
        model.requests
    ) == 4


async def test_a_resume_without_its_deps_spends_no_approval():
    @tool(effect="destroy")
    def drop(context: ToolContext[list]) -> None:
        """Drop."""
        context.deps.append("dropped")

    agent, deps = Agent(model=ScriptedModel(call("drop"), "Done."), tools=[drop]), []
    run = await agent.run("Drop.", deps=deps)
    fork = await runs.fork(run.id)
    for run_id, decision in ((run.id, "approve"), (fork.id, None)):
        with pytest.raises(UsageError, match="started with deps="):
            await agent.resume(run_id, decision)
    assert len(await runs.approvals()) == 1
    assert (await agent.resume(run.id, "approve", deps=deps)).output == "Done." and deps == ["dropped"]


async def test_a_fork_lists_the_effects_that_it_would_repeat_and_leaves_no_run():
    shop = Shop()

    @workflow
    async def inner() -> None:
        await shop("ship")

    @workflow
    async def flow() -> None:
        await shop("charge")
        await inner()

    run = await flow.run()
    with pytest.raises(WouldRepeat, match=r'do\(what="charge"\) -> charge') as refusal:
        await runs.fork(run.id, 2)
    assert [effect.arguments["what"] for effect in refusal.value.effects] == ["charge", "ship"]
    assert "--repeat-effects" in cli("runs", "fork", run.id, "--at", 2, "--no-run", expect=2).err
    assert len(await runs.recent()) == 1
    await flow.resume((await runs.fork(run.id, 2, repeat_effects=True)).id)
    assert shop.done == ["charge", "ship"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("at", ["writer", "biller"])
@pytest.mark.parametrize("by", ["code", "model"])
async def test_a_fork_at_one_of_two_parallel_sub_agents_leaves_the_other_alone(by, at):
    shop, drafts = Shop(), ScriptedModel(lambda request: "A draft.", delay=0.05)
    writer = Agent("writer", model=drafts)
    billing = ScriptedModel(
        lambda request: "Billed." if results(request) else call("do", what="bill"), delay=0.05
    )
    biller = Agent("biller", model=billing, tools=[shop.do])

    @workflow
    async def flow(text: str) -> str:
        return " ".join(run.output for run in await asyncio.gather(biller.run(text), writer.run(text)))

    def lead(request):
        if seen := results(request):
            return " ".join(each.text for each in seen)
        return [call("biller", goal="Go"), call("writer", goal="Go")]

    tools = [biller.as_tool(), writer.as_tool()]
    program = flow if by == "code" else Agent("lead", model=ScriptedModel(lead), tools=tools)
    run = await program.run("Go")
    started = await events_of(run.id, "child.started" if by == "code" else "tool.started")
    seq = next(event.seq for event in started if event.data["name"] == at)
    fork = await runs.fork(run.id, seq - 1, repeat_effects=at == "biller")
    assert (await program.resume(fork.id)).output == "Billed. A draft."
    assert (len(drafts.requests), len(shop.done)) == ((2, 1) if at == "writer" else (1, 2))
    assert await runs.verify(fork.id) is None and (await program.replay(fork.id)).same


APP = """
from kajitori import Agent, tool
from kajitori.testing import ScriptedModel, call

@tool(effect="destroy")
def drop() -> None:
    "Drop."

agent = Agent(model=ScriptedModel(call("drop")), tools=[drop])
if __name__ == "__main__":
    agent.run_sync("Drop.", id="r", deps=object())
"""


async def test_the_command_line_refuses_before_it_decides_or_forks(tmp_path):
    (tmp_path / "app.py").write_text(APP, encoding="utf-8")
    subprocess.run([sys.executable, tmp_path / "app.py"], check=True)
    for command in (("resume", "r", "approve"), ("fork", "r")):
        assert "started with deps=" in cli("runs", *command, expect=2).err
    assert len(await runs.recent()) == len(await runs.approvals()) == 1
