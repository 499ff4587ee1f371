"""Keys are stored, so their grammar stays. A name that a user chooses never passes for a part of it."""

import pytest

from kajitori import Agent, Capability, Decision, Gate, Monitor, StepFailed, ask_person, step, tool, workflow
from kajitori.durable import keys
from kajitori.testing import ScriptedModel, call
from tests.helpers import events_of


def named(name):
    def function() -> int:
        return 1

    function.__name__ = name
    return function


async def keys_of(run):
    return [event.step for event in await events_of(run.id, "step.finished")]


@pytest.mark.parametrize(
    "name", ["a/b", "a~again1", "a@", "a:b", "m1", "m1.fit", "p1.typed", "seen", "送信/済"]
)
async def test_neither_a_name_nor_a_key_is_taken_for_grammar(name):
    @workflow
    async def twice() -> None:
        for _ in range(2):
            await step(named(name), effect="read", key=f"{name}/seen")

    first, second = await keys_of(await twice.run())
    assert (keys.part_and_count(first), keys.part_and_count(second)) == ((first, 1), (first, 2))
    for key in (first, second):
        assert keys.is_top_level(key) and keys.outermost(key) == keys.first_version(key) == key
        assert len(keys.step_name(key)) == len(name) and not keys.model_call_around(key)
        marks = (keys.is_fitting, keys.is_typed, keys.is_namesakes, keys.is_sightings, keys.is_asked_again)
        assert not any(has_mark(key) for has_mark in marks)


def test_a_key_is_inside_only_its_ancestors():
    key = "t1.10/outer:ab/inner:cd~2"
    assert list(keys.ancestors_of(key)) == ["t1.10/outer:ab", "t1.10"]
    assert keys.is_inside(key, "t1.10") and not keys.is_inside(key, "t1.1") and not keys.is_inside(key, key)
    assert (keys.step_name(key), keys.step_name("t1.10")) == ("inner", "")


async def test_a_tools_step_named_memory_is_not_the_one_that_shows_memory():
    @tool(effect="read")
    async def look() -> int:
        return await step(named("memory"), effect="read")

    class Showing(Capability):
        async def before_run(self, ctx):
            await step(named("memory"), effect="read")

    run = await Agent(model=ScriptedModel(call("look"), "ok"), tools=[look], use=[Showing()]).run("hi")
    assert [keys.is_memory_step(key) for key in await keys_of(run)] == [True, False]


@pytest.mark.parametrize(
    ("name", "status"), [("never_ask_person", "stopped"), ("ask_person", "stopped"), ("", "completed")]
)
async def test_a_monitor_counts_a_rejected_step_whatever_its_name_and_no_declined_question(name, status):
    @tool(effect="read")
    async def act() -> str:
        try:
            await (step(named(name)) if name else ask_person("Go on?"))
        except StepFailed:
            return "refused"
        return "done"

    use = [Gate(ask=[name] if name else []), Monitor(denials=1)]
    agent = Agent(model=ScriptedModel(call("act"), "ok"), tools=[act], use=use)
    run = await agent.run("hi")
    assert (await agent.resume(run.id, Decision("reject"))).status == status
