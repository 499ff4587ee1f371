"""Variants, isolation, storage, scoring again, packets and baselines."""

import asyncio
import json
import re
import sys
from datetime import UTC, datetime

import pytest

from kajitori import Agent, ModelError, Recall, UsageError, evals, memory, runs, workflow
from kajitori.evals.case_files import read_cases
from kajitori.evals.tables import remarks, tables, to_csv
from kajitori.models.local import LocalModel
from kajitori.testing import ScriptedModel, call
from tests.evals.kit import judge, look_up, parrot, saying, shown
from tests.helpers import until

CASES = [{"id": f"c{n}", "input": f"word{n}", "expected": f"word{n}"} for n in range(10)]


async def test_variants_are_compared_case_by_case():
    models = [parrot(name="good", usd_per_call=0.02), saying("word0", name="poor", usd_per_call=0.01)]
    result = await evals.evaluate(CASES, models=models, repeats=2, jobs=4)
    (pair,) = result.comparisons
    assert (pair.verdict, pair.worse, pair.quality.value, pair.quality.cases) == ("worse", 9, -0.9, 10)
    assert pair.usd.value == pytest.approx(-0.01) and [len(each.requests) for each in models] == [20, 20]
    assert (await evals.load(result.id[:6])).to_data() == result.to_data()
    assert json.loads(json.dumps(result.to_data()))["trials"][1]["output"] == "word0"


async def test_a_finished_eval_is_not_passed_off_as_a_new_one(home):
    first = await evals.evaluate(CASES, models=[parrot()])
    second = await evals.evaluate(CASES, models=[saying("no")])
    assert (first.figures().passed, second.figures().passed) == (10, 0)
    (home / "evals" / "abc.json").write_text('{"version": 2}', encoding="utf-8")
    assert [each["id"] for each in await evals.history()] == [second.id, first.id]
    with pytest.raises(UsageError, match="Upgrade"):
        await evals.load("abc")


@pytest.mark.filterwarnings("ignore:Going on")
@pytest.mark.parametrize(
    ("instructions", "fresh", "calls"), [("A", False, 7), ("A", True, 10), ("B", False, 10)]
)
async def test_an_interrupted_eval_goes_on_unless_the_agent_has_changed(instructions, fresh, calls):
    async def hang(request):
        await asyncio.sleep(60)

    model = ScriptedModel("word0", "word1", "word2", hang)
    task = asyncio.create_task(evals.evaluate(CASES, Agent(model=model, instructions="A")))
    await until(lambda: len(model.requests) == 4)
    task.cancel()
    await asyncio.wait([task])
    model = parrot()
    result = await evals.evaluate(CASES, Agent(model=model, instructions=instructions), fresh=fresh)
    assert (result.figures().passed, len(model.requests)) == (10, calls)


async def test_no_trial_remembers_another_or_the_user_and_the_user_remembers_none():
    model = saying("Noted.")
    agent = Agent(model=model, use=[Recall(embeddings="none")])
    await agent.run("My locker code is quince.")
    cases = [{"input": f"My locker code is {word}.", "contains": "Noted"} for word in ("mango", "guava")]
    await evals.evaluate(cases, agent, repeats=2)
    assert [len(request.messages) for request in model.requests] == [1] * 5
    await agent.run("My locker code is what?")
    assert "quince" in shown(model) and not re.search("mango|guava", shown(model))


async def test_a_workflow_takes_its_arguments_from_a_file(tmp_path):
    @workflow
    async def add(a: int, b: int) -> int:
        return a + b

    (tmp_path / "c.yaml").write_text("- {input: {a: 1, b: 2}, expected: 3}\n", encoding="utf-8")
    evals.assert_passes(await evals.evaluate(tmp_path / "c.yaml", add))
    with pytest.raises(UsageError, match="case 1: "):
        await evals.evaluate([{"input": {"a": "x", "b": 1}, "expected": 3}], add)


@pytest.mark.parametrize("how", ["delete", "forget"])
async def test_erasing_a_run_leaves_none_of_its_words_in_an_eval(home, how):
    run = await Agent(model=saying("Call Zebulon.")).run("Who is Zebulon?", user="sarah")
    grader = saying(call("final_answer", reason="It names Zebulon.", choice="no"))
    result = await evals.evaluate(
        [{"run": run.id, "expected": "Not Zebulon", "rubric": "Kind."}], judge=grader
    )
    assert "Zebulon" in (await evals.load(result.id)).trials[0].scores[1].why
    assert (await runs.get(run.id)).usage == run.usage
    await (runs.delete(run.id) if how == "delete" else memory.forget("sarah"))
    after = await evals.load(result.id)
    assert (after.trials[0].status, after.trials[0].passed) == ("deleted", False)
    assert "Zebulon" not in json.dumps(after.to_data())
    assert not [path for path in home.rglob("*") if path.is_file() and b"Zebulon" in path.read_bytes()]


