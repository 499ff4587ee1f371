import asyncio
import functools
import random as chance
import subprocess
import urllib.error
from datetime import UTC, datetime
from typing import Generic, TypeVar

import pytest
from pydantic import BaseModel

from kajitori import (
    Decision,
    Gate,
    NotStorable,
    RunFailed,
    StepFailed,
    UsageError,
    now,
    random,
    step,
    step_key,
    uuid,
    workflow,
)
from tests.helpers import browse

pytestmark = pytest.mark.both_stores

T = TypeVar("T")
ASK = [Gate(ask=["checkpoint"])]


class Item(BaseModel):
    name: str


class Box(BaseModel, Generic[T]):
    content: T


class Declined(Exception):
    def __init__(self, code, *, bank):
        super().__init__(f"declined with {code}")
        self.code, self.bank = code, bank


def checkpoint() -> None:
    """Under ASK the run pauses here, so that resuming executes everything before it again."""


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Box[Item], Box[Item](content=Item(name="箱"))),
        (tuple[int, str], (1, "a")),
        (datetime, datetime(2026, 4, 10, 9, tzinfo=UTC)),
        (dict[int, set[str]], {1: {"a"}}),
        (bytes, b"\xff\x00"),
    ],
)
async def test_a_result_has_the_same_type_after_a_restart(kind, value):
    calls, got = [], []

    def make() -> kind:
        calls.append(1)
        return value

    @workflow(use=ASK)
    async def flow(given: kind) -> kind:
        got.extend([given, await step(make)])
        await step(checkpoint)
        return given

    run = await flow.resume((await flow.run(value)).id, "approve")
    assert [(type(each), each) for each in (*got, run.output)] == [(type(value), value)] * 5 and calls == [1]


async def test_a_value_that_cannot_be_stored_is_refused_at_once():
    ran = []

    def socket() -> asyncio.Lock:
        ran.append("socket")

    def untyped():
        ran.append("untyped")
        return (1, 2)

    def lying() -> int:
        return object()

    @workflow(use=ASK)
    async def flow() -> None:
        for function in (socket, untyped, lying):
            with pytest.raises(NotStorable, match=function.__name__):
                await step(function)
        await step(checkpoint)

    assert (await flow.resume((await flow.run()).id, "approve")).status == "completed"
    assert ran == ["untyped"]


@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        FileNotFoundError(2, "No such file", "a.txt"),
        Declined(51, bank="みずほ"),
        UnicodeDecodeError("utf-8", b"a\xff", 1, 2, "invalid start byte"),
        ValueError("bad \udcff"),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_a_recorded_failure_raises_the_same_error_again(error):
    calls, caught = [], []

    def fail() -> None:
        calls.append(1)
        raise error

    @workflow(use=ASK)
    async def flow() -> None:
        try:
            await step(fail)
        except Exception as raised:
            caught.append((type(raised), str(raised).replace("\udcff", "\ufffd"), vars(raised)))
        await step(checkpoint)

    await flow.resume((await flow.run()).id, "approve")
    assert calls == [1] and caught[0] == caught[1] and caught[0][0] is type(error)


async def test_the_clock_and_chance_are_recorded_in_threads_too():
    seen = []

    def inside() -> None:
        seen.append((uuid(), step_key()))
        asyncio.run_coroutine_threadsafe(step(checkpoint), loop).result()

    @workflow(use=ASK)
    async def flow() -> None:
        seen.append((now(), uuid(), uuid(), random()))
        await step(inside, idempotent=True)

    loop = asyncio.get_running_loop()
    await flow.resume((await flow.run()).id, "approve")
    assert seen[:2] == seen[2:] and seen[0][1] != seen[0][2]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
