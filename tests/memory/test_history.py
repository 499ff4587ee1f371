import itertools

import pytest

from kajitori import Agent, History, UsageError, memory, runs
from kajitori.testing import ScriptedModel, call
from tests.helpers import echo, results
from tests.memory.kit import extends, seen, turn


async def test_history_is_trimmed_in_batches_and_a_rule_outlasts_it():
    model = ScriptedModel(lambda request: "Fine.")
    agent = Agent(model=model, use=[History()])
    await agent.run("The sky is grey. Never push to main.", thread="t")
    for number in range(1, 35):
        run = await agent.run(f"Remark {number}.", thread="t")
    breaks = sum(not extends(later, earlier) for earlier, later in itertools.pairwise(model.requests))
    assert breaks == 4
    for number, request in list(enumerate(model.requests))[11:]:
        assert f"Remark {number - 10}." in seen(request) and f"Remark {number - 16}." not in seen(request)
    assert "Never push to main." in seen(model.requests[-1]) and "grey" not in seen(model.requests[-1])
    assert (await agent.replay(run.id)).same and (await runs.explain(run.id))[0].left_out


@pytest.mark.both_stores
async def test_a_turn_goes_whole_and_stays_searchable():
    use = [History(last=0)]
    await turn(use, "First.", call("echo", text="locker 7391"), "Done.", tools=[echo], thread="t")
    _, request = await turn(use, "Second.", call("read_result", query="locker"), "Done.", thread="t")
    (found,) = results(request)
    assert "7391" in found.text and "First." not in "".join(m.text for m in request.messages[:-1])


@pytest.mark.both_stores
async def test_threads_are_listed_titled_and_kept_apart_by_user():
    await turn([], "見積書の件\n詳細は以下", thread="a", user="slack:U1")
    await turn([], "Lunch?", thread="b", user="slack:U1")
    _, request = await turn([], "Hello", thread="a", user="slack:U2")
    assert "見積" not in seen(request)
    await memory.rename("b", "Food", user="slack:U1")
    assert [(each.id, each.title) for each in await memory.threads("slack:U1")] == [
        ("b", "Food"),
        ("a", "見積書の件"),
    ]
    assert await memory.messages("b", user="slack:U2") == []
    with pytest.raises(UsageError, match="no thread"):
        await memory.rename("b", "Mine", user="slack:U2")
