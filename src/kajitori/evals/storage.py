"""This module keeps evals. A file in `evals/` has the ids and figures, and every word stays in the journal.

So whatever erases a run also erases what an eval said about it.
"""

from __future__ import annotations

import contextlib
import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kajitori.core import paths, saving
from kajitori.core.errors import KajitoriError, RunNotFound, UsageError
from kajitori.core.text import dump
from kajitori.core.threads import in_thread
from kajitori.evals.answers import answer_of
from kajitori.evals.judging import Judge
from kajitori.evals.results import Lint, Result, Score, Trial
from kajitori.journal.journal import current_journal

VERSION = 1
_ID = re.compile("[0-9a-f]{1,12}")
_FIGURES = ("variant", "case", "repeat", "run_id", "status", "usd", "seconds", "tokens", "record")


def folder() -> Path:
    return paths.home() / "evals"


def new_id() -> str:
    return secrets.token_hex(4)


async def history(limit: int = 100) -> list[dict[str, Any]]:
    """Returns a summary of each eval, newest first. A file that cannot be read is left out."""

    def summaries() -> list[dict[str, Any]]:
        return [result.summary() for result, _ in stored()[:limit]]

    return await in_thread(summaries)


async def load(id: str) -> Result:
    """Returns a past eval, by any unique start of its id. Raises `UsageError` if there is none."""
    result = await in_thread(find, id)
    trials = [await _with_words(trial, is_suite=result.kind == "suite") for trial in result.trials]
    return replace(result, trials=tuple(trials))


async def keep(name: str, trials: Sequence[Trial], *, judge: Judge | None = None) -> Result:
    """Stores trials that your own code has scored, as a suite does. Those of one `case` count as one unit."""
    if not trials:
        raise UsageError(f"{name} has no trial to keep.")
    kept = tuple([trial if trial.passed else await journalled(trial, whole=True) for trial in trials])
    variants = tuple(dict.fromkeys(trial.variant for trial in trials))
    cases = tuple(dict.fromkeys(trial.case for trial in trials))
    result = Result(new_id(), name, datetime.now(UTC), variants, cases, trials=kept, kind="suite")
    if judge:
        result = replace(result, judge=judge.name, judge_usd=judge.usd)
    await in_thread(save, result)
    return result


def find(id: str) -> Result:
    """Returns an eval without its words."""
    files = sorted(folder().glob(f"{id}*.json")) if _ID.fullmatch(id) else []
    if len(files) != 1:
        problem = "Several evals start" if files else "No eval starts"
        raise UsageError(f"{problem} with {id!r:.40}. To see them: kajitori eval --list")
    return _read(files[0])[0]


def stored() -> list[tuple[Result, str]]:
    """Returns the evals, newest first, each with the key of its plan."""

    def readable() -> Iterator[tuple[Result, str]]:
        for path in folder().glob("*.json"):
            with contextlib.suppress(UsageError):
                yield _read(path)

    return sorted(readable(), key=lambda each: each[0].created_at, reverse=True)


def save(result: Result, plan: str = "") -> None:
    """`plan` is what a later command must match to take an unfinished eval over."""
    data = asdict(replace(result, trials=())) | {"created_at": result.created_at.isoformat()}
    data["trials"] = [
        {
            **{name: getattr(trial, name) for name in _FIGURES},
            "scores": [[score.name, score.passed] for score in trial.scores],
            "lint": trial.lint and [asdict(finding) for finding in trial.lint],
        }
        for trial in result.trials
    ]
    try:
        saving.save(folder() / f"{result.id}.json", dump({"version": VERSION, "plan": plan, **data}))
    except OSError as error:
        raise KajitoriError(f"Cannot save the eval in {folder()}: {error.strerror}.") from None


async def journalled(trial: Trial, *, whole: bool = False) -> Trial:
    """Records the words of its scores as a part of its run, which is deleted with it."""
    if trial.run_id is None:
        return trial
    words = {"why": [score.why for score in trial.scores], "expected": trial.expected}
    if whole:
        words |= {"input": trial.input, "output": trial.output}
    journal = current_journal()
    try:
        user = (await journal.row(trial.run_id)).user
    except RunNotFound:
        return trial
    lease = await journal.create(
        secrets.token_hex(12),
        {
            "name": "scores",
            "user": user,
            "parent": trial.run_id,
            "seed": secrets.token_hex(16),
            "arguments": {},
        },
    )
    assert lease is not None
    try:
        await lease.commit("run.completed", "", {"output": words})
    finally:
        lease.release()
    return replace(trial, record=lease.run_id)


async def _with_words(trial: Trial, *, is_suite: bool) -> Trial:
    if trial.run_id is None:
        return trial
    try:
        if not is_suite:
            answer = await answer_of(trial.run_id)
            trial = replace(trial, input=answer.input, output=answer.output)
        if trial.record:
            words = dict((await current_journal().events(trial.record))[-1].data.get("output", {}))
            scores = zip(trial.scores, words.pop("why"), strict=True)
            trial = replace(trial, scores=tuple(replace(score, why=why) for score, why in scores), **words)
    except RunNotFound:
        return replace(trial, status="deleted")
    return trial


def _read(path: Path) -> tuple[Result, str]:
    try:
        data = json.loads(path.read_bytes())
        if (version := data.pop("version")) == VERSION:
            plan = data.pop("plan")
            data |= {name: tuple(data[name]) for name in ("variants", "cases")}
            data["created_at"] = datetime.fromisoformat(data["created_at"])
            return Result(**{**data, "trials": tuple(map(_trial, data["trials"]))}), plan
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UsageError(f"{path} is damaged. Delete it, and run the eval again.") from None
    raise UsageError(
        f"{path} is of format {version!r:.20}, which this version cannot read. Upgrade kajitori."
    )


def _trial(data: dict[str, Any]) -> Trial:
    scores = tuple(Score(passed, name=name) for name, passed in data["scores"])
    lint = None if data["lint"] is None else tuple(Lint(**finding) for finding in data["lint"])
    return Trial(**{**data, "scores": scores, "lint": lint})
