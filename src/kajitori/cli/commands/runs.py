"""`kajitori runs` inspects and steers past and live runs."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from itertools import groupby
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, get_args

import kajitori
from kajitori.core import own_files
from kajitori.core.errors import UsageError
from kajitori.core.events import FINAL, Decision, Status, creation
from kajitori.core.text import shorten
from kajitori.terminal import wording
from kajitori.terminal.console import (
    inert,
    piped_input,
    say,
    show,
    show_bytes,
    show_json,
    show_table,
    write_new,
)
from kajitori.terminal.flags import Handler, Parser, add_code, add_command, add_working, count
from kajitori.terminal.progress import Progress, conclude, report, ways_to_attend

if TYPE_CHECKING:
    from kajitori.events import RunCreatedData
    from kajitori.journal.rows import RunRow
    from kajitori.runtime.program import Program
    from kajitori.runtime.rehearsal import Conflict
    from kajitori.runtime.run import Run


_VERBS = {"diverges": "would diverge", "loses_answer": "would lose an answer", "fails": "would fail"}


def configure(parser: Parser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def on_a_run(name: str, handler: Handler, summary: str) -> Parser:
        command = add_command(commands, name, handler, summary)
        command.add_argument("run", metavar="ID", help="a run's id, or enough of its start")
        return command

    listing = add_command(commands, "list", list_runs, "list runs, newest first")
    listing.add_argument("--limit", type=count, default=20, metavar="N", help="how many (default: 20)")
    listing.add_argument("--status", choices=get_args(Status), help="only those with this status")
    listing.add_argument("--user", help="only this user's")
    listing.add_argument("--thread", help="only this thread's")

    show_parser = on_a_run("show", show_run, "show a run, the tree of its steps and its events")
    show_parser.add_argument(
        "--request", type=count, metavar="N", help="print the exact body of model call N, from 1"
    )

    explain_parser = on_a_run("explain", explain, "show what each model call was sent, left out and cost")
    explain_parser.add_argument("--call", type=count, metavar="N", help="list every part of model call N")
    handoff_parser = on_a_run("handoff", handoff, "write a document from which a fresh run can go on")
    handoff_parser.add_argument("--model", action="append", help="who writes it (default: the run's model)")
    handoff_parser.add_argument(
        "--end", action="store_true", help="also cancel the run, so that it is not resumed"
    )

    resume_parser = on_a_run("resume", resume, "go on after a crash, a pause, a failure or a limit")
    choices = ("approve", "reject", "wake", "happened", "retry", "failed", "same")
    resume_parser.add_argument("decision", nargs="?", choices=choices, help="the answer to its pause")
    resume_parser.add_argument("--answer", metavar="TEXT", help="the answer to its question, as text or JSON")
    resume_parser.add_argument("--pause", metavar="ID", help="which pause, if it has several")
    resume_parser.add_argument("--note", default="", help="a reason, which the model is told")
    resume_parser.add_argument("--result", metavar="JSON", help="what a step that happened returned")
    add_working(resume_parser)

    follow_parser = on_a_run("follow", follow, "show a run's progress until it ends or pauses")
    follow_parser.add_argument("-q", "--quiet", action="store_true", help="show only the result")
    on_a_run("cancel", cancel, "end a run for good, in whichever process it is")
    on_a_run("send", send, "say something to a run").add_argument("text", help="what to say")

    undo_parser = on_a_run("undo", undo, "take back what a run changed in its workspace")
    undo_parser.add_argument(
        "--path", action="append", default=[], help="only this, from the workspace's folder; may be repeated"
    )
    undo_parser.add_argument("-n", "--dry-run", action="store_true", help="only show what would change")
    undo_parser.add_argument(
        "--force", action="store_true", help="also where somebody else has changed a file since"
    )
    undo_parser.add_argument("--redo", action="store_true", help="take back the undo")

    add_code(on_a_run("replay", replay, "run the code again on the recorded results"))

    check_parser = add_command(
        commands, "check", check, "see whether new code can resume the unfinished runs"
    )
    check_parser.add_argument(
        "--agent",
        action="append",
        required=True,
        metavar="FILE",
        help="a file or module, or FILE:NAME; may be repeated",
    )

    fork_parser = on_a_run("fork", fork, "branch a run at an event, and run the branch")
    fork_parser.add_argument(
        "--at", type=count, metavar="SEQ", help="the last event kept (default: before the last call)"
    )
    fork_parser.add_argument("--no-run", action="store_true", help="leave the fork queued")
    fork_parser.add_argument(
        "--repeat-effects", action="store_true", help="let it do again the effects after that event"
    )
    add_working(fork_parser)

    export_parser = on_a_run("export", export, "write a run as JSON Lines")
    export_parser.add_argument("-o", "--output", metavar="FILE", help="where (default: stdout)")
    trace_parser = on_a_run("trace", trace, "send a past run to the OTLP receiver")
    trace_parser.add_argument(
        "--content", action="store_true", help="with its messages, arguments and results"
    )
    trace_parser.set_defaults(telemetry=False)  # it reads those settings itself
    importing = add_command(commands, "import", import_, "add an exported run to this journal")
    importing.add_argument("file", metavar="FILE", help="an export, or - for stdin")
    delete_parser = on_a_run("delete", delete, "erase a run's text for good")
    delete_parser.add_argument("--forks", action="store_true", help="and its forks, which share that text")


async def list_runs(arguments: Namespace) -> int:

    found = await kajitori.runs.recent(
        arguments.limit, status=arguments.status, user=arguments.user, thread=arguments.thread
    )
    if arguments.json:
        show_json([await _data(run) for run in found])
    elif not found:
        say("No runs.")
    else:
        rows = [("ID", "STARTED", "NAME", "STATUS", "STEPS", "COST", "INPUT")]
        for run in found:
            asked = wording.describe((await _journal().events(run.id, upto=1))[0])
            started = f"{run.created_at.astimezone():%Y-%m-%d %H:%M}"
            spent = str(run.usage.steps), wording.cost(run.usage.usd)
            rows.append(
                (run.id, started, shorten(run.name, 24), await _status(run), *spent, shorten(asked, 40))
            )
        show_table(rows)
    return 0


async def show_run(arguments: Namespace) -> int:
    from kajitori.cli.inspection import drawn, tree_of
    from kajitori.journal.vault import Vault

    run_id = await _find(arguments)
    if arguments.request is not None:
        show_bytes(await kajitori.runs.request(run_id, arguments.request))
        return 0
    run, events, tampered = (
        await kajitori.runs.get(run_id),
        await kajitori.runs.events(run_id),
        await kajitori.runs.verify(run_id),
    )
    tree = await tree_of(_journal(), run_id)
    if arguments.json:
        details = {"steps": [asdict(node) for node in tree], "events": [asdict(event) for event in events]}
        show_json(await _data(run) | details)
    else:
        show(inert(f"run {run.id} of {run.name}, {await _status(run)}: {wording.spending(run.usage)}\n"))
        if tree:
            show(inert("\n".join([run.name, *drawn(tree), ""])))
        show_table([(str(event.seq), event.kind, event.step, wording.describe(event)) for event in events])
        cause = events[-1].data.get("cause", "")
        ending = wording.advice(run, cause)
        if run.status == "paused":  # nobody can approve a mail to <EMAIL_1>
            ending = [await Vault().reveal(run.user, line) for line in ending]
        if await _is_orphaned(run):
            ending = [f"Its process has gone. To go on: kajitori runs resume {run.id}"]
        elif await _journal().in_fleet(run.id) and await _journal().is_owned(run.id):
            ending = [f"It is with the workers. {ways_to_attend(run.id)}"]
        elif run.status == "completed" and isinstance(run.output, str):
            ending = [run.output]
        if ending:
            show(inert("\n".join(["", *ending])))
    if tampered is not None:
        say(
            f"Event {tampered} is not as it was written: the journal was changed, or its key file was replaced."
        )
    return 0 if tampered is None else 1


async def cancel(arguments: Namespace) -> int:

    run = await kajitori.runs.cancel(await _find(arguments))
    if arguments.json:
        show_json(run.to_data())
    else:
        show(f"Run {run.id} is cancelled." if run.status == "cancelled" else f"Run {run.id} had completed.")
    for pause in run.pauses:
        say("\n".join(wording.question(pause)))
    return 0


async def send(arguments: Namespace) -> int:

    run_id = await _find(arguments)
    await kajitori.runs.send(run_id, arguments.text)
    if arguments.json:
        show_json(await _data(await kajitori.runs.get(run_id)))
    advice = "" if await _journal().is_owned(run_id) else " Resume the run."
    say(f"The model reads it before its next call.{advice}")
    return 0


async def export(arguments: Namespace) -> int:

    write_new(arguments.output, await kajitori.runs.export(await _find(arguments)))
    return 0


async def import_(arguments: Namespace) -> int:
    from kajitori.journal.transfer import MAX_BYTES

    try:
        if arguments.file == "-":
            content = piped_input(MAX_BYTES, needed=True)
        elif Path(arguments.file).stat().st_size > MAX_BYTES:
            raise UsageError(f"An export may be {MAX_BYTES // 10**9} GB at most.")
        else:
            content = own_files.read_bytes(arguments.file)
    except OSError as error:
        raise UsageError(f"Cannot read {arguments.file}: {error.strerror}.") from None
    run = await kajitori.runs.import_(content)
    show_json(run.to_data()) if arguments.json else show(run.id)
    return 0


async def delete(arguments: Namespace) -> int:

    row = await _journal().find(arguments.run, deleted=True)
    erased = await kajitori.runs.delete(row.id, forks=arguments.forks)
    show_json([{"id": run_id} for run_id in erased]) if arguments.json else show("\n".join(erased))
    return 0


def _journal() -> kajitori.Journal:
    return kajitori.current_runtime().journal


async def _find(arguments: Namespace) -> str:
    return (await _journal().find(arguments.run)).id


async def _is_orphaned(run: Run[Any]) -> bool:

    return run.status == "running" and not await _journal().is_owned(run.id)


async def _status(run: Run[Any]) -> str:
    return "running (orphaned)" if await _is_orphaned(run) else run.status


async def _data(run: Run[Any]) -> dict[str, Any]:
    return {**run.to_data(), "orphaned": await _is_orphaned(run)}


async def resume(arguments: Namespace) -> int:
    from kajitori.cli.programs import program_of
    from kajitori.terminal.running import attend, json_flag, options_of

    runtime = kajitori.current_runtime()
    row = await runtime.journal.find(arguments.run)
    progress = Progress(quiet=arguments.quiet, as_json=arguments.json)
    decision = None
    if arguments.answer is not None:
        if arguments.decision or arguments.result:
            raise UsageError("--answer is the whole decision. Leave the other out.")
        decision = Decision("answer", arguments.pause, arguments.note, arguments.answer)
    elif arguments.decision:
        result = None if arguments.result is None else json_flag("--result", arguments.result)
        decision = Decision(arguments.decision, arguments.pause, arguments.note, result)
    elif arguments.pause or arguments.note or arguments.result:
        raise UsageError("--pause, --note and --result go with a decision, such as: resume ID approve.")
    if row.status in FINAL:
        say(f"Run {row.id} is {row.status} already, so nothing was run.")
        (created,) = await runtime.journal.events(row.id, upto=1)
        if str(created.data.get("entry")).startswith("kajitori.apps.") and not (row.imported or row.parent):
            # Our own code is safe to load, and knows how its report is shown.
            return await report(progress, runtime.resume(await program_of(row, None, None), row.id))
        return await report(progress, kajitori.runs.get(row.id))
    is_in_fleet = await runtime.journal.in_fleet(row.id)
    program, options = await _program_to_go_on(row, arguments, is_in_fleet), options_of(arguments, progress)
    await runtime.check_resume(program, row.id, options)
    if is_in_fleet:  # a decision alone would wake the run, before the rest of this command had reached it
        progress.run_id, is_first = row.id, not (decision and await _is_answered(row.id, decision))
    else:
        is_first, decision = not decision or await kajitori.runs.decide(row.id, decision), None
    if not is_first:
        say("That pause had been answered already, and the first answer stands.")
    return await attend(arguments, progress, program, runtime.resume(program, row.id, decision, **options))


async def _is_answered(run_id: str, decision: Decision) -> bool:

    meant = [
        pause for pause in (await kajitori.runs.get(run_id)).pauses if decision.pause in (None, pause.id)
    ]
    return len(meant) == 1 and await _journal().answered(meant[0].id)


async def _program_to_go_on(row: RunRow, arguments: Namespace, is_for_workers: bool) -> Program[Any]:
    """Returns the program that continues a run.

    The code of a fleet run is loaded here only if a flag names it or changes it.
    """
    from kajitori.cli.programs import note_if_here, program_of, why_here
    from kajitori.fleet.dispatcher import RemoteProgram

    if is_for_workers and not (row.parent or arguments.agent or why_here(arguments)):
        return RemoteProgram(row.name)
    program = await program_of(row, arguments.agent, arguments.dir, arguments.on_ask)
    note_if_here(program, arguments)
    return program


async def fork(arguments: Namespace) -> int:
    from kajitori.journal.outbox import fleet_queue
    from kajitori.terminal.running import attend, options_of

    row = await _journal().find(arguments.run)
    how = {"model": arguments.model, "repeat_effects": arguments.repeat_effects}
    if arguments.no_run:
        branch = await kajitori.runs.fork(row.id, arguments.at, **how)
        show_json(branch.to_data()) if arguments.json else show(branch.id)
        return 0
    is_for_workers = bool(fleet_queue()) and await _journal().in_fleet(row.id)
    program, runtime = await _program_to_go_on(row, arguments, is_for_workers), kajitori.current_runtime()
    progress = Progress(quiet=arguments.quiet, as_json=arguments.json)
    options = options_of(arguments, progress)
    runtime.check_start(program, options)
    await runtime.check_fork(program, row.id, options)
    branch = await kajitori.runs.fork(row.id, arguments.at, **how)
    progress.run_id = branch.id
    return await attend(arguments, progress, program, runtime.resume(program, branch.id, **options))


async def replay(arguments: Namespace) -> int:
    from kajitori.cli.programs import program_of

    row = await _journal().find(arguments.run)
    result = await kajitori.current_runtime().replay(
        await program_of(row, arguments.agent, arguments.dir), row.id
    )
    if arguments.json:
        show_json({"id": row.id, "same": result.same, **asdict(result)})
    else:
        show(str(result.difference or f"No difference in the {result.steps} recorded steps."))
    return 0 if result.same else 1


async def handoff(arguments: Namespace) -> int:

    row = await _journal().find(arguments.run)
    progress = Progress(quiet=False, as_json=True)
    document = await kajitori.runs.handoff(row.id, model=arguments.model, on_event=progress)
    progress.clear()
    if arguments.json:
        show_json({"id": row.id, **document.model_dump(mode="json")})
    else:
        show_bytes(document.to_markdown().encode() + b"\n")
    if arguments.end:
        await kajitori.current_runtime().cancel(row.id, reason="It was handed off.")
    return 0


async def follow(arguments: Namespace) -> int:
    """Shows a run's progress. It only reads, and so works on a run in any process."""
    import asyncio

    journal, progress = _journal(), Progress(quiet=arguments.quiet, as_json=arguments.json)
    progress.run_id = run_id = (await journal.find(arguments.run)).id
    try:
        async for event in kajitori.current_runtime().handle(run_id).events():
            progress(event)
    except asyncio.CancelledError:
        say(f"Run {run_id} is left as it is. {ways_to_attend(run_id)}")
        raise
    run = await kajitori.runs.get(run_id)
    if run.status == "running" and not await journal.is_owned(run_id):
        say(f"Its process has gone. To go on: kajitori runs resume {run_id}")
    return await conclude(progress, run)


