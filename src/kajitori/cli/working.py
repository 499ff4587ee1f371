"""The commands that run code: `run`, and `runs resume`, `fork` and `replay`."""

from __future__ import annotations

import functools
import json
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any, cast

from kajitori import runs
from kajitori.agent.agent import Agent
from kajitori.agent.workflow import Workflow
from kajitori.cli import submitting
from kajitori.cli.approvals import ask_inline
from kajitori.cli.programs import chosen_by, program_of
from kajitori.cli.progress import Progress, conclude, outcome, report
from kajitori.cli.terminal import piped_input, say, show, show_bytes, show_json
from kajitori.core import own_files
from kajitori.core.errors import UsageError
from kajitori.core.events import FINAL, Decision
from kajitori.core.labels import file_label
from kajitori.core.messages import Image, Text, image_type
from kajitori.core.model import ModelSettings
from kajitori.core.text import decode
from kajitori.core.tools import Labelled
from kajitori.core.usage import LIMITS, Budget
from kajitori.journal.journal import current_journal
from kajitori.journal.outbox import fleet_queue
from kajitori.journal.rows import RunRow
from kajitori.runtime import commands
from kajitori.runtime.inputs import MAX_INPUT_CHARACTERS, Item, to_message
from kajitori.runtime.program import Launch, ResumeOptions, Runnable, RunOptions
from kajitori.runtime.run import Run

MAX_HANDOFF_BYTES = 1_000_000


def run(arguments: Namespace) -> Awaitable[int]:
    """Not async itself, so that Ctrl-C works while it waits for stdin."""
    progress = Progress(quiet=arguments.quiet, as_json=arguments.json)
    options: RunOptions = {**starting_options(arguments, progress), "id": arguments.id}
    if arguments.packet:
        from kajitori.cli.packet_runs import packet_of, start_or_continue

        packet = packet_of(arguments)
        agent = chosen_by(arguments, packet)
        assert isinstance(agent, Agent)
        _check_place(agent, arguments)
        return _attend(arguments, progress, agent, start_or_continue(agent, packet, options))
    program = chosen_by(arguments)
    _check_place(program, arguments)
    attach = functools.partial(_attached, public=arguments.public_files)
    given: list[Item] = [
        *(attach(text, f"file:{arguments.handoff}") for text in _handoff(arguments.handoff)),
        *_inputs(arguments, attach),
        *(attach(Image.from_file(path), f"file:{path}") for path in arguments.image),
    ]
    launch = launch_of(program, given)
    if arguments.detach:
        return submitting.detach(program, launch, options, arguments)
    return _attend(
        arguments, progress, program, submitting.run_and_follow(program, launch, options, progress)
    )


def _check_place(program: Runnable[Any], arguments: Namespace) -> None:
    if arguments.detach:
        submitting.check_detachable(program, arguments)
    submitting.note_if_here(program, arguments)


def launch_of(program: Runnable[Any], given: list[Item]) -> Launch:
    """A workflow gets the input's text as its first argument, and its run gets the labels."""
    if isinstance(program, Workflow):
        parts = to_message(given).parts if given else ()
        text = "".join(part.text for part in parts if isinstance(part, Text))
        values = [
            *([program._parse(text)] if text else []),
            *(part for part in parts if isinstance(part, Image)),
        ]
        launch = program._launch(tuple(values), {})[0]
        labels = [each.label.to_data() for each in given if isinstance(each, Labelled)]

        async def data(user: str) -> dict[str, Any]:
            return await launch.data(user) | ({"labels": labels} if labels else {})

        return Launch(launch.identity, data)
    assert isinstance(program, Agent)
    if not given:
        raise UsageError('Say what to do, as in: kajitori run "What is in these files?" --dir docs')
    return program._launch(given)


async def resume(arguments: Namespace) -> int:
    row = await current_journal().find(arguments.run)
    progress = Progress(quiet=arguments.quiet, as_json=arguments.json)
    decision = None
    if arguments.answer is not None:
        if arguments.decision or arguments.result:
            raise UsageError("--answer is the whole decision. Leave the other out.")
        decision = Decision("answer", arguments.pause, arguments.note, arguments.answer)
    elif arguments.decision:
        result = None if arguments.result is None else _json("--result", arguments.result)
        decision = Decision(arguments.decision, arguments.pause, arguments.note, result)
    elif arguments.pause or arguments.note or arguments.result:
        raise UsageError("--pause, --note and --result go with a decision, such as: resume ID approve.")
    if row.status in FINAL:
        say(f"Run {row.id} is {row.status} already, so nothing was run.")
        (created,) = await current_journal().events(row.id, upto=1)
        if str(created.data.get("entry")).startswith("kajitori.apps.") and not (row.imported or row.parent):
            # Our own code is safe to load, and knows how its report is shown.
            return await report(progress, (await program_of(row, None, None)).resume(row.id))
        return await report(progress, runs.get(row.id))
    is_in_fleet = await current_journal().in_fleet(row.id)
    program, options = await _program_to_go_on(row, arguments, is_in_fleet), options_of(arguments, progress)
    await program._check_can_resume(current_journal(), row.id, options)
    if is_in_fleet:  # a decision alone would wake the run, before the rest of this command had reached it
        progress.run_id, is_first = row.id, not (decision and await _is_answered(row.id, decision))
    else:
        is_first, decision = not decision or await runs.decide(row.id, decision), None
    if not is_first:
        say("That pause had been answered already, and the first answer stands.")
    return await _attend(arguments, progress, program, program.resume(row.id, decision, **options))


