"""`kajitori chat`: each line is a run on one thread."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import shlex
import sys
from argparse import Namespace
from typing import Any

from kajitori.agent.agent import Agent
from kajitori.agent.run import Run
from kajitori.cli import wording
from kajitori.cli.programs import program_for
from kajitori.cli.progress import Progress
from kajitori.cli.terminal import say
from kajitori.cli.working import outcome, starting_options
from kajitori.core.errors import UsageError
from kajitori.core.events import Decision
from kajitori.core.text import decode

_HELP = "/compact summarises the thread, /new starts another, /exit leaves, Ctrl-C interrupts an answer."


def chat(arguments: Namespace) -> int:
    agent = program_for(arguments.agent, arguments.dir)
    if not isinstance(agent, Agent):
        raise UsageError("A workflow has no conversation. Use `kajitori run`.")
    arguments.thread = arguments.thread or _new_thread()
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
        say(_HELP)
    status = 0
    with asyncio.Runner() as loop:  # one for all turns, so that connections stay open
        while (line := _read("> ")) not in (None, "/exit", "/quit"):
            if line == "/new":
                arguments.thread = _new_thread()
            elif line and line.startswith("/") and line[1:].isalpha() and line != "/compact":
                say(_HELP)
            elif line:
                try:
                    status = _turn(loop, agent, arguments, line)
                except KeyboardInterrupt:
                    continue
                except UsageError as error:
                    say(str(error))
                    status = 2
    say(f"To continue this conversation, add --thread {shlex.quote(arguments.thread)}")
    return status


def _turn(loop: asyncio.Runner, agent: Agent[Any], arguments: Namespace, line: str) -> int:
    progress = Progress(quiet=arguments.quiet, as_json=arguments.json)
    if line == "/compact":
        options = starting_options(arguments, progress)
        compacting = agent.compact(
            arguments.thread, user=arguments.user, model=options.get("model"), on_event=progress
        )
        done = loop.run(outcome(progress, compacting))
        if done.status == "completed" and not done.output:
            say("There is nothing to compact.")
        return progress.finish(done)
    run = loop.run(outcome(progress, agent.run(line, **starting_options(arguments, progress))))
    while run.status == "paused" and sys.stdin.isatty() and (decisions := _ask(run)):
        run = loop.run(outcome(progress, agent.resume(run.id, decisions, on_event=progress)))
    return progress.finish(run)


def _ask(run: Run[Any]) -> list[Decision]:
    decisions = []
    for pause in run.pauses:
        say("\n".join(wording.question(pause)))
        answer = (_read(f"{', '.join(pause.choices)}, or Enter to decide later: ") or "").lower()
        decisions += [Decision(choice, pause.id) for choice in pause.choices if answer == choice]
    return decisions


def _read(prompt: str) -> str | None:
    """None at the end of the input."""
    if not sys.stdin.isatty():
        line = sys.stdin.buffer.readline()
        try:
            return decode(line).strip() if line else None
        except UnicodeError:
            raise UsageError("A line of stdin is neither UTF-8 nor cp932.") from None
    try:
        if sys.stdout.isatty():
            return input(prompt).strip()
        print(prompt, end="", file=sys.stderr, flush=True)
        return input().strip()
    except (EOFError, KeyboardInterrupt):
        say("")
        return None


def _new_thread() -> str:
    return f"chat-{secrets.token_hex(4)}"
