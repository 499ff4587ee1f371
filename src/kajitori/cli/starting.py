"""This module starts the run of `kajitori run`: it reads the input, and runs it here or leaves it to the workers."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import kajitori
from kajitori.agent.agent import Agent
from kajitori.cli.programs import chosen_by, launch_of, note_if_here, why_here
from kajitori.core.errors import RunNotFound, UsageError
from kajitori.core.events import FINAL, creation
from kajitori.core.labels import file_label
from kajitori.core.messages import Image, image_type
from kajitori.core.text import decode
from kajitori.core.tools import Labelled
from kajitori.defaults import current_runtime
from kajitori.journal.journal import current_journal
from kajitori.journal.outbox import fleet_queue
from kajitori.runtime.program import (
    MAX_INPUT_CHARACTERS,
    Item,
    Program,
    RunInput,
    RunOptions,
    resume_options_in,
)
from kajitori.runtime.run import Run
from kajitori.terminal.console import piped_input, say, show, show_json
from kajitori.terminal.progress import Progress, ways_to_attend
from kajitori.terminal.running import attend, run_and_follow, starting_options
from kajitori.text import read_text

if TYPE_CHECKING:
    from kajitori.control.enforcement.packet import Packet


MAX_HANDOFF_BYTES = 1_000_000


def start(arguments: Namespace) -> Awaitable[int]:
    """Starts the command. It is not async, so that Ctrl-C works while it waits for stdin."""
    progress = Progress(quiet=arguments.quiet, as_json=arguments.json)
    options: RunOptions = {**starting_options(arguments, progress), "id": arguments.id}
    if arguments.packet:
        packet = _packet_of(arguments)
        agent = chosen_by(arguments, packet)
        assert isinstance(agent, Agent)
        _check_place(agent, arguments)
        return attend(arguments, progress, agent, _start_or_continue(agent, packet, options))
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
        return _detach(program, launch, options, arguments)
    return attend(arguments, progress, program, run_and_follow(program, launch, options, progress))


def _check_place(program: Program[Any], arguments: Namespace) -> None:
    if arguments.detach and not fleet_queue():
        raise UsageError("--detach leaves a run to the workers. Set KAJITORI_DB and TEMPORAL_ADDRESS.")
    if arguments.detach and not current_runtime().goes_to_workers(program):
        why = why_here(arguments) or "they run only your own agents, which --agent names"
        raise UsageError(f"--detach leaves a run to the workers, and {why}.")
    note_if_here(program, arguments)


def _attached(value: str | Image, source: str, *, public: bool) -> Labelled:

    return Labelled(value, file_label(source, public=public))


def _inputs(arguments: Namespace, attach: Callable[[str | Image, str], Labelled]) -> list[Item]:
    """Reads the task and stdin.

    What is piped in beside a task is material, like a file. With no task beside it, it is the task.
    """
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
    if not (text := read_text(path, MAX_HANDOFF_BYTES)).strip():
        raise UsageError(f"{path} is empty, so it is no handoff document.")
    return ["\n".join(text.splitlines())]


def _packet_of(arguments: Namespace) -> Packet:
    from kajitori.control.enforcement.packet import RUN_NOTICES, Packet

    if arguments.input or arguments.handoff or arguments.image:
        raise UsageError("A packet is all that its run is given. Put the rest in it, under goal or evidence.")
    packet = Packet(arguments.packet, arguments.dir or ".", public=arguments.public_files)
    for finding in packet.findings:
        if finding.rule not in RUN_NOTICES:
            say(f"{finding.file}:{finding.line}: {finding.rule}: {finding.message} {finding.fix}")
    return packet


async def _start_or_continue(agent: Agent[Any], packet: Packet, options: RunOptions) -> Run[Any]:
    """Starts a packet's run. A `run_id` that the journal knows continues that run, or reports it if it is over."""
    journal, run_id = current_journal(), options.get("id") or packet.run_id
    try:
        row = await journal.row(run_id) if run_id else None
    except RunNotFound:
        row = None
    if row:
        await journal.outwait_dead_owner(row.id)
    if row is None or await journal.is_owned(row.id):
        options["id"] = run_id
        return await agent.run(packet.goal, **options)
    was = creation(await journal.events(row.id, upto=1)).get("options") or {}
    if not was.get("packet") or row.user != (options.get("user") or row.user):
        raise UsageError(
            f"The id {row.id} belongs to another user's run, or to one with no packet. Choose another."
        )
    if not row.imported and was["dir"] != agent.origin["options"]["dir"]:
        raise UsageError(f"Run {row.id} works in {was['dir']}. Pass that as --dir, or choose another run_id.")
    if row.status in FINAL:
        say(f"Run {row.id} is {row.status} already, so nothing was run. For another run, change the run_id.")
    return await agent.resume(row.id, **resume_options_in(options))


async def _detach(program: Program[Any], launch: RunInput, options: RunOptions, arguments: Namespace) -> int:
    handle = await current_runtime().start(program, launch, **{**options, "on_event": None})
    show_json((await kajitori.runs.get(handle.id)).to_data(), indent=None) if arguments.json else show(
        handle.id
    )
    if not arguments.quiet:
        say(ways_to_attend(handle.id))
    return 0
