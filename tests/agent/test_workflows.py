import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

from kajitori import (
    Agent,
    Decision,
    Gate,
    ModelSettings,
    RunFailed,
    StepFailed,
    UsageError,
    ask_person,
    current_run,
    parallel,
    parallel_some,
    runs,
    sleep,
    step,
    workflow,
)
from kajitori.testing import ScriptedModel
from tests.helpers import cli, events_of, until


async def test_a_map_is_bounded_ordered_and_resumes_where_it_paused():
    active, most, done = set(), [], []

    async def work(n: int) -> int:
        active.add(n)
        most.append(len(active))
        await asyncio.sleep(0.02 * (n % 3))
        active.remove(n)
        done.append(n)
        return n * n

    async def item(n):
        if n == 2:
            await ask_person("Go on?")
        return await step(work, n)

    @workflow
    async def squares() -> list[int]:
        return await parallel(item, range(10), limit=3)

    run = await squares.run()
    assert run.status == "paused" and len(done) == 9
    run = await squares.resume(run.id, Decision("answer", result="yes"))
    assert run.output == [n * n for n in range(10)] and len(done) == 10 and max(most) in (2, 3)
    assert (await squares.replay(run.id)).same


async def send(n: int) -> int:
    await asyncio.sleep(0.05 * (n == 0))
    if n % 2:
        raise ValueError(n)
    return n


async def test_a_failure_starts_no_more_items_and_cuts_no_effect_off():
    @workflow
    async def flow() -> list[int]:
        return await parallel(lambda n: step(send, n, effect="send"), range(10), limit=2)

    with pytest.raises(RunFailed, match="ValueError: 1") as failure:
        await flow()
    run = failure.value.run
    assert [(effect.arguments, effect.certain) for effect in run.effects] == [
        ({"n": 0}, True),
        ({"n": 1}, False),
    ]


async def test_go_on_if_some_fail_and_abort_if_all_do():
    @workflow
    async def flow(items: list[int]) -> tuple[list[int], list[int]]:
        mapped = await parallel_some(lambda n: step(send, n), items)
        return mapped.values, list(mapped.errors)

    assert await flow([0, 1, 2]) == ([0, 2], [1]) and await flow([]) == ([], [])
    with pytest.raises(RunFailed, match="All 2 items failed"):
        await flow([1, 3])


async def test_a_step_is_retried_and_a_resumed_run_does_not_try_again():
    tries = []

    async def flaky() -> str:
        tries.append(1)
        if len(tries) == 1:
            raise OSError("down")
        await asyncio.sleep(60 * (len(tries) == 2))
        return "up"

    @workflow
    async def flow() -> str:
        return await step(flaky, effect="read", timeout=0.05, retries=2, retry_wait=0.01) + await ask_person(
            "And?"
        )

    run = await flow.resume((await flow.run()).id, Decision("answer", result="!"))
    assert (run.output, len(tries)) == ("up!", 3) and (await flow.replay(run.id)).same


async def test_neither_an_unknown_outcome_nor_a_refusal_is_retried():
    tries = []

    async def pay() -> None:
        tries.append(1)
        await asyncio.sleep(60)

    @workflow(use=[Gate(ask="pay")])
    async def flow() -> None:
        await step(pay, effect="send", timeout=0.01, retries=3, retry_wait=0)

    run = await flow.resume((await flow.run()).id, "approve")
    assert (run.pauses[0].kind, len(tries)) == ("unknown_outcome", 1)
    with pytest.raises(RunFailed, match="rejected"):
        await flow.resume((await flow.run()).id, "reject")


@pytest.mark.slow
async def test_an_interrupted_sleep_keeps_its_time_of_waking():
    @workflow
    async def nap() -> None:
        await sleep(timedelta(seconds=1))

    heard = []
    task = asyncio.create_task(nap.run(id="nap", on_event=heard.append))
    await until(lambda: any(event.kind == "value" for event in heard))
    task.cancel()
    await asyncio.wait([task])
    await nap.resume("nap")
    (began,), (woke,) = await events_of("nap", "value"), await events_of("nap", "step.finished")
    assert woke.time >= datetime.fromisoformat(began.data["value"]).timestamp() + 1