async def test_scoring_again_calls_no_model_and_keeps_the_verdicts_that_still_apply():
    model, grader = parrot(), judge(usd_per_call=0.5)
    case = {"id": "a", "input": "Hello", "rubric": "Polite.", "faithful": True}
    first = await evals.evaluate([case], models=[model], judge=grader, repeats=2)
    again = await evals.rescore([{**case, "contains": "Bye"}])
    assert [score.passed for score in again.trials[0].scores] == [False, True, True]
    assert (first.judge_usd, again.judge_usd, again.trials[0].run_id) == (1.0, 0, first.trials[0].run_id)
    assert (await evals.rescore([{**case, "rubric": "Rude."}])).trials[0].passed is None
    assert (len(model.requests), len(grader.requests)) == (2, 2)
    assert (await evals.rescore([{**case, "rubric": "Rude."}], first.id, judge=grader)).trials[0].passed
    with pytest.raises(UsageError, match="no run of this input"):
        await evals.rescore([{**case, "input": "Other"}])


@pytest.mark.parametrize(
    ("name", "before"),
    [
        ("c.yaml", "# 見本\r\ncases:\r\n  - {input: a, contains: a}"),
        ("c.json", '{"cases": [{"input": "a", "contains": "a"}]}'),
        ("c.jsonl", '{"input": "a", "contains": "a"}'),
        ("c.csv", "入力;contains\r\na;a\r\n"),
        *((f"c.{kind}", None) for kind in ("yaml", "json", "jsonl", "csv")),
    ],
)
async def test_a_past_run_becomes_a_case(tmp_path, name, before):
    def agent(order):
        script = [call("look_up", order=order), "月曜: 1.10\nno"] * 2
        return Agent(model=ScriptedModel(*script), tools=[look_up])

    run, path = await agent(1).run("=注文は？"), tmp_path / name
    if before:
        path.write_bytes(before.encode("cp932"))
    await evals.add_case(run.id[:8], path)
    assert len(read_cases(path).cases) == 1 + bool(before)
    assert path.read_bytes().startswith((before or "")[:8].encode("cp932"))
    assert [(await evals.evaluate(path, agent(order))).trials[-1].passed for order in (1, 2)] == [True, False]
    with pytest.raises(UsageError, match="already"):
        await evals.add_case(run.id, path)


async def test_a_file_that_cannot_take_a_case_is_left_alone(tmp_path):
    run, text = await Agent(model=parrot()).run("a"), "cases:\n- {input: b, contains: b}\nname: last\n"
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match="unchanged"):
        await evals.add_case(run.id, tmp_path / "c.yaml")
    assert (tmp_path / "c.yaml").read_text(encoding="utf-8") == text


async def test_packets_are_split_by_their_lint_and_each_works_in_a_copy(tmp_path, home):
    (tmp_path / "a.txt").write_text("old", encoding="utf-8")
    clean = {
        "goal": {"outcome": "Fix a.txt", "done_when": ["It says new"]},
        "scope": {"allowed_paths": ["a.txt"]},
    }
    packets = {
        "clean": clean,
        "warned": {**clean, "constraints": {"must": ["You should maybe be quick"]}},
        "empty": {**clean, "goal": {"outcome": ""}},
    }

    def edit(request):
        last = request.messages[-1]
        if last.role != "tool":
            return call("edit_file", path="a.txt", old="old", new="new")
        return "Failed." if last.parts[0].is_error else "Done."

    cases = [
        {"id": name, "packet": each, "dir": tmp_path, "expected": "Done."} for name, each in packets.items()
    ]
    result = await evals.evaluate(cases, models=[ScriptedModel(edit)], repeats=2)
    assert [trial.status for trial in result.trials[:3]] == ["completed", "completed", "refused"]
    assert [[each.rule for each in trial.lint] for trial in result.trials[:3]] == [
        [],
        ["weak-constraints"],
        ["empty-goal"],
    ]
    assert (result.figures().clean.value, result.figures().faulty.value) == (1.0, 0.5)
    assert tables(result)[1][2][1].startswith("50%") and (await evals.load(result.id)).trials[1].lint
    assert (tmp_path / "a.txt").read_text(encoding="utf-8") == "old" and not any(
        (home / "evals/work").iterdir()
    )


@pytest.mark.parametrize(("new", "passed"), [("3000", True), ("4000", False)])
async def test_a_packets_own_check_scores_it(sandbox, request, new, passed):
    model = ScriptedModel(call("edit_file", path="shop/shipping.py", old="5000", new=new), *["Done."] * 5)
    cases = [{"packet": str(request.config.rootpath / "examples/packet/packet.yaml")}]
    assert (await evals.evaluate(cases, models=[model])).trials[0].passed is passed


