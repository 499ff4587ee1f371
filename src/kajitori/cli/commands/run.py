"""`kajitori run` does one task and prints the answer."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from kajitori.terminal.flags import Parser, add_starting, set_handler

if TYPE_CHECKING:
    from kajitori.agent.agent import Agent
    from kajitori.control.enforcement.packet import Packet
    from kajitori.core.messages import Image
    from kajitori.core.tools import Labelled
    from kajitori.runtime.program import Item, Program, RunOptions
    from kajitori.runtime.run import Run


MAX_HANDOFF_BYTES = 1_000_000


def configure(command: Parser) -> None:
    set_handler(command, run)
    command.add_argument("input", nargs="?", help="the task; piped stdin is added to it")
    command.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="a picture; may be repeated"
    )
    command.add_argument("--id", help="the run's id; the same id again continues or reports that run")
    command.add_argument("--handoff", metavar="FILE", help="start from a document of `runs handoff`")
    command.add_argument(
        "--packet", metavar="FILE", help="do what a packet says, with the tools that act, in --dir"
    )
    command.add_argument(
        "--detach", action="store_true", help="leave it to the workers, print its id and exit"
    )
    add_starting(command)


def run(arguments: Namespace) -> Awaitable[int]:
    """Starts the command. It is not async, so that Ctrl-C works while it waits for stdin."""
    from kajitori.agent.agent import Agent
    from kajitori.cli.programs import chosen_by, launch_of
    from kajitori.cli.submitting import detach
    from kajitori.core.messages import Image
    from kajitori.terminal.progress import Progress
    from kajitori.terminal.running import attend, run_and_follow, starting_options

    progress = Progress(quiet=arguments.quiet, as_json=arguments.json)
    options: RunOptions = {**starting_options(arguments, progress), "id": arguments.id}
    if arguments.packet:
        packet = packet_of(arguments)
        agent = chosen_by(arguments, packet)
        assert isinstance(agent, Agent)
        _check_place(agent, arguments)
        return attend(arguments, progress, agent, start_or_continue(agent, packet, options))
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
        return detach(program, launch, options, arguments)
    return attend(arguments, progress, program, run_and_follow(program, launch, options, progress))


def _check_place(program: Program[Any], arguments: Namespace) -> None:
    from kajitori.cli.submitting import check_detachable, note_if_here

    if arguments.detach:
        check_detachable(program, arguments)
    note_if_here(program, arguments)


def _attached(value: str | Image, source: str, *, public: bool) -> Labelled:
    from kajitori.core.labels import file_label
    from kajitori.core.tools import Labelled

    return Labelled(value, file_label(source, public=public))


def _inputs(arguments: Namespace, attach: Callable[[str | Image, str], Labelled]) -> list[Item]:
    """Reads the task and stdin.

    What is piped in beside a task is material, like a file. With no task beside it, it is the task.
    """
    from kajitori.core.errors import UsageError
    from kajitori.core.messages import Image, image_type
    from kajitori.core.text import decode
    from kajitori.runtime.program import MAX_INPUT_CHARACTERS
    from kajitori.terminal.console import piped_input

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
    from kajitori.core import own_files
    from kajitori.core.errors import UsageError
    from kajitori.core.text import decode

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


def packet_of(arguments: Namespace) -> Packet:
    from kajitori.control.enforcement.packet import RUN_NOTICES, Packet
    from kajitori.core.errors import UsageError
    from kajitori.terminal.console import say

    if arguments.input or arguments.handoff or arguments.image:
        raise UsageError("A packet is all that its run is given. Put the rest in it, under goal or evidence.")
    packet = Packet(arguments.packet, arguments.dir or ".", public=arguments.public_files)
    for finding in packet.findings:
        if finding.rule not in RUN_NOTICES:
            say(f"{finding.file}:{finding.line}: {finding.rule}: {finding.message} {finding.fix}")
    return packet


async def start_or_continue(agent: Agent[Any], packet: Packet, options: RunOptions) -> Run[Any]:
    """Starts a packet's run. A `run_id` that the journal knows continues that run, or reports it if it is over."""
    from kajitori.core.errors import RunNotFound, UsageError
    from kajitori.core.events import FINAL
    from kajitori.journal.journal import current_journal
    from kajitori.runtime.program import ResumeOptions
    from kajitori.terminal.console import say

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
    created = (await journal.events(row.id, upto=1))[0].data
    was = created.get("options") or {}
    if not was.get("packet") or row.user != (options.get("user") or row.user):
        raise UsageError(
            f"The id {row.id} belongs to another user's run, or to one with no packet. Choose another."
        )
    if not row.imported and was["dir"] != agent.origin["options"]["dir"]:
        raise UsageError(f"Run {row.id} works in {was['dir']}. Pass that as --dir, or choose another run_id.")
    if row.status in FINAL:
        say(f"Run {row.id} is {row.status} already, so nothing was run. For another run, change the run_id.")
    resuming: Any = {
        name: value for name, value in options.items() if name in ResumeOptions.__optional_keys__
    }
    return await agent.resume(row.id, **resuming)
