"""The `runs` commands that need only the journal."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kajitori import runs
from kajitori.cli import terminal, wording
from kajitori.cli.progress import ways_to_attend
from kajitori.cli.terminal import say, show_json, show_table
from kajitori.cli.tree import drawn, tree_of
from kajitori.core import own_files
from kajitori.core.errors import UsageError
from kajitori.core.text import shorten
from kajitori.journal.journal import current_journal
from kajitori.journal.transfer import MAX_BYTES
from kajitori.journal.vault import reveal
from kajitori.runtime.run import Run


async def list_runs(arguments: Namespace) -> int:
    found = await runs.recent(
        arguments.limit, status=arguments.status, user=arguments.user, thread=arguments.thread
    )
    if arguments.json:
        show_json([await _data(run) for run in found])
    elif not found:
        say("No runs.")
    else:
        rows = [("ID", "STARTED", "NAME", "STATUS", "STEPS", "COST", "INPUT")]
        for run in found:
            asked = wording.describe((await current_journal().events(run.id, upto=1))[0])
            started = f"{run.created_at.astimezone():%Y-%m-%d %H:%M}"
            spent = str(run.usage.steps), wording.cost(run.usage.usd)
            rows.append(
                (run.id, started, shorten(run.name, 24), await _status(run), *spent, shorten(asked, 40))
            )
        show_table(rows)
    return 0


async def show(arguments: Namespace) -> int:
    run_id = await _find(arguments)
    if arguments.request is not None:
        terminal.show_bytes(await runs.request(run_id, arguments.request))
        return 0
    run, events, tampered = await runs.get(run_id), await runs.events(run_id), await runs.verify(run_id)
    tree = await tree_of(current_journal(), run_id)
    if arguments.json:
        show_json(
            {
                **await _data(run),
                "steps": [asdict(node) for node in tree],
                "events": [asdict(event) for event in events],
            }
        )
    else:
        terminal.show(
            terminal.inert(
                f"run {run.id} of {run.name}, {await _status(run)}: {wording.spending(run.usage)}\n"
            )
        )
        if tree:
            terminal.show(terminal.inert("\n".join([run.name, *drawn(tree), ""])))
        show_table([(str(event.seq), event.kind, event.step, wording.describe(event)) for event in events])
        cause = events[-1].data.get("cause", "")
        ending = wording.advice(run, cause)
        if run.status == "paused":  # nobody can approve a mail to <EMAIL_1>
            ending = [await reveal(run.user, line) for line in ending]
        if await _is_orphaned(run):
            ending = [f"Its process has gone. To go on: kajitori runs resume {run.id}"]
        elif await current_journal().in_fleet(run.id) and await current_journal().is_owned(run.id):
            ending = [f"It is with the workers. {ways_to_attend(run.id)}"]
        elif run.status == "completed" and isinstance(run.output, str):
            ending = [run.output]
        if ending:
            terminal.show(terminal.inert("\n".join(["", *ending])))
    if tampered is not None:
        say(
            f"Event {tampered} is not as it was written: the journal was changed, or its key file was replaced."
        )
    return 0 if tampered is None else 1


async def cancel(arguments: Namespace) -> int:
    run = await runs.cancel(await _find(arguments))
    if arguments.json:
        show_json(run.to_data())
    else:
        terminal.show(
            f"Run {run.id} is cancelled." if run.status == "cancelled" else f"Run {run.id} had completed."
        )
    for pause in run.pauses:
        say("\n".join(wording.question(pause)))
    return 0


async def send(arguments: Namespace) -> int:
    run_id = await _find(arguments)
    await runs.send(run_id, arguments.text)
    if arguments.json:
        show_json(await _data(await runs.get(run_id)))
    say(
        "The model reads it before its next call."
        + ("" if await current_journal().is_owned(run_id) else " Resume the run.")
    )
    return 0


async def export(arguments: Namespace) -> int:
    terminal.write_new(arguments.output, await runs.export(await _find(arguments)))
    return 0


async def import_(arguments: Namespace) -> int:
    try:
        if arguments.file == "-":
            content = terminal.piped_input(MAX_BYTES, needed=True)
        elif Path(arguments.file).stat().st_size > MAX_BYTES:
            raise UsageError(f"An export may be {MAX_BYTES // 10**9} GB at most.")
        else:
            content = own_files.read_bytes(arguments.file)
    except OSError as error:
        raise UsageError(f"Cannot read {arguments.file}: {error.strerror}.") from None
    run = await runs.import_(content)
    show_json(run.to_data()) if arguments.json else terminal.show(run.id)
    return 0


async def delete(arguments: Namespace) -> int:
    erased = await runs.delete(
        (await current_journal().find(arguments.run, deleted=True)).id, forks=arguments.forks
    )
    show_json([{"id": run_id} for run_id in erased]) if arguments.json else terminal.show("\n".join(erased))
    return 0


async def _find(arguments: Namespace) -> str:
    return (await current_journal().find(arguments.run)).id


async def _is_orphaned(run: Run[Any]) -> bool:
    return run.status == "running" and not await current_journal().is_owned(run.id)


async def _status(run: Run[Any]) -> str:
    return "running (orphaned)" if await _is_orphaned(run) else run.status


async def _data(run: Run[Any]) -> dict[str, Any]:
    return {**run.to_data(), "orphaned": await _is_orphaned(run)}
