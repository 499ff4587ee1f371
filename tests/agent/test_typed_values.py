"""Outputs, results, arguments and answers are validated once, wherever and whenever they are read."""

import json
import uuid
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, SecretStr, field_validator

from kajitori import (
    Agent,
    Budget,
    Capability,
    Decision,
    NotStorable,
    RunFailed,
    UsageError,
    ask_person,
    current_run,
    runs,
    step,
    workflow,
)
from kajitori.patterns import reflexion
from kajitori.testing import ScriptedModel, call
from tests.helpers import cli, events_of, results

pytestmark = pytest.mark.both_stores
Shipped = Annotated[int, Field(le=100), AfterValidator(lambda euros: euros + 7)]


class Quote(BaseModel):
    euros: Shipped = Field(serialization_alias="total")
    reference: uuid.UUID = Field(default_factory=uuid.uuid4)
    workings: str = Field("", exclude=True)
    voucher: SecretStr | None = None


def quoting(**options):
    answer = call("final_answer", euros=100, workings="sums", voucher="SPRING")
    return Agent("quoter", model=ScriptedModel(lambda request: answer), output=Quote, **options)


def is_whole(quote):
    return (quote.euros, quote.workings, quote.voucher.get_secret_value()) == (107, "sums", "SPRING")


@pytest.mark.parametrize("reply", [call("final_answer", name="ann"), '{"name": "ann"}'])
async def test_an_answers_validators_run_once(reply):
    seen = []

    class Guest(BaseModel):
        name: str

        @field_validator("name")
        @classmethod
        def greet(cls, name):
            seen.append(name)
            return f"Dear {name}"

    agent = Agent(model=ScriptedModel(reply), output=Guest)
    run = await agent.run("who?")
    assert run.output.name == (await agent.resume(run.id)).output.name == "Dear ann"
    assert (await agent.replay(run.id)).same
    assert seen[:1] == ["ann"] and len(seen) <= 2  # a replay checks the recorded call again


async def test_an_output_is_the_same_when_loaded_and_replayed_and_shows_as_its_json():
    agent = quoting()
    run = await agent.run("how much?")
    assert is_whole(run.output) and (await agent.resume(run.id)).output == run.output
    assert (await agent.replay(run.id)).same
    data = {"total": 107, "reference": str(run.output.reference), "voucher": "**********"}
    (completed,) = await events_of(run.id, "run.completed")
    assert run.to_data()["output"] == (await runs.get(run.id)).output == completed.data["output"] == data


async def test_an_output_that_is_no_model_is_validated_once():
    agent = Agent(
        model=ScriptedModel(lambda request: call("final_answer", value=[100])), output=list[Shipped]
    )

    async def passing():
        return (await agent.run("how much?")).output

    passing.__annotations__["return"] = agent.output_type
    assert await workflow(passing)() == [107]


async def test_an_output_passes_whole_through_a_workflow_a_pattern_and_a_tool():
    @workflow
    async def passing() -> Quote:
        return (await quoting().run("how much?")).output

    assert is_whole(await passing())
    reflected = await reflexion(quoting(), lambda task, quote: is_whole(quote))("how much?")
    assert reflected.ended == "passed" and is_whole(reflected.output) and is_whole(reflected.trials[0].output)
    model = ScriptedModel(call("quoter", goal="Quote."), "done")
    await Agent(model=model, tools=[quoting().as_tool()]).run("go")
    assert json.loads(results(model.requests[1])[0].text)["total"] == 107


async def test_a_hook_sees_one_value_across_a_pause_and_what_it_returns_is_kept():
    seen = []

    class Discount(Capability):
        async def before_finish(self, ctx, output):
            seen.append(output)
            return output.model_copy(update={"euros": output.euros - await ask_person("Off?", int)})

    agent = quoting(use=[Discount()])
    run = await agent.resume((await agent.run("how much?")).id, Decision("answer", result=2))
    assert seen[0] == seen[1] and (run.output.euros, run.output.reference) == (105, seen[0].reference)