async def test_what_counts_as_a_regression(tmp_path):
    path = tmp_path / "baseline.json"
    evals.save_baseline(await evals.evaluate(CASES, models=[parrot()]), path)
    words = [case["expected"] for case in CASES]

    async def found(cases, *script, repeats=1):
        result = await evals.evaluate(cases, models=[ScriptedModel(*script, name="other")], repeats=repeats)
        return " ".join(evals.regressions(result, path))

    assert not await found(CASES, *words)
    assert "c9 is in the baseline, and is missing" in await found(CASES[:9], *words)
    assert "c0 passed in the baseline" in await found(CASES, "no", *words[1:])
    assert not await found(CASES, "no", *words[1:], *words, repeats=2)
    assert "fell by 50 points" in await found(CASES, *["no"] * 10, *words, repeats=2)
    both = await evals.evaluate(CASES, models=[parrot(name="a"), parrot(name="b")])
    assert "was not run" in evals.regressions(both, path)[0]


def test_a_failed_assertion_names_the_case_and_the_answer():
    result = evals.evaluate_sync(CASES[:2], Agent(model=saying("word0")))
    evals.assert_passes(result, 0.5)
    with pytest.raises(AssertionError, match=r"(?s)50.0% passed.*FAIL c1.*output: word0.*Expected 'word1'"):
        evals.assert_passes(result)


async def test_an_answer_is_no_formula_in_a_spreadsheet():
    assert to_csv(await evals.evaluate(CASES[:1], models=[saying("=1+1")])).endswith(",'=1+1\r\n")


@pytest.mark.parametrize(
    ("before", "now", "finding"),
    [
        ([10] * 10, [1] + [10] * 9, "c0 fell from 100% to 10%"),
        ([9] * 3, [5] * 3, "fell by 40 points"),
        ([9, 8, 10], [8, 7, 10], None),
    ],
)
def test_more_repeats_make_a_baseline_stricter(tmp_path, before, now, finding):
    def result(passes):
        trials = tuple(
            evals.Trial("agent", f"c{case}", repeat, (evals.Score(repeat <= passed),))
            for case, passed in enumerate(passes)
            for repeat in range(1, 11)
        )
        cases = tuple(f"c{case}" for case in range(len(passes)))
        return evals.Result("0", "cases", datetime.now(UTC), ("agent",), cases, 10, trials)

    evals.save_baseline(result(before), tmp_path / "baseline.json")
    found = " ".join(evals.regressions(result(now), tmp_path / "baseline.json"))
    assert finding in found if finding else not found


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")
def test_a_baseline_is_as_readable_as_the_rest_of_the_project(tmp_path):
    trial = evals.Trial("agent", "c", 1, (evals.Score(True),))
    result = evals.Result("0", "cases", datetime.now(UTC), ("agent",), ("c",), 1, (trial,))
    usual, path = tmp_path / "usual", tmp_path / "baseline.json"
    usual.touch()
    evals.save_baseline(result, path)
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o664)
    evals.save_baseline(result, path)
    assert path.stat().st_mode & 0o777 == 0o664


async def test_an_eval_that_passed_nothing_is_no_baseline(tmp_path):
    with pytest.raises(UsageError, match="No case passed"):
        evals.save_baseline(await evals.evaluate(CASES[:2], models=[saying("no")]), tmp_path / "b.json")


async def test_a_local_judge_is_warned_of_and_loaded_before_any_trial(monkeypatch):
    async def load(self, listener):
        raise ModelError("No weights here.")

    monkeypatch.setattr(LocalModel, "load", load)
    cases, model = [{"input": "Hi", "rubric": "It is polite."}], parrot()
    with pytest.warns(UserWarning, match="often wrong"), pytest.raises(ModelError, match="No weights"):
        await evals.evaluate(cases, models=[model], judge="local")
    assert not model.requests
    with pytest.warns(UserWarning, match="often wrong"):
        result = await evals.evaluate(cases, models=[model], judge=judge(name="local"))
    assert "often wrong" in remarks(await evals.load(result.id))[0]
    assert not remarks(await evals.evaluate(cases, models=[model], judge=judge()))


async def test_the_local_model_does_not_judge_another_unless_it_is_named(monkeypatch):
    monkeypatch.delenv("KAJITORI_MODEL", raising=False)
    with pytest.raises(UsageError, match="--judge local"):
        await evals.evaluate([{"input": "Hi", "rubric": "It is polite"}], Agent(model=ScriptedModel()))
