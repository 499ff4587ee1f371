import itertools

import pytest

from kajitori import Agent, Budget, Capability, Message, Profile, Reply, Text, Usage, now, runs
from kajitori.testing import ScriptedModel, call
from tests.context.kit import record, worker
from tests.helpers import browse, echo, events_of

LONG = "A standing instruction. " * 300


@pytest.mark.parametrize("model", ["openai-chat/m", "openai-responses/m", "anthropic/m"])
async def test_the_prefix_is_byte_identical_whatever_the_clock_and_the_order_of_tools(serve, model):
    class Restless(Capability):
        def tools(self, ctx):
            return [echo, record][:: -1 if ctx.turn % 2 else 1]

        async def before_model(self, ctx):
            ctx.add(f"It is {now()}.", reason="clock")

    server = serve(*(call("echo", text=str(n)) for n in range(4)), "done", "again")
    agent = Agent(model=model, instructions="Help.", use=[Restless()])
    run = await agent.run("hi", thread="t", budget=Budget(steps=3))
    await agent.resume(run.id, budget=Budget(steps=9))
    await agent.run("more", thread="t")
    assert len(server.bodies) == 6
    for before, after in itertools.pairwise(server.bodies):
        assert after.startswith(before.removesuffix(b"]}"))


async def test_instructions_that_are_a_function_hold_for_the_whole_run():
    ticks = itertools.count()
    model = worker(3)
    await Agent(model=model, tools=[record], instructions=lambda ctx: f"{ctx.user} {next(ticks)}").run(
        "hi", user="a"
    )
    assert {request.epoch.instructions for request in model.requests} == {"a 0"}


async def test_a_miss_names_the_part_that_changed():
    class Careless(Capability):
        def instructions(self, ctx):
            return f"The time is 12:0{min(ctx.turn, 1)}."

        def tools(self, ctx):
            return [browse] if ctx.turn == 2 else []

    run = await Agent(model=worker(2), instructions=LONG, tools=[record], use=[Careless()]).run("hi")
    first, second, third = (call.miss for call in await runs.explain(run.id))
    assert not first and "'The time is 12:00.' to 'The time is 12:01.'" in second and "added: browse" in third
    assert ["12:01" in event.data["text"] for event in await events_of(run.id, "notice")] == [True, False]


async def test_a_miss_with_no_change_is_put_down_to_the_provider():
    def reply(**usage):
        return Reply(Message("assistant", (Text("ok"),)), Usage(2_000, **usage), "m")

    agent = Agent(
        model=ScriptedModel(call("echo", text="a"), reply(cache_write_tokens=2_000), reply()), tools=[echo]
    )

    class Again(Capability):
        async def before_finish(self, ctx, output):
            if ctx.turn == 2:
                await runs.send(ctx.run_id, "Again.")

    run = await agent.with_capability(Again()).run("hi")
    assert "the provider dropped it" in (await runs.explain(run.id))[2].miss


@pytest.mark.parametrize(
    ("options", "run_options", "points"),
    [
        ({"instructions": LONG}, {}, None),  # a single call
        ({"instructions": LONG, "output": int}, {}, None),
        ({"instructions": "Short.", "tools": [echo]}, {}, None),  # under the minimum
        ({"instructions": LONG, "tools": [echo]}, {}, (0, 1)),
        ({"instructions": LONG}, {"thread": "t"}, (0, 1)),
    ],
)
async def test_breakpoints_are_left_out_where_they_cannot_pay(options, run_options, points):
    model = ScriptedModel("1")
    await Agent(model=model, **options).run("hi", **run_options)
    assert (model.requests[0].cache and model.requests[0].cache.points) == points


async def test_one_key_serves_a_thread_and_no_other():
    model = ScriptedModel(lambda request: "ok")
    for thread in "aab":
        await Agent(model=model, instructions=LONG).run("hi", thread=thread)
    first, second, other = (request.cache.key for request in model.requests)
    assert first == second != other


async def test_a_reply_of_many_calls_keeps_the_last_request_within_the_providers_reach():
    many = [call("record", number=n) for n in range(15)]
    model = ScriptedModel(call("record", number=99), many, "done", profile=Profile())
    await Agent(model=model, instructions=LONG, tools=[record]).run("hi")
    assert len(model.requests[1].messages) in model.requests[2].cache.points


async def test_breakpoints_reach_anthropic_and_the_request_is_still_rebuilt_exactly(serve):
    server = serve(call("record", number=1), "done")
    run = await Agent(model="anthropic/claude-sonnet-4-5", instructions=LONG, tools=[record]).run("hi")
    assert (
        2 <= server.bodies[1].count(b"cache_control") <= 4
        and await runs.request(run.id, 2) == server.bodies[1]
    )