async def _is_answered(run_id: str, decision: Decision) -> bool:
    meant = [pause for pause in (await runs.get(run_id)).pauses if decision.pause in (None, pause.id)]
    return len(meant) == 1 and await current_journal().answered(meant[0].id)


async def _program_to_go_on(row: RunRow, arguments: Namespace, is_for_workers: bool) -> Runnable[Any]:
    """The code of a fleet run is loaded here only if a flag names it or changes it."""
    if is_for_workers and not (row.parent or arguments.agent or submitting.why_here(arguments)):
        return submitting.AtWorkers(row.name)
    program = await program_of(row, arguments.agent, arguments.dir, arguments.on_ask)
    submitting.note_if_here(program, arguments)
    return program


async def fork(arguments: Namespace) -> int:
    row = await current_journal().find(arguments.run)
    if arguments.no_run:
        branch = await runs.fork(
            row.id, arguments.at, model=arguments.model, repeat_effects=arguments.repeat_effects
        )
        show_json(branch.to_data()) if arguments.json else show(branch.id)
        return 0
    program = await _program_to_go_on(
        row, arguments, bool(fleet_queue()) and await current_journal().in_fleet(row.id)
    )
    progress = Progress(quiet=arguments.quiet, as_json=arguments.json)
    options = options_of(arguments, progress)
    program._check(cast(RunOptions, options), None)
    await program._check_is_equipped(current_journal(), row.id, options)
    branch = await runs.fork(
        row.id, arguments.at, model=arguments.model, repeat_effects=arguments.repeat_effects
    )
    progress.run_id = branch.id
    return await _attend(arguments, progress, program, program.resume(branch.id, **options))


async def replay(arguments: Namespace) -> int:
    row = await current_journal().find(arguments.run)
    result = await (await program_of(row, arguments.agent, arguments.dir)).replay(row.id)
    if arguments.json:
        show_json({"id": row.id, "same": result.same, **asdict(result)})
    else:
        show(str(result.difference or f"No difference in the {result.steps} recorded steps."))
    return 0 if result.same else 1


async def handoff(arguments: Namespace) -> int:
    row = await current_journal().find(arguments.run)
    progress = Progress(quiet=False, as_json=True)
    document = await runs.handoff(row.id, model=arguments.model, on_event=progress)
    progress.clear()
    if arguments.json:
        show_json({"id": row.id, **document.model_dump(mode="json")})
    else:
        show_bytes(document.to_markdown().encode() + b"\n")
    if arguments.end:
        await commands.cancel(current_journal(), row.id, "It was handed off.")
    return 0


async def _attend(
    arguments: Namespace, progress: Progress, program: Runnable[Any], working: Awaitable[Run[Any]]
) -> int:
    """At a terminal, what the run asks is put to the user there and then."""
    run = await outcome(progress, working)
    is_attended = not arguments.on_ask and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()
    while run.status == "paused" and is_attended and (decisions := await ask_inline(run)):
        run = await outcome(progress, program.resume(run.id, decisions, on_event=progress))
    return await conclude(progress, run)


def starting_options(arguments: Namespace, progress: Progress) -> RunOptions:
    who = {"user": arguments.user, "thread": arguments.thread}
    return cast(RunOptions, {**options_of(arguments, progress), **who})


def options_of(arguments: Namespace, progress: Progress) -> ResumeOptions:
    limits = {limit: getattr(arguments, f"max_{limit}") for limit in LIMITS}
    limits = {name: value for name, value in limits.items() if value is not None}
    extra_body = None if arguments.extra_body is None else _json("--extra-body", arguments.extra_body)
    if not isinstance(extra_body, dict | None):
        raise UsageError("""--extra-body takes a JSON object, such as '{"seed": 1}'.""")
    settings = ModelSettings(
        arguments.temperature, arguments.max_output_tokens, arguments.reasoning_effort, extra_body
    )
    return {
        "budget": Budget(**limits) if limits else None,
        "settings": settings if settings.to_data() else None,
        "model": arguments.model,
        "on_event": progress,
    }


def _attached(value: str | Image, source: str, *, public: bool) -> Labelled:
    return Labelled(value, file_label(source, public=public))


def _inputs(arguments: Namespace, attach: Callable[[str | Image, str], Labelled]) -> list[Item]:
    """What is piped in beside a task is material, like a file. With no task beside it, it is the task."""
    words = "" if arguments.input == "-" else arguments.input or ""
    piped = piped_input(MAX_INPUT_CHARACTERS * 3, needed=not words)
    if image_type(piped):
        return [words, attach(Image.from_bytes(piped), "stdin")]
    try:
        text = decode(piped).replace("\r\n", "\n").rstrip()
    except UnicodeError:
        raise UsageError(
            "stdin is neither an image nor text in UTF-8, UTF-16 or cp932. For a PDF, use --dir."
        ) from None
    if not words.strip():
        return [text] if text else []
    return [words, attach(text, "stdin")] if text else [words]


def _handoff(path: str | None) -> list[str]:
    if path is None:
        return []
    try:
        with open(path, "rb", opener=own_files.opener) as file:
            content = file.read(MAX_HANDOFF_BYTES + 1)
        text = decode(content) if len(content) <= MAX_HANDOFF_BYTES else ""
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8, UTF-16 or cp932 text.") from None
    if not text.strip():
        raise UsageError(
            f"{path} is empty or over {MAX_HANDOFF_BYTES // 10**6} MB, so it is no handoff document."
        )
    return ["\n".join(text.splitlines())]


def _json(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{flag} takes JSON, in which a string needs its quotes: {error}.") from None
