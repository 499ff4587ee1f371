"""This module runs a program for a command: once, as a chat, or until the process is told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Awaitable, Coroutine
from typing import Any, cast

from kajitori.agent.agent import Agent
from kajitori.core.errors import Blocked, UsageError
from kajitori.core.model import ModelSettings
from kajitori.core.usage import LIMITS, Budget
from kajitori.defaults import current_runtime
from kajitori.runtime.program import Program, ResumeOptions, RunInput, RunOptions
from kajitori.runtime.run import Run
from kajitori.terminal.asking import ask_inline
from kajitori.terminal.console import read_line, say
from kajitori.terminal.progress import Progress, conclude, outcome

_HELP = (
    "/compact summarises the thread, /new starts another, /exit leaves, Ctrl-C stops waiting for an answer."
)


async def attend(
    arguments: Namespace, progress: Progress, program: Program[Any], working: Awaitable[Run[Any]]
) -> int:
    """Awaits a run and prints its result. At a terminal, what the run asks is put to the user there and then."""
    run = await outcome(progress, working)
    is_attended = not arguments.on_ask and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()
    while run.status == "paused" and is_attended and (decisions := await ask_inline(run)):
        run = await outcome(progress, current_runtime().resume(program, run.id, decisions, on_event=progress))
    return await conclude(progress, run)


def starting_options(arguments: Namespace, progress: Progress) -> RunOptions:
    who = {"user": arguments.user, "thread": arguments.thread}
    return cast(RunOptions, {**options_of(arguments, progress), **who})


def options_of(arguments: Namespace, progress: Progress) -> ResumeOptions:
    limits = {limit: getattr(arguments, f"max_{limit}") for limit in LIMITS}
    limits = {name: value for name, value in limits.items() if value is not None}
    extra_body = None if arguments.extra_body is None else json_flag("--extra-body", arguments.extra_body)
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


def json_flag(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{flag} takes JSON, in which a string needs its quotes: {error}.") from None


async def run_and_follow(
    program: Program[Any], launch: RunInput, options: RunOptions, progress: Progress
) -> Run[Any]:
    """Starts a run and awaits it.

    A fleet run's id is known from the start, since Ctrl-C may come before its first event.
    """
    if current_runtime().goes_to_workers(program, options):
        progress.await_workers(run_id := options.get("id") or secrets.token_hex(6))
        options = {**options, "id": run_id}
    return await current_runtime().run(program, launch, **options)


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
    working = run_and_follow(agent, agent.input_from(line), starting_options(arguments, progress), progress)
    run = loop.run(outcome(progress, working))
    while run.status == "paused" and sys.stdin.isatty() and (decisions := loop.run(ask_inline(run))):
        run = loop.run(outcome(progress, agent.resume(run.id, decisions, on_event=progress)))
    return progress.finish(run)


def _new_thread() -> str:
    return f"chat-{secrets.token_hex(4)}"


async def until_stopped(*jobs: Coroutine[Any, Any, None]) -> int:
    """Runs jobs until the process is told to stop.

    SIGTERM cancels the jobs and gives exit code 0. Ctrl-C, or an error in one job, cancels them too.
    """
    tasks = [asyncio.create_task(job) for job in jobs]
    with contextlib.suppress(NotImplementedError):  # on Windows
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, tasks[0].cancel)
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in ended:
        if not task.cancelled():
            task.result()
    return 0
