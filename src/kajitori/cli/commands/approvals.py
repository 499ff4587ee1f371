"""`kajitori approvals` lists and answers the runs that wait for a person."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import kajitori
from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.events import APPROVALS, Decision, Pause, creation
from kajitori.core.text import mend
from kajitori.terminal.console import inert, say, show, show_json
from kajitori.terminal.flags import Parser, add_command
from kajitori.terminal.progress import Progress, report, ways_to_attend

if TYPE_CHECKING:
    from kajitori.journal.journal import Journal
    from kajitori.runtime.run import Run


def configure(parser: Parser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    listing = add_command(commands, "list", list_, "list what waits, oldest first")
    listing.add_argument("--user", help="only this user's")
    approve_parser = add_command(commands, "approve", approve, "let a call run, and resume its run")
    approve_parser.add_argument(
        "--set", action="append", default=[], metavar="NAME=VALUE", help="change an argument; may be repeated"
    )
    for command in (
        approve_parser,
        add_command(commands, "reject", reject, "refuse a call, and resume its run"),
    ):
        command.add_argument(
            "approval", metavar="ID", help="the approval's id, or its run's if that has only one"
        )
        command.add_argument("--reason", default="", help="why; the model is told that of a rejection")
        command.add_argument("--by", default="", metavar="NAME", help="who decides (default: your login)")
        command.add_argument("--no-resume", action="store_true", help="only record the answer")


async def list_(arguments: Namespace) -> int:
    from kajitori.journal.vault import Vault
    from kajitori.terminal.asking import question

    waiting = await kajitori.runs.approvals(user=arguments.user)
    if arguments.json:
        values = [await Vault().values_in(run.user, [each.reason, each.arguments]) for run, each in waiting]
        show_json(
            [{**_data(*each), "placeholders": real} for each, real in zip(waiting, values, strict=True)]
        )
    elif not waiting:
        say("Nothing waits for approval.")
    else:
        for run, pause in waiting:
            heading = f"{pause.id}  run {run.id} of {run.name}, for {run.user}"
            show(inert("\n".join([heading, *await question(pause, run.user), ""])))
    return 0


async def approve(arguments: Namespace) -> int:
    changes = dict(map(_assignment, arguments.set))
    return await _answer(arguments, Decision("edit" if changes else "approve", arguments=changes or None))


async def reject(arguments: Namespace) -> int:
    return await _answer(arguments, Decision("reject"))


async def _answer(arguments: Namespace, decision: Decision) -> int:
    from kajitori.cli.programs import program_of
    from kajitori.journal import following
    from kajitori.terminal.asking import json_or_text

    runtime = kajitori.current_runtime()
    journal = runtime.journal
    run, pause = await _find(journal, arguments.approval)
    if changes := decision.arguments:
        changes = {
            name: text if isinstance(pause.arguments.get(name, ""), str) else json_or_text(text)
            for name, text in changes.items()
        }
    signed = replace(decision, pause=pause.id, note=arguments.reason, by=arguments.by, arguments=changes)
    is_in_fleet = await journal.in_fleet(run.id)
    heard = await following.heard_so_far(journal, run.id) if is_in_fleet else {}
    if not await kajitori.runs.decide(run.id, signed):
        raise KajitoriError(f"Someone has just answered {pause.id}, and the first answer stands.")
    row, created = await journal.row(run.id), creation(await journal.events(run.id, upto=1))
    if is_in_fleet:  # the answer has woken it
        is_resumable, advice = True, f"The workers go on with the run. {ways_to_attend(run.id)}"
    elif created.get("entry") and not (created.get("deps") or row.imported or created.get("imported")):
        is_resumable, advice = True, f"To go on: kajitori runs resume {run.id}"
    else:
        is_resumable, advice = False, f'To go on: agent.resume("{run.id}") in its own program'
    if arguments.no_resume or not is_resumable:
        if arguments.json:
            show_json({**_data(run, pause), "decision": signed.choice})
        say(f"Recorded. {advice}")
        return 0
    say("Recorded. The run goes on.")
    progress = Progress(quiet=False, as_json=arguments.json)

    async def at_rest() -> Run[Any]:
        if not is_in_fleet:
            return await runtime.resume(await program_of(row, None, None), run.id, on_event=progress)
        progress.run_id = run.id
        await following.follow(journal, run.id, progress, heard)
        return await kajitori.runs.get(run.id)

    return await report(progress, at_rest())


async def _find(journal: Journal, given: str) -> tuple[Run[Any], Pause]:

    waiting = [
        (run, pause)
        for run in [await kajitori.runs.get(run_id) for run_id in await _paused_near(journal, given)]
        for pause in run.pauses
        if pause.kind in APPROVALS and not await journal.answered(pause.id)
    ]
    exact = [(run, pause) for run, pause in waiting if given in (pause.id, run.id)]
    found = exact or [
        (run, pause)
        for run, pause in waiting
        if given and any(id.startswith(given) for id in (pause.id, run.id))
    ]
    if len(found) == 1:
        return found[0]
    if found:
        listing = "".join(f"\n  {pause.id}: {pause.reason}" for _, pause in found)
        raise UsageError(f"{given} could mean {len(found)} approvals. Say which:{listing}")
    if await journal.answered(given):
        raise KajitoriError(f"{given} has been answered already, and the first answer stands.")
    raise UsageError(f"No approval {given!r} is waiting. `kajitori approvals list` shows those that are.")


async def _paused_near(journal: Journal, given: str) -> list[str]:
    """Returns the paused runs that `given` could mean, so that thousands of others need not be loaded."""
    query = """
        SELECT id FROM runs WHERE status = 'paused' AND parent IS NULL AND NOT erased AND (
            (id >= ?1 AND id < ?2) OR EXISTS (
                SELECT 1 FROM events WHERE events.id > runs.n << 32 AND events.id < (runs.n + 1) << 32
                    AND kind = 'run.paused' AND instr(payload, ?3) > 0
            )
        ) ORDER BY n
    """
    start = mend(given)
    values = (start, f"{start}~", f'"{start}'.encode())
    return await journal.database.submit(lambda db: [run_id for (run_id,) in db.execute(query, values)])


def _data(run: Run[Any], pause: Pause) -> dict[str, Any]:
    extra = {"run": run.id, "agent": run.name, "user": run.user, "expired": pause.has_expired}
    return {**asdict(pause), "choices": list(pause.choices), **extra}


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise UsageError(f"--set takes NAME=VALUE, such as --set to=sato@example.com; got {text!r:.80}.")
    return name, value
