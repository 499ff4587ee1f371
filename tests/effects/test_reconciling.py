"""An unknown outcome is settled by asking the service, and its no is believed only once the time is over."""

import asyncio
import os
import subprocess
import sys
import time
from datetime import UTC, datetime

import pytest

from kajitori import (
    Agent,
    Decision,
    Gate,
    Guards,
    PersonalData,
    RunFailed,
    ToolContext,
    UsageError,
    ask_person,
    step,
    step_deadline,
    step_key,
    tool,
    workflow,
)
from kajitori.testing import ScriptedModel, call
from tests.helpers import cli, events_of, results, until

pytestmark = [pytest.mark.both_stores, pytest.mark.usefixtures("no_margin")]


def paying(service, **options):
    @workflow
    async def flow() -> str:
        return await step(service.post, "pay", **{"timeout": 0.6, "reconcile": service.find, **options})

    return flow


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "requests"), [("reset", 1), (504, 1), ("late", 1), ("drop", 2)])
async def test_a_step_and_a_tool_settle_a_lost_reply_with_nobody_asked(service, fault, requests):
    service.faults = [fault]
    assert await paying(service)() == "did pay"
    seen = []

    def find(context: ToolContext[None], yen: int) -> str | None:
        seen.append((context.step_key, yen))
        return service.find(f"tip {yen}")

    @tool(timeout=0.6, reconcile=find)
    def tip(context: ToolContext[None], yen: int = 100) -> str:
        """Tip."""
        return service.post(f"tip {yen}", context.step_key)

    service.faults, model = [fault], ScriptedModel(call("tip"), "Done.")
    agent = Agent(model=model, tools=[tip])
    run = await agent.run("Tip.")
    assert results(model.requests[-1])[0].text == "did tip 100"
    assert service.ledger == ["pay", "tip 100"] and len(service.keys) == 2 * requests
    assert set(seen) == {(service.keys[-1], 100)} and (await agent.replay(run.id)).same


async def test_a_no_is_not_believed_before_the_deadline(service):
    deadlines = []

    def pay() -> str:
        deadlines.append(step_deadline())
        return service.post("pay")

    @workflow
    async def flow() -> str:
        return await step(pay, timeout=0.4, reconcile=lambda: service.find("pay"))

    service.faults = ["drop"]
    run = await flow.run()
    _, again = await events_of(run.id, "step.started")
    assert deadlines[0] <= datetime.fromtimestamp(again.time, UTC) < deadlines[1]


@pytest.mark.slow
async def test_a_no_is_not_believed_while_the_functions_thread_runs_on(service):
    def pay() -> str:
        time.sleep(0.7)
        return service.post("pay")

    @workflow
    async def flow() -> str:
        return await step(pay, timeout=0.1, reconcile=lambda: service.find("pay"))

    assert await flow() == "did pay"
    await asyncio.sleep(0.8)
    assert service.ledger == ["pay"]


@pytest.mark.parametrize(
    ("answer", "said"),
    [(PermissionError("403"), "PermissionError: 403"), (False, "only None"), (7, "cannot be stored")],
)
async def test_a_person_is_asked_if_it_cannot_tell_and_a_resume_asks_it_again(service, answer, said):
    answers = [answer]

    def pay() -> str:
        return service.post("pay")

    def find() -> str | None:
        if isinstance(found := answers.pop() if answers else service.find("pay"), Exception):
            raise found
        return found

    @workflow
    async def flow() -> str:
        return await step(pay, reconcile=find)

    service.faults = ["reset"]
    run = await flow.run()
    assert said in run.pauses[0].reason and run.pauses[0].reconcilable
    assert (await flow.resume(run.id)).output == "did pay" and service.ledger == ["pay"]


@pytest.mark.slow
async def test_a_request_that_never_arrives_is_not_sent_for_ever(service):
    service.faults = ["drop"] * 9
    run = await paying(service, timeout=0.2).run()
    assert "none of its last 4 tries" in run.pauses[0].reason and len(service.keys) == 4


async def test_a_tool_with_no_timeout_believes_only_a_yes(service):
    @tool(timeout=None, reconcile=lambda: service.find("pay"))
    def pay() -> str:
        """Pay."""
        return service.post("pay")

    for fault, status in (("drop", "paused"), ("reset", "completed")):
        service.faults = [fault]
        assert (
            await Agent(model=ScriptedModel(call("pay"), "Done."), tools=[pay]).run("Go")
        ).status == status


async def test_a_slip_after_the_request_is_settled_too(service):
    def pay() -> str:
        return {}[service.post("pay")]

    @workflow
    async def flow() -> str:
        return await step(pay, retries=2, retry_wait=0, reconcile=lambda: service.find("pay"))

    assert await flow() == "did pay" and service.ledger == ["pay"]


