import pytest

from kajitori import Agent, Budget, UsageError
from kajitori.patterns import SelfReview, plan_generate_evaluate
from kajitori.testing import ScriptedModel, call
from tests.helpers import events_of

BRIEF = call("final_answer", approach="Rhyme.", criteria=["It rhymes."])


def judged(*met):
    return call("final_answer", **{f"c{n}": {"reason": f"why {n}", "met": m} for n, m in enumerate(met, 1)})


def studio(drafts, *script, **options):
    writer, judge = ScriptedModel(*drafts), ScriptedModel(BRIEF, *script)
    flow = plan_generate_evaluate(
        Agent("writer", model=writer), rubric=["It is short."], model=judge, **options
    )
    return flow, writer, judge


async def test_a_draft_is_revised_until_every_criterion_is_met():
    flow, writer, judge = studio(["one", "two"], judged(True, False), judged(True, True))
    result = (await flow.run("A poem.")).output
    assert (result.answer, result.ended, result.rounds) == ("two", "passed", 2)
    told = writer.requests[1].messages[0].text
    assert "It rhymes. (why 2)" in told and "why 1" not in told and "\none\n" in told
    assert "\none\n" not in judge.requests[2].messages[0].text


async def test_at_the_limit_the_best_draft_is_kept():
    flow, *_ = studio(["one", "two"], judged(True, False), judged(False, False), max_rounds=2)
    result = (await flow.run("A poem.")).output
    assert (result.answer, result.ended, result.rounds) == ("one", "round limit", 2)


async def test_an_evaluator_cannot_pass_over_a_criterion():
    flow, _, judge = studio(["one"], judged(True), judged(True, False), max_rounds=1)
    assert (await flow.run("A poem.")).output.ended == "round limit"
    assert "c2" in judge.requests[2].messages[-1].text


async def test_all_roles_share_one_budget_and_go_on_when_it_is_raised():
    flow, writer, judge = studio(["one", "two"], judged(True, False), judged(True, True))
    run = await flow.run("A poem.", budget=Budget(steps=3))
    assert (run.status, len(writer.requests) + len(judge.requests)) == ("stopped", 3)
    run = await flow.resume(run.id, budget=Budget(steps=5))
    assert (run.output.answer, run.usage.steps) == ("two", 5)


async def test_self_review_sends_an_answer_back_under_its_own_label():
    model = ScriptedModel("one", judged(False), "two", judged(True))
    agent = Agent(model=model, use=[SelfReview(["It is polite."])])
    run = await agent.run("Reply.")
    assert (run.output, run.notes["self_review"]["ended"], run.usage.steps) == ("two", "passed", 4)
    (critique,) = [each for each in await events_of(run.id, "message") if "why 1" in str(each.data)]
    assert critique.data["labels"][0]["source"] == "agent:evaluator"
    assert (await agent.replay(run.id)).difference is None


async def test_self_review_says_when_it_gives_up_and_counts_each_turn_of_a_thread_anew():
    model = ScriptedModel(*["one", judged(False), "two", judged(False)] * 2)
    agent = Agent(model=model, use=[SelfReview(["It is polite."], max_rounds=2)])
    for _ in range(2):
        run = await agent.run("Reply.", thread="t")
        assert (run.output, run.notes["self_review"]["ended"]) == ("two", "round limit")
        assert "It is polite." in (await events_of(run.id, "notice"))[-1].data["text"]


@pytest.mark.parametrize("rubric", ["It is polite.", [], [" "], ["x"] * 51])
def test_a_bad_rubric_is_refused(rubric):
    with pytest.raises(UsageError, match="rubric"):
        SelfReview(rubric)