async def test_a_resumed_workflow_gets_results_in_their_recorded_order(seed):
    dice, done, orders = chance.Random(seed), [], []

    async def work(branch: int, stage: int) -> str:
        await asyncio.sleep(dice.random() / 100)
        done.append((branch, stage))
        return f"{branch}.{stage}"

    @workflow(use=ASK)
    async def flow() -> None:
        finished = []

        async def branch(n):
            for stage in range(3):
                await asyncio.sleep(dice.random() / 200)  # outside any step, and different on resume
                finished.append(await step(work, n, stage))

        await asyncio.gather(*map(branch, range(4)))
        orders.append(finished)
        await step(checkpoint)

    run = await flow.resume((await flow.run()).id, "approve")
    assert run.status == "completed" and orders[0] == orders[1] and len(done) == len(set(done)) == 12
    assert (await flow.replay(run.id)).same


async def test_a_race_has_the_same_winner_on_resume():
    winners, delays = [], {"a": 30, "b": 0}

    async def fetch(name: str) -> str:
        await asyncio.sleep(delays[name])
        return name

    @workflow(use=ASK)
    async def flow() -> None:
        tasks = [asyncio.create_task(step(fetch, name, effect="read")) for name in "ab"]
        done, rest = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winners.append([task.result() for task in done])
        rest.pop().cancel()
        await step(checkpoint)

    run = await flow.run()
    delays["a"] = 0
    await flow.resume(run.id, "approve")
    assert winners == [["b"], ["b"]] and (await flow.replay(run.id)).same


async def test_the_same_call_twice_is_two_steps():
    count = iter(range(9))

    @workflow(use=ASK)
    async def flow() -> list[int]:
        numbers = [await step(lambda: next(count)) for _ in range(3)]
        await step(checkpoint)
        return numbers

    assert (await flow.resume((await flow.run()).id, "approve")).output == [0, 1, 2]


async def test_changed_code_starts_no_new_effect_and_names_the_lost_step():
    sent, text = [], "old"

    def send(text: str) -> None:
        sent.append(text)

    @workflow(use=ASK)
    async def flow() -> None:
        await step(send, text, effect="send")
        await step(checkpoint)

    run = await flow.run()
    text = "new"
    run = await flow.resume(run.id, "approve")
    assert (run.pauses[0].kind, run.pauses[0].name, sent) == ("diverged", "send", ["old"])
    run = await flow.resume(run.id, "happened")
    assert (run.pauses[0].kind, sent) == ("unknown_outcome", ["old"])
    await flow.resume(run.id, "retry")
    assert sent == ["old", "new"]


async def test_reads_may_be_added_and_removed_between_executions():
    sent, version = [], 1

    @workflow(use=ASK)
    async def flow() -> None:
        await step(str, version, effect="read")
        await step(sent.append, "once")
        await step(checkpoint)

    run = await flow.run()
    version = 2
    assert (await flow.resume(run.id, "approve")).pauses[0].reason.endswith("str has been done anew.")
    assert (await flow.resume(run.id, "approve")).status == "completed" and sent == ["once"]


@pytest.mark.parametrize("style", ["gather", "group"])
async def test_a_pause_is_no_exception_and_lets_its_siblings_finish(style):
    done = []

    async def sibling():
        await asyncio.sleep(0.05)
        await step(asyncio.sleep, 0.05)
        await step(done.append, "sibling")

    @workflow(use=ASK)
    async def flow() -> None:
        try:
            if style == "gather":
                await asyncio.gather(step(checkpoint), sibling(), return_exceptions=True)
            else:
                async with asyncio.TaskGroup() as group:
                    group.create_task(step(checkpoint))
                    group.create_task(sibling())
        finally:
            await step(done.append, "cleanup")

    run = await flow.run()
    assert (run.status, done) == ("paused", ["sibling"])
    await flow.resume(run.id, "approve")
    assert done == ["sibling", "cleanup"]


