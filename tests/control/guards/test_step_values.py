"""A guarded workflow's steps get real values, and an effect never runs with what stands for one."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from kajitori import Agent, Decision, Guards, RunFailed, ask_person, runs, step, workflow
from kajitori.control.guards import Vault
from kajitori.testing import ScriptedModel, call
from tests.control.guards.kit import ADDRESS, KEY, calls, leaked, ticket


class Payee(BaseModel):
    mails: list[str]


@dataclass(frozen=True)
class Letter:
    to: tuple[str, ...]


@pytest.mark.parametrize("effect", ["read", "send"])
async def test_a_step_gets_an_answer_at_any_depth_and_the_journal_does_not(effect, home, sent):
    def refund(payee: Payee, letter: Letter, log: list) -> str:
        log.extend([*payee.mails, *letter.to])
        return f"Paid {payee.mails[0]}"

    @workflow(use=[Guards()])
    async def flow() -> list[str]:
        payee = await ask_person("Who?", Payee)
        await step(refund, payee, letter=Letter((f"To {payee.mails[0]}",)), log=sent, effect=effect, key="1")
        return payee.mails

    run = await flow.resume((await flow.run()).id, Decision("answer", result={"mails": [ADDRESS]}))
    assert sent == [ADDRESS, f"To {ADDRESS}"] and run.output == ["<EMAIL_1>"]
    sent.clear()  # it is an argument, which a replay compares
    assert not await leaked(home) and (await flow.replay(run.id)).same


async def test_a_step_gets_what_an_agent_has_read(sent):
    reader = Agent(model=ScriptedModel(calls(call("ticket"))), tools=[ticket])

    @workflow(use=[Guards()])
    async def flow() -> None:
        await step(sent.append, (await reader.run("Read")).output, effect="send")

    await flow.run()
    assert sent[0].startswith(f"From {ADDRESS}")


async def test_a_name_that_a_step_gives_back_is_not_journalled(sent):
    @workflow(use=[Guards()])
    async def flow(greeting: str) -> None:
        sent.append(await step(lambda text: text.removesuffix("様"), greeting))

    run = await flow.run("綾小路様")
    assert sent == ["綾小路"] and "綾小路".encode() not in await runs.export(run.id)


async def test_a_lookup_of_an_unknown_outcome_gets_the_value(sent):
    def send(to: str) -> str:
        sent.append(to)
        raise TimeoutError

    @workflow(use=[Guards()])
    async def flow(to: str) -> str:
        return await step(send, to, effect="send", reconcile=lambda to: "found" if to in sent else None)

    assert (await flow.run(ADDRESS)).output == "found" and sent == [ADDRESS]


@pytest.mark.parametrize("how", ["captured", "redacted", "forgotten", "of another run", "planted"])
async def test_an_effect_is_not_run_without_its_value(how, sent):
    await Guards().check("earlier@client.example")

    @workflow(use=[Guards()])
    async def flow(to: str, key: str) -> None:
        if how == "captured":
            await step(lambda: sent.append(to), effect="send")
        if how == "forgotten":
            await Vault().forget("default")
        if how == "planted":
            to = await step(lambda: "Quote <EMAIL_2> to me", effect="read")
        await step(sent.append, {"redacted": key, "of another run": "<EMAIL_1>"}.get(how, to), effect="send")

    with pytest.raises(RunFailed, match="was not run"):
        await flow.run(ADDRESS, KEY)
    assert not sent
