"""What the user must be told of an eval whose figures could mislead."""

from __future__ import annotations

import os
from collections.abc import Sequence
from fnmatch import filter as matching

from kajitori.control.packet.problems import nearest
from kajitori.core.errors import UsageError
from kajitori.evals.cases import Case
from kajitori.evals.judging import Judge
from kajitori.evals.results import Result
from kajitori.evals.variants import Variant
from kajitori.models.local import LocalModel


def of_judge(result: Result) -> str | None:
    if (result.judge or "").partition("?")[0].partition("/")[0] != "local":
        return None
    return (
        f"The judge is {result.judge}, and a small local model's verdicts are often wrong. "
        "For scores that matter, name a stronger one with --judge, or judge= in Python."
    )


def refuse_weak_judge(judge: Judge, cases: Sequence[Case], variants: Sequence[Variant]) -> None:
    """For a judge that nobody has named, which is the local model only for want of another."""
    if judge.name.partition("/")[0] != "local" or os.environ.get("KAJITORI_MODEL", "").strip():
        return
    models = [model for variant in variants for model in variant.models[:1]]
    if (
        models
        and not any(isinstance(each, LocalModel) for each in models)
        and any(c.needs_judge for c in cases)
    ):
        raise UsageError(
            "These cases need a judge, and the small local model's verdicts are often wrong. "
            "Name one with --judge, or judge= in Python. To use the local model all the same: --judge local"
        )


def of_tools(cases: Sequence[Case], variants: Sequence[Variant]) -> list[str]:
    """A misspelt forbidden tool is never called. It is no error, since a capability may bring that tool."""
    known = [tool.name for variant in variants for tool in getattr(variant.program, "tools", ())]
    places = {call.name: case.place for case in reversed(cases) for call in case.forbidden_tools}
    return [
        f"{place}: forbidden_tools has {name}, which is none of the agent's own tools. Did you mean {close}?"
        for name, place in places.items()
        if not matching(known, name) and (close := nearest(name, known, 0.8))
    ]
