"""Crashes and resumes a pattern whose result names runs, and so is never twice the same."""

import json

from kajitori import Budget
from kajitori.runtime import entry
from tests.helpers import cli
from tests.patterns.kit import MODEL, killed_and_resumed

WRAPPER = """
import runpy
from kajitori import workflow

pattern = runpy.run_path({file!r})[{name!r}]

@workflow
async def outcome(task: str) -> list[str]:
    result = await pattern(task)
    return [result.ended, result.output]
"""


def killed(monkeypatch, folder, file, name, answer, after):
    wrapper = folder / "wrapper.py"
    wrapper.write_text(WRAPPER.format(file=str(file), name=name), encoding="utf-8")
    return killed_and_resumed(monkeypatch, wrapper, "outcome", "Go.", answer, after=after)


def resumed_by_id(serve, monkeypatch, file, name, answer):
    serve(answer)
    monkeypatch.setenv("KAJITORI_MODEL", MODEL)
    namespace = entry.load_module(str(file))
    run = namespace[name].run_sync("Go.", budget=Budget(steps=1))
    assert run.status == "stopped"
    result = json.loads(cli("runs", "resume", run.id, "--max-steps", 20, "--json").out)["output"]
    return [result["ended"], result["output"]]
