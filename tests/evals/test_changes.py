"""An interrupted eval keeps only the trials that are still of the agent as it is."""

import asyncio
import sys
from types import ModuleType

import pytest

from kajitori import Agent, Knowledge, ModelError, evals
from kajitori.testing import ScriptedModel
from tests.evals.kit import saying
from tests.helpers import until

pytestmark = pytest.mark.filterwarnings("ignore:Going on", "ignore:Starting anew")
CASES = [{"input": word, "expected": "new"} for word in ("one", "two")]


async def interrupt(first, use=(), **options):
    async def hang(request):
        await asyncio.sleep(60)

    model = ScriptedModel(first, hang)
    task = asyncio.create_task(evals.evaluate(CASES, Agent(model=model, use=use), **options))
    await until(lambda: len(model.requests) == 2)
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.slow
@pytest.mark.parametrize("change", [None, "module", "document", "deletion", "knowledge", "deps"])
async def test_a_change_beyond_the_agents_file_starts_anew(tmp_path, monkeypatch, change):
    (tmp_path / "docs").mkdir()
    files = {"module": "prices.py", "document": "docs/a.md", "deletion": "docs/b.md", "knowledge": "faq.md"}
    for name in files.values():
        (tmp_path / name).write_text("# Old", encoding="utf-8")
    module = ModuleType("prices")
    module.__file__ = str(tmp_path / "prices.py")
    monkeypatch.setitem(sys.modules, "prices", module)
    knowledge = Knowledge(embeddings="none")
    await knowledge.add(tmp_path / "faq.md")
    await interrupt("old", [knowledge], folder=tmp_path / "docs", deps=1)

    if change == "deletion":
        (tmp_path / files[change]).unlink()
    elif change in files:
        (tmp_path / files[change]).write_text("# Newer", encoding="utf-8")
    await knowledge.add(tmp_path / "faq.md")
    agent = Agent(model=saying("new"), use=[knowledge])
    result = await evals.evaluate(CASES, agent, folder=tmp_path / "docs", deps=2 if change == "deps" else 1)
    assert [trial.output for trial in result.trials] == ["new" if change else "old", "new"]


async def test_a_trial_that_could_not_reach_its_model_is_tried_again():
    await interrupt(ModelError("The key is wrong."))
    with pytest.warns(UserWarning, match="Going on"):
        evals.assert_passes(await evals.evaluate(CASES, Agent(model=saying("new"))))