async def check(arguments: Namespace) -> int:
    from kajitori.cli.programs import programs_in
    from kajitori.runtime.rehearsal import Conflict, unfinished

    programs = {program.name: program for spec in arguments.agent for program in programs_in(spec)}
    whole = {
        _module(spec)
        for spec in arguments.agent
        if not spec.rpartition(":")[2].isidentifier() or ":" not in spec
    }
    journal, checked, others = _journal(), 0, Counter[str]()
    conflicts: list[Conflict] = []
    for row in await unfinished(journal):
        created = creation((await journal.events(row.id, only=["run.created"]))[-1:])
        if row.name in programs:
            conflicts += await _conflicts(row, programs[row.name], created)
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


async def _conflicts(row: RunRow, program: Program[Any], created: RunCreatedData) -> list[Conflict]:
    from kajitori.cli.programs import program_of
    from kajitori.runtime.rehearsal import Conflict

    if any((created.get("options") or {}).values()):  # flags such as --dir gave it more tools
        try:
            program = await program_of(row, program.origin["entry"], None)
        except UsageError as error:
            return [Conflict(row.id, row.name, "fails", "", str(error))]
    return await kajitori.current_runtime().rehearse(program, row.id)


def _module(source: str) -> str:
    """Returns an entry point's module without its folder, since a deploy often has a new one."""
    return PurePath(source).stem if source.endswith(".py") else source.rpartition(".")[2]