def test_values_are_the_same_in_another_process(tmp_path):
    (tmp_path / "shop.py").write_text(
        """
from kajitori import ask_person, step, workflow
from tests.agent.test_typed_values import Quote, Shipped, is_whole, quoting

def look_up() -> Quote:
    return Quote(euros=10)

@workflow
async def order(given: Quote) -> tuple[Quote, list[int]]:
    found, quote = await step(look_up, effect="read"), (await quoting().run("how much?")).output
    answer = await ask_person("And you?", Shipped)
    assert is_whole(quote)
    return quote, [given.euros, found.euros, answer]
""",
        encoding="utf-8",
    )
    paused = cli("run", '{"euros": 99}', "--agent", f"{tmp_path / 'shop.py'}:order", "--json", expect=3)
    done = cli("runs", "resume", json.loads(paused.out)["id"], "--answer", "100", "--json")
    quote, amounts = json.loads(done.out)["output"]
    assert (quote["total"], amounts) == (107, [106, 17, 107])


async def test_an_answer_is_validated_once_from_what_was_typed():
    @workflow
    async def asking() -> list[str]:
        return await ask_person("Who?", Annotated[list[str], BeforeValidator(lambda text: text.split("+"))])

    run = await asking.resume((await asking.run()).id, Decision("answer", result="ann+bob"))
    assert run.output == ["ann", "bob"]


async def test_an_answer_cannot_pass_as_a_stored_value():
    @workflow
    async def asking() -> int:
        return await ask_person("How much?", Shipped)

    forged = {"$snapshot": {"value": 5_000}, "json": 1}
    run = await asking.resume((await asking.run()).id, Decision("answer", result=forged))
    assert run.status == "paused" and "does not fit" in run.reason


async def test_an_argument_comes_as_it_was_given_and_a_dict_is_validated_once():
    @workflow
    async def total(quote: Quote, more: Shipped = 0) -> int:
        return quote.euros + more

    assert await total(Quote(euros=100), 1) == await total({"euros": 100}, more=1) == 108
    with pytest.raises(NotStorable, match="argument quote"):
        await total({"euros": 101})


async def test_a_secret_result_or_argument_is_refused_and_never_journalled():
    def fetch() -> Quote:
        return Quote(euros=1, voucher="s3cr3t-voucher")

    @workflow
    async def fetching(quote: Quote | None = None) -> None:
        await step(fetch, effect="read")

    with pytest.raises(NotStorable, match="its voucher is a secret"):
        await fetching.run(fetch())
    with pytest.raises(RunFailed, match="its voucher is a secret") as failure:
        await fetching.run()
    assert b"s3cr3t" not in await runs.export(failure.value.run.id)


@workflow
async def greet(user: str, id: int | str = 0, budget: int = 0, model: str = "") -> list[str | int]:
    return [user, current_run().user, id, budget, model]


@pytest.mark.parametrize(
    "keywords", [{"id": "order-1"}, {"budget": Budget(usd=1)}, {"model": "openai/gpt-5"}]
)
async def test_a_keyword_that_could_be_a_parameter_or_an_option_is_refused(keywords):
    with pytest.raises(UsageError, match=rf"with_options\({next(iter(keywords))}="):
        await greet.run("ann", **keywords)
    with pytest.raises(UsageError, match="user= could be"):
        await greet.start(user="ann")


async def test_a_parameter_and_the_option_of_its_name_can_each_be_given():
    assert await greet("ann", user="bob") == ["ann", "bob", 0, 0, ""]
    assert await greet("ann", id=7, budget=500, model="Corolla") == ["ann", "default", 7, 500, "Corolla"]
    assert (await greet.with_options()(user="ann"))[:2] == ["ann", "default"]
    both = greet.with_options(user="bob", id="once")
    first, again = await both.run(user="ann", id="a"), await (await both.start(user="ann", id="a")).wait()
    assert (first.id, again.id, first.output[:3]) == ("once", "once", ["ann", "bob", "a"])


async def test_a_workflow_may_pass_its_own_user_on_by_name():
    @workflow
    async def outer() -> list[str | int]:
        return await greet(user=current_run().user, id="a")

    assert (await outer(user="ann"))[:3] == ["ann", "ann", "a"]
