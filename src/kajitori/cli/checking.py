"""`kajitori runs check`: whether new code can resume the runs that are unfinished, as a gate for a deploy."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

from kajitori.cli.programs import program_of, programs_in
from kajitori.cli.terminal import inert, say, show, show_json
from kajitori.core.errors import UsageError
from kajitori.journal.journal import Journal, current_journal
from kajitori.journal.rows import RunRow
from kajitori.runtime.program import Runnable
from kajitori.runtime.rehearsal import Conflict, rehearse, unfinished

_VERBS = {"diverges": "would diverge", "loses_answer": "would lose an answer", "fails": "would fail"}


async def check(arguments: Namespace) -> int:
    programs = {program.name: program for spec in arguments.agent for program in programs_in(spec)}
    whole = {
        _module(spec)
        for spec in arguments.agent
        if not spec.rpartition(":")[2].isidentifier() or ":" not in spec
    }
    journal, checked, others = current_journal(), 0, Counter[str]()
    conflicts: list[Conflict] = []
    for row in await unfinished(journal):
        created = (await journal.events(row.id, only=["run.created"]))[-1].data
        if row.name in programs:
            conflicts += await _conflicts(journal, row, programs[row.name], created)
        elif _module(str(created.get("entry")).rpartition(":")[0]) in whole:
            reason = f"The code no longer has an agent or workflow named {row.name!r}."
            conflicts.append(Conflict(row.id, row.name, "fails", "", reason))
        else:
            others[row.name] += 1
            continue
        checked += 1
    if arguments.json:
        show_json([{"id": each.run_id, **asdict(each)} for each in conflicts])
    for each in () if arguments.json else conflicts:
        show(inert(f"Run {each.run_id} of {each.name} {_VERBS[each.kind]}: {each.reason}"))
    unfit = len({each.run_id for each in conflicts})
    say(f"Unfinished runs checked: {checked:,}. Not fitting this code: {unfit:,}.")
    if others:
        say(
            f"Left out, being of other code: {', '.join(f'{name} ({count:,})' for name, count in others.items())}."
        )
    return 1 if conflicts else 0


async def _conflicts(
    journal: Journal, row: RunRow, program: Runnable[Any], created: dict[str, Any]
) -> list[Conflict]:
    if any((created.get("options") or {}).values()):  # flags such as --dir gave it more tools
        try:
            program = await program_of(row, program._entry["entry"], None)
        except UsageError as error:
            return [Conflict(row.id, row.name, "fails", "", str(error))]
    return await rehearse(journal, program, row.id, None)


def _module(source: str) -> str:
    """Without its folder, since a deploy often has a new one."""
    return PurePath(source).stem if source.endswith(".py") else source.rpartition(".")[2]