async def undo(arguments: Namespace) -> int:

    run_id, is_preview = await _find(arguments), arguments.dry_run
    files = await kajitori.runs.undo(
        run_id, paths=arguments.path, dry_run=is_preview, force=arguments.force, redo=arguments.redo
    )
    skipped = sum(file.action == "skipped" for file in files)
    if arguments.json:
        show_json({"id": run_id, "dry_run": is_preview, "files": [asdict(file) for file in files]})
    else:
        for folder, its_files in groupby(files, lambda file: file.folder):
            lines = [f"  {f.action:<9}{f.path}{f.reason and f': {f.reason}'}" for f in its_files]
            show("\n".join([folder, *lines]))
    if not files:
        say(f"There is nothing to {'redo' if arguments.redo else 'undo'}.")
    elif is_preview:
        say("This was a preview: nothing has changed.")
    elif any(not file.reason for file in files) and not arguments.redo:
        say(f"To take this back: kajitori runs undo {run_id} --redo")
    if skipped and not arguments.force:
        say("Where somebody else has changed a file, --force replaces it all the same, and keeps a copy.")
    return int(bool(skipped))


async def trace(arguments: Namespace) -> int:
    from kajitori import telemetry

    run_id = await _find(arguments)
    sent = await telemetry.export(run_id, content=arguments.content or None)
    if arguments.json:
        show_json({"id": run_id, **sent._asdict()})
    else:
        show(f"Sent {sent.spans} spans of run {run_id} as trace {sent.trace_id}.")
    return 0


async def explain(arguments: Namespace) -> int:
    from kajitori.cli.inspection import chart, overview, parts_of_call

    run_id = await _find(arguments)
    calls = await kajitori.runs.explain(run_id, arguments.call)
    if arguments.call is not None:
        if not 1 <= arguments.call <= len(calls):
            raise UsageError(
                f"Run {run_id} has no call {arguments.call}. It has {len(calls)}, counted from 1."
            )
        calls = [calls[arguments.call - 1]]
    if arguments.json:
        show_json([asdict(call) for call in calls])
    elif not calls:
        say(
            f"Run {run_id} has no conversation of its own. `kajitori runs show` has its cost and its sub-agents."
        )
    else:
        overview(calls)
        show("")
        parts_of_call(calls[0]) if arguments.call else show("\n".join(chart(calls)))
    return 0
