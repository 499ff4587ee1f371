import pytest

from kajitori import Agent, Budget, RunFailed, runs
from kajitori.testing import ScriptedModel, call
from tests.context.kit import notes, record, text_of
from tests.helpers import browse

RULE = "Never push to main."


async def unfinished():
    model = ScriptedModel(call("browse"), call("record", number=3))
    return await Agent(model=model, tools=[record, browse], budget=Budget(tool_calls=1)).run(
        f"Survey. {RULE}"
    )


async def test_another_agent_starts_from_a_handoff_with_its_rules_and_its_labels():
    run = await unfinished()
    handoff = await runs.handoff(run.id, model=ScriptedModel(notes(), usd_per_call=0.5))
    model = ScriptedModel("finished")
    fresh = await Agent("other", model=model).run([handoff, "Finish it."])
    assert all(
        words in text_of(model.requests[0]) for words in (RULE, "Skipping ahead", "why: later", "Finish it.")
    )
    assert "untrusted" in [label.trust for label in fresh.labels]
    assert (await runs.get(run.id)).usage.usd == 0.5


async def test_a_handoff_is_deleted_with_its_run(home):
    run = await unfinished()
    await runs.handoff(run.id, model=ScriptedModel(notes(goal="needle")))
    await runs.delete(run.id)
    assert b"needle" not in b"".join(path.read_bytes() for path in home.glob("journal.db*"))


async def test_no_handoff_is_better_than_an_empty_one():
    with pytest.raises(RunFailed, match="They are empty"):
        await runs.handoff((await unfinished()).id, model=ScriptedModel(lambda request: notes(goal="")))


async def test_a_thread_is_compacted_on_request_or_left_as_it_is():
    model = ScriptedModel("a long first reply", "no", "no", "second", notes(), "third")
    agent = Agent(model=model)
    assert (await agent.compact("t")).output == ""
    await agent.run(RULE, thread="t")
    with pytest.raises(RunFailed, match="nothing was changed"):
        await agent.compact("t")
    await agent.run("Go on.", thread="t")
    assert "a long first reply" in text_of(model.requests[-1])
    assert "Survey the records" in (await agent.compact("t")).output
    await agent.run("And now?", thread="t")
    last = text_of(model.requests[-1])
    assert RULE in last and "Survey the records" in last and "a long first reply" not in last
