import asyncio
import tarfile

import pytest

from kajitori import Agent, Budget, Decision, ask_person, runs, step, tool, workflow
from kajitori.journal.backup import archive
from kajitori.testing import ScriptedModel, call
from tests.helpers import echo

MORE = Budget(steps=20)
YES = Decision("answer", result=True)


@pytest.fixture
def shipped():
    return []


@pytest.fixture
def clerk(shipped):
    @tool(effect="write")
    def ship(box: int) -> str:
        shipped.append(box)
        return "Shipped."

    replies = [call("echo", text="a"), call("ship", box=1), call("ship", box=2), "Done."]
    model = ScriptedModel(lambda request: replies[sum(each.role == "tool" for each in request.messages)])
    return Agent("clerk", model=model, tools=[echo, ship])


@pytest.fixture
def order(shipped):
    def ship(box: int) -> None:
        shipped.append(box)

    @workflow
    async def order(boxes: int) -> int:
        await ask_person("Ship?", bool)
        await asyncio.gather(*(step(ship, box, effect="send") for box in range(boxes)))
        return await step(len, "read", effect="read")

    return order


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("answer", "status", "again"), [("reject", "cancelled", []), ("approve", "completed", [1, 2])]
)
async def test_a_restored_run_asks_once_before_it_has_an_effect(
    clerk, shipped, home, tmp_path, monkeypatch, answer, status, again
):
    run = await clerk.run("Go.", budget=Budget(steps=1))
    archive(home, tmp_path / "backup.tar")
    assert (await clerk.resume(run.id, budget=MORE)).output == "Done."
    with tarfile.open(tmp_path / "backup.tar") as tar:
        tar.extractall(tmp_path / "restored", filter="data")
    monkeypatch.setenv("KAJITORI_HOME", str(tmp_path / "restored"))
    for _ in range(2):
        held = await clerk.resume(run.id, budget=MORE)
        assert [pause.kind for pause in held.pauses] == ["hold"] and "backup" in held.reason
    assert "backup" in (await clerk.resume((await runs.fork(run.id)).id, budget=MORE)).reason
    assert ((await clerk.resume(run.id, answer)).status, shipped) == (status, [1, 2, *again])
    assert await runs.verify(run.id) is None


@pytest.mark.sqlite_only
async def test_a_restored_workflow_asks_unless_it_only_reads(order, shipped, home, tmp_path, monkeypatch):
    run, reader = await order.run(2), await order.run(0)
    archive(home, tmp_path / "backup.tar")
    with tarfile.open(tmp_path / "backup.tar") as tar:
        tar.extractall(tmp_path / "restored", filter="data")
    monkeypatch.setenv("KAJITORI_HOME", str(tmp_path / "restored"))
    assert (await order.resume(reader.id, YES)).output == 4
    held = await order.resume(run.id, YES)
    assert "backup" in held.reason and len(held.pauses) == 1 and not shipped
    assert await runs.check(order) == []
    assert ((await order.resume(run.id, "approve")).output, sorted(shipped)) == (4, [0, 1])
    assert (await order.replay(run.id)).same


@pytest.mark.both_stores
@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 0), (1, 2)])
async def test_of_an_unfinished_run_and_its_forks_only_one_has_effects_unasked(clerk, shipped, first, second):
    base = await clerk.run("Go.", budget=Budget(steps=1))
    ids = [base.id, (await runs.fork(base.id)).id, (await runs.fork(base.id)).id]
    assert (await clerk.resume(ids[first], budget=MORE)).output == "Done."
    held = await clerk.resume(ids[second], budget=MORE)
    assert ids[first] in held.reason and "ship" in held.reason and shipped == [1, 2]
    assert ((await clerk.resume(held.id, "approve")).output, shipped) == ("Done.", [1, 2, 1, 2])


async def test_a_fork_is_not_held_for_what_it_inherits_or_was_told_to_repeat(clerk, shipped):
    base = await clerk.run("Go.", budget=Budget(steps=2))
    assert (await clerk.resume((await runs.fork(base.id)).id, budget=MORE)).output == "Done."
    again = await runs.fork(base.id, at=1, repeat_effects=True)
    assert ((await clerk.resume(again.id, budget=MORE)).output, shipped) == ("Done.", [1, 2, 1, 2])