async def test_an_effect_that_the_code_gave_up_on_is_settled(service):
    async def fail() -> None:
        while not service.ledger:
            await asyncio.sleep(0.005)
        raise ConnectionRefusedError

    @workflow
    async def flow() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(step(service.post, "pay", reconcile=service.find))
            group.create_task(step(fail, effect="read"))

    service.faults = ["slow"]
    with pytest.raises(RunFailed):
        await flow.run()
    assert service.ledger == ["pay"]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "output"), [("slow", "did pay"), ("drop", "gave up")])
async def test_a_timeout_around_an_effect_holds_only_if_it_did_not_happen(service, fault, output):
    @workflow
    async def flow() -> str:
        try:
            async with asyncio.timeout(0.2):
                return await step(service.post, "pay", timeout=0.6, reconcile=service.find)
        except TimeoutError:
            return "gave up"

    service.faults = [fault]
    assert await flow() == output and len(service.ledger) == (fault == "slow")


async def test_it_gets_real_values_and_its_result_passes_the_guards(service):
    @tool(effect="send", destination="{to}", reconcile=lambda to: service.find(to))
    def mail(to: str) -> str:
        """Mail."""
        return service.post(to)

    service.faults, model = ["reset"], ScriptedModel(call("mail", to="<EMAIL_1>"), "Done.")
    agent = Agent(model=model, tools=[mail], use=[Guards(PersonalData())])
    run = await agent.run("Mail sato@example.com")
    while run.pauses and run.pauses[0].kind == "approval":
        run = await agent.resume(run.id, "approve")
    assert results(model.requests[-1])[0].text == "did <EMAIL_1>" and service.ledger == ["sato@example.com"]


async def test_a_function_that_does_not_fit_is_refused_before_anything_happens(service):
    with pytest.raises(UsageError, match="parameters of post"):
        tool(reconcile=lambda order: None)(service.post)
    with pytest.raises(RunFailed, match="parameters of post"):
        await paying(service, reconcile=lambda: None)()

    async def stepping(what):
        return await step(step_key, effect="read")

    service.faults = ["reset"]
    assert "runs no step" in (await paying(service, reconcile=stepping).run()).pauses[0].reason


APP = """
import os, pathlib, sys
from kajitori import step, step_key, workflow

ledger = pathlib.Path(__file__).with_name("ledger")

def pay() -> str:
    dies = os.environ.get("DIES")
    if dies != "before":
        with ledger.open("a") as file:
            file.write(step_key() + "\\n")
    if dies:
        os.kill(os.getpid(), 9)
    return "paid"

def find() -> str | None:
    return "paid" if ledger.exists() and step_key() in ledger.read_text() else None

@workflow
async def flow() -> str:
    return await step(pay, timeout=1, reconcile=find)

if __name__ == "__main__":
    flow.run_sync(id="r")
"""


@pytest.mark.parametrize("dies", ["before", "after"])
def test_a_killed_process_leaves_nothing_to_ask(tmp_path, dies, monkeypatch):
    monkeypatch.setenv("KAJITORI_LEASE_SECONDS", "2")
    (tmp_path / "app.py").write_text(APP, encoding="utf-8")
    assert (
        subprocess.run([sys.executable, tmp_path / "app.py"], env={**os.environ, "DIES": dies}).returncode
        == -9
    )
    assert cli("runs", "resume", "r").out.strip() == "paid"
    assert len((tmp_path / "ledger").read_text(encoding="utf-8").split()) == 1


@pytest.mark.slow
async def test_an_effect_that_was_first_rejected_is_reconciled_when_a_sibling_cancels_it(service):
    async def check() -> None:
        await until(lambda: service.keys)
        raise ConnectionRefusedError

    @workflow(use=[Gate(ask=["post"])])
    async def flow() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(step(service.post, "pay", timeout=0.6, reconcile=service.find))
            if await ask_person("Check it?", bool):
                group.create_task(step(check, effect="read"))

    service.faults, run = ["drop"], await flow.run()
    approval, question = sorted(run.pauses, key=lambda pause: pause.kind)
    with pytest.raises(RunFailed, match="rejected"):
        await flow.resume(run.id, Decision("reject", approval.id))
    approval, again = sorted((await flow.resume(run.id)).pauses, key=lambda pause: pause.kind)
    assert again.id == question.id
    with pytest.raises(RunFailed, match="ConnectionRefusedError") as failure:
        await flow.resume(
            run.id, [Decision("approve", approval.id), Decision("answer", again.id, result=True)]
        )
    assert not failure.value.run.pauses and not service.ledger