@pytest.mark.slow
async def test_a_long_sleep_frees_the_process():
    @workflow
    async def later(at: datetime) -> str:
        await sleep(at, pause=True)
        return "awake"

    soon, far = [await later.run(datetime.now(UTC) + timedelta(seconds=seconds)) for seconds in (2, 9_999)]
    await until(lambda: soon.pauses[0].has_expired)
    assert [(await later.resume(run.id)).status for run in (soon, far)] == ["completed", "paused"]
    assert (await later.resume(far.id, "wake")).output == "awake"


class Slot(BaseModel):
    day: int


async def test_an_answer_is_typed_and_a_question_can_be_declined_or_expire():
    @workflow
    async def book(seconds: float) -> int:
        try:
            return (await ask_person("Which day?", Slot, expires=seconds)).day
        except StepFailed:
            return 0

    run = await book.resume((await book.run(600)).id, Decision("answer", result="Monday"))
    assert "does not fit" in run.pauses[0].reason
    assert (await book.resume(run.id, Decision("answer", result='{"day": 3}'))).output == 3
    assert (await book.resume((await book.run(600)).id, "reject")).output == 0
    assert await book(0) == 0


@pytest.mark.parametrize(
    "bad",
    [
        lambda: sleep(-1),
        lambda: parallel_some(str, [1]),
        lambda: sleep("1"),
        lambda: ask_person(" "),
        lambda: parallel(send, [], limit=0),
    ],
)
async def test_bad_arguments_are_refused(bad):
    with pytest.raises(UsageError):
        await bad()


async def test_the_example_runs_from_the_command_line_and_its_tree_is_drawn(serve, tmp_path, request):
    serve(lambda request: "A line.")
    agent = f"{request.config.rootpath}/examples/workflow.py:leaflet"
    command = ["run", '["tea", "rice"]', "--agent", agent, "--model", "openai/m", "--id", "w"]
    assert "--answer TEXT" in cli(*command, cwd=tmp_path, expect=3).err
    tree = cli("runs", "show", "w").out
    assert tree.count("├─ writer (run ") == tree.count("│  └─ model call 1: done") == 2
    assert "└─ ask_person(): waiting" in tree
    cli("runs", "resume", "w", "--answer", "yes")
    assert (tmp_path / "leaflet.md").read_text(encoding="utf-8").count("A line.") == 2
    steps = json.loads(cli("runs", "show", "w", "--json").out)["steps"]
    assert [each["status"] for each in steps] == ["completed", "completed", "done", "done"]
    assert (await runs.get("w")).usage.steps == 2


async def test_a_workflows_settings_reach_its_agents_and_it_knows_its_own_run():
    model = ScriptedModel(lambda request: "Done.")
    agent = Agent("inner", settings=ModelSettings(temperature=1, max_output_tokens=9))

    @workflow
    async def outer() -> str:
        await agent.run("Go.")
        await agent.run("Again.", settings=ModelSettings(temperature=0.5))
        here = current_run()
        return f"{here.id} {here.user} {here.thread}"

    run = await outer.run(model=model, settings=ModelSettings(temperature=0), id="r", user="ann", thread="t")
    assert [request.epoch.settings for request in model.requests] == [
        ModelSettings(0, 9),
        ModelSettings(0.5, 9),
    ]
    assert run.output == "r ann t" and (await outer.replay(run.id)).same
    with pytest.raises(UsageError, match="inside a run"):
        current_run()


async def test_a_refused_argument_is_not_repeated():
    @workflow
    async def total(numbers: list[int]) -> None: ...

    with pytest.raises(UsageError, match="cannot be stored") as refusal:
        await total.run(["hunter2"])
    assert "hunter2" not in str(refusal.value)
