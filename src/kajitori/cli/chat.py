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
from kajitori.cli import submitting
from kajitori.cli.approvals import ask_inline
from kajitori.cli.programs import chosen_by
from kajitori.cli.progress import Progress, outcome
from kajitori.cli.terminal import read_line, say
from kajitori.cli.working import starting_options
from kajitori.core.errors import Blocked, UsageError

_HELP = "/compact summarises the thread, /new starts another, /exit leaves, Ctrl-C interrupts an answer."


def chat(arguments: Namespace) -> int:
    agent = chosen_by(arguments)
    if not isinstance(agent, Agent):
        raise UsageError("A workflow has no conversation. Use `kajitori run`.")
    submitting.note_if_here(agent, arguments)
    return converse(agent, arguments)


def converse(agent: Agent[Any], arguments: Namespace) -> int:
    arguments.thread = arguments.thread or _new_thread()
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
        say(_HELP)
    status = 0
    with asyncio.Runner() as loop:  # one for all turns, so that connections stay open
        while (line := read_line("> ")) not in (None, "/exit", "/quit"):
            if line == "/new":
                arguments.thread = _new_thread()
            elif line and line.startswith("/") and line[1:].isalpha() and line != "/compact":
                say(_HELP)
            elif line:
                try:
                    status = _turn(loop, agent, arguments, line)
                except KeyboardInterrupt:
                    continue
                except (UsageError, Blocked) as error:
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
    working = submitting.run_and_follow(
        agent, agent._launch(line), starting_options(arguments, progress), progress
    )
    run = loop.run(outcome(progress, working))
    while run.status == "paused" and sys.stdin.isatty() and (decisions := loop.run(ask_inline(run))):
        run = loop.run(outcome(progress, agent.resume(run.id, decisions, on_event=progress)))
    return progress.finish(run)


def _new_thread() -> str:
    return f"chat-{secrets.token_hex(4)}"