@pytest.mark.parametrize("by", ["step", "wait_for"])
async def test_code_cannot_repeat_an_effect_that_timed_out(by):
    began = []

    async def pay() -> int:
        began.append(1)
        await asyncio.sleep(60)

    @workflow
    async def flow() -> int:
        for _ in range(3):
            try:
                return await (step(pay, timeout=0.05) if by == "step" else asyncio.wait_for(step(pay), 0.3))
            except TimeoutError:
                continue
        return 0

    run = await flow.run()
    assert (run.pauses[0].kind, began) == ("unknown_outcome", [1])
    run = await flow.resume(run.id, Decision("happened", result="not a number"))
    assert "does not fit" in run.reason
    assert (await flow.resume(run.id, Decision("happened", result=7))).output == 7 and began == [1]


async def test_failed_is_an_answer_too():
    @workflow
    async def flow() -> None:
        await step(asyncio.sleep, 60, timeout=0.01)

    with pytest.raises(RunFailed) as failure:
        await flow.resume((await flow.run()).id, Decision("failed", note="The bank has nothing."))
    assert isinstance(failure.value.__cause__, StepFailed) and "bank has nothing" in str(failure.value)


async def test_a_failure_waits_for_the_effects_that_are_under_way():
    async def slow() -> None:
        await asyncio.sleep(0.2)

    async def fail():
        await asyncio.sleep(0.05)
        raise KeyError

    @workflow
    async def flow() -> None:
        await asyncio.gather(step(slow), fail())

    with pytest.raises(RunFailed) as failure:
        await flow.run()
    assert failure.value.run.pauses == ()


async def test_misuse_is_explained():
    with pytest.raises(UsageError, match="inside a run"):
        await step(print)

    @workflow
    async def flow() -> None:
        with pytest.raises(UsageError, match="not step"):
            await step(asyncio.sleep(0))
        with pytest.raises(UsageError, match="key="):
            await step(id, object())
        assert await step(id, object(), key="k") > 0

    assert (await flow.run()).status == "completed"


@pytest.mark.parametrize(
    "error", [urllib.error.URLError(TimeoutError()), subprocess.TimeoutExpired("git push", 1)], ids=repr
)
async def test_a_clients_own_timeout_leaves_an_effect_unknown(error):
    def send() -> None:
        raise error

    @workflow
    async def flow() -> None:
        await step(send, effect="send")

    assert (await flow.run()).pauses[0].kind == "unknown_outcome"


async def test_steps_that_could_change_places_are_refused():
    class Inbox:
        def notify(self, text: str) -> None: ...

    @workflow
    async def flow(keyed: bool) -> None:
        await asyncio.gather(*(step(Inbox().notify, "hi", key=n if keyed else None) for n in range(2)))

    assert (await flow.run(True)).status == "completed"
    with pytest.raises(RunFailed, match="its own key="):
        await flow.run(False)


async def test_an_option_that_the_function_takes_too_is_not_swallowed(home):
    def put(value: str, deps: dict, api_key: str, key: str = "default") -> str:
        return key

    @workflow
    async def flow() -> str:
        with pytest.raises(UsageError, match="partial"):
            await step(put, "v", {}, "", key="user:1")
        return await step(functools.partial(put, key="user:1"), "v", {"k": "sk-one"}, "sk-two", key="mine")

    assert await flow() == "user:1"
    assert b"sk-" not in b"".join(
        path.read_bytes() for path in home.glob("journal.db*") if "shm" not in path.name
    )


async def test_a_tool_that_is_run_as_a_step_keeps_its_label():
    @workflow
    async def flow() -> None:
        await step(browse)

    assert [label.trust for label in (await flow.run()).labels] == ["untrusted"]


async def test_an_effect_whose_result_could_not_be_stored_is_not_done_again():
    done = []

    def send():
        done.append(1)
        return {1, 2}

    @workflow
    async def flow() -> None:
        await step(send)

    with pytest.raises(RunFailed, match="Annotate") as failure:
        await flow.run()
    run = await flow.resume(failure.value.run.id)
    assert (await flow.resume(run.id, "happened")).status == "completed" and done == [1]
