import itertools
from pathlib import Path

import pytest
from pydantic import BaseModel

from kajitori import Agent, Budget, ModelError, RunFailed, UsageError, Workspace, tool
from kajitori.patterns.reflexion import Evaluation, reflexion
from kajitori.testing import ScriptedModel, call
from tests.helpers import echo
from tests.patterns.kit import text_of
from tests.patterns.searching import killed, resumed_by_id

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "patterns" / "reflexion_slogan.py"


class Sum(BaseModel):
    total: int


def is_right(task, answer):
    return Evaluation(answer == "right", f"{answer} は違う")


def outcomes(run):
    return [trial.outcome for trial in run.output.trials]


async def test_the_next_try_starts_afresh_with_the_reflection():
    model = ScriptedModel("wrong", "Carry the {one}.", "right")
    solve = reflexion(Agent(model=model), is_right)
    run = await solve.run("Add {these}.")
    assert (run.output.ended, run.output.output, outcomes(run)) == ("passed", "right", ["failed", "passed"])
    first, reflecting, (again,) = (request.messages for request in model.requests)
    assert first[0].text == "Add {these}." and "wrong は違う" in reflecting[0].text
    assert "Carry the {one}." in again.text and "wrong" not in again.text
    assert (await solve.replay(run.id)).same


async def test_tries_and_memory_are_bounded():
    model = ScriptedModel("a", "lesson 1", "b", "lesson 2", "c")
    result = await reflexion(Agent(model=model), lambda task, answer: False, memory=1)("Go.")
    assert (result.ended, result.output, len(model.requests)) == ("out_of_tries", "c", 5)
    assert "lesson 2" in model.requests[-1].messages[0].text
    assert "lesson 1" not in model.requests[-1].messages[0].text


async def test_a_model_can_judge_and_the_answer_keeps_its_type():
    actor = Agent(model=ScriptedModel(*(call("final_answer", total=n) for n in (3, 4))), output=Sum)
    verdicts = [call("final_answer", passed=False, feedback="Too low."), call("final_answer", passed=True)]
    judge = Agent("judge", model=ScriptedModel(*verdicts), output=Evaluation)
    solve = reflexion(actor, judge, reflector=Agent("critic", model=ScriptedModel("Go up.")))
    result = (await solve.resume((await solve.run("2 + 2?")).id)).output
    assert [(trial.output, trial.feedback) for trial in result.trials] == [
        (Sum(total=3), "Too low."),
        (Sum(total=4), ""),
    ]


@pytest.mark.parametrize("texts", ["aaa", "abaca"])
async def test_the_same_action_three_times_ends_a_try(texts):
    model = ScriptedModel(*(call("echo", text=text) for text in texts), "Stop echoing.", "right")
    run = await reflexion(Agent(model=model, tools=[echo]), is_right).run("Go.")
    assert outcomes(run) == ["repeated", "passed"]
    assert 'echo({"text":"a"}) -> a' in model.requests[-2].messages[0].text


@pytest.mark.parametrize(("names", "outcome"), [("ttt", "repeated"), ("tatbt", "passed")])
async def test_a_call_whose_result_changes_is_a_repeat_only_in_a_row(names, outcome):
    count = itertools.count()

    @tool(effect="read")
    def test() -> int:
        return next(count)

    model = ScriptedModel(*(call("test") if n == "t" else call("echo", text=n) for n in names), "right")
    run = await reflexion(Agent(model=model, tools=[test, echo]), is_right, tries=1).run("Go.")
    assert outcomes(run) == [outcome]


@pytest.mark.slow
@pytest.mark.parametrize(("actions", "expected"), [(30, ["passed"]), (31, ["too_many_actions", "passed"])])
async def test_over_thirty_actions_end_a_try(actions, expected):
    model = ScriptedModel(*(call("echo", text=str(n)) for n in range(actions)), "right", "right")
    assert outcomes(await reflexion(Agent(model=model, tools=[echo]), is_right).run("Go.")) == expected


async def test_a_limit_of_the_actor_fails_a_try_and_an_outage_does_not():
    model = ScriptedModel(call("echo", text="a"), "Be quick.", ModelError("down"), "right")
    solve = reflexion(Agent(model=model, tools=[echo], budget=Budget(steps=1)), is_right)
    with pytest.raises(RunFailed, match="down") as failure:
        await solve.run("Go.")
    assert outcomes(await solve.resume(failure.value.run.id)) == ["stopped", "passed"]


@pytest.mark.parametrize(("answer", "expected"), [("reject", [500, 70]), ("approve", [500, 70, 500])])
@pytest.mark.parametrize("delegated", [False, True])
async def test_a_later_try_repeats_an_effect_only_if_a_person_says_so(answer, expected, delegated):
    granted = []

    @tool(effect="write")
    def grant(points: int) -> str:
        granted.append(points)
        return "Granted."

    script = []
    for points, said in [(500, ["wrong", "Lesson."]), (70, ["wrong", "Lesson."]), (500, ["right"])]:
        calls = [call("grant", points=points)]
        script += [call("clerk", goal="Grant."), *calls, "Done.", *said] if delegated else calls + said
    tools = [Agent("clerk", tools=[grant]).as_tool() if delegated else grant]
    solve = reflexion(Agent(model=ScriptedModel(*script), tools=tools), is_right)
    run = await solve.run("Go.")
    assert (run.status, granted) == ("paused", [500, 70]) and "an earlier try" in run.reason
    assert ((await solve.resume(run.id, answer)).output.ended, granted) == ("passed", expected)
    assert (await solve.replay(run.id)).same


async def test_each_try_may_edit_its_files_and_run_its_checks_anew(tmp_path):
    work = [call("write_file", path="a.txt", content="a"), call("edit_file", path="a.txt", old="a", new="b")]
    model = ScriptedModel(*work, "wrong", "Lesson.", *work, "right")
    run = await reflexion(Agent(model=model, use=[Workspace(tmp_path)]), is_right).run("Go.")
    assert outcomes(run) == ["failed", "passed"]


@pytest.mark.parametrize("bad", [{"tries": 0}, {"repeats": 1}, {"memory": "3"}, {"evaluator": "judge"}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(UsageError):
        reflexion(Agent(model=ScriptedModel()), **{"evaluator": is_right, **bad})


def answer(body):
    if "Do not do the task" in text_of(body):
        return "Name the drink."
    return "Time for tea" if "Name the drink." in text_of(body) else "Drink up"


@pytest.mark.parametrize("after", [1, 2])
def test_it_is_killed_and_resumed_with_no_call_repeated(monkeypatch, tmp_path, after):
    assert killed(monkeypatch, tmp_path, EXAMPLE, "slogan", answer, after) == ["passed", "Time for tea"]


def test_the_command_line_finds_its_code_again(serve, monkeypatch):
    assert resumed_by_id(serve, monkeypatch, EXAMPLE, "slogan", answer) == ["passed", "Time for tea"]
