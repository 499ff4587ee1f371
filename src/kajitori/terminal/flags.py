"""This module defines the flags that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Awaitable, Callable

EXIT_CODES = "exit codes: 0 done, 1 failed, 2 bad usage, 3 paused, 4 stopped at a limit"
Parser = argparse.ArgumentParser
Handler = Callable[[argparse.Namespace], int | Awaitable[int]]
Commands = argparse._SubParsersAction  # noqa: SLF001 (argparse has no public name for it)


def add_command(commands: Commands[Parser], name: str, handler: Handler, summary: str) -> Parser:
    """Adds a subcommand, and returns its parser."""
    command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
    set_handler(command, handler)
    return command


def set_handler(command: Parser, handler: Handler) -> None:
    """Names the function that does the command's work and returns its exit code."""
    command.epilog = EXIT_CODES
    command.add_argument("--json", action="store_true", help="print the result as JSON")
    command.set_defaults(handler=handler)


def add_starting(command: Parser) -> None:
    command.add_argument("--thread", help="continue the conversation of this name")
    command.add_argument("--user", help="whose run it is")
    command.add_argument("--mcp", metavar="FILE", help="use the servers of an mcpServers JSON file")
    command.add_argument("--memory", action="store_true", help="remember the user across threads")
    command.add_argument(
        "--knowledge", action="store_true", help="search what `kajitori knowledge add` has indexed"
    )
    command.add_argument(
        "--collection", metavar="NAME", help="the same, in a collection other than the default"
    )
    add_public_files(command)
    add_working(command)


def add_public_files(command: Parser) -> None:
    command.add_argument(
        "--public-files",
        action="store_true",
        help="the files given here are public: their words may go into web searches",
    )


def add_code(command: Parser) -> None:
    command.add_argument("--agent", metavar="FILE.py:NAME", help="your own agent or workflow")
    command.add_argument("--dir", metavar="FOLDER", help="files that the agent may list, search and read")


def add_working(command: Parser) -> None:
    add_code(command)
    command.add_argument(
        "--on-ask",
        choices=("pause", "deny"),
        help="what becomes of a call that needs approval (default: ask at a terminal, else pause)",
    )
    add_running(command)


def add_running(command: Parser) -> None:
    """Adds the flags of any command that runs a model, which `running.options_of` reads."""
    command.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    model = command.add_argument_group("model")
    model.add_argument(
        "--model", action="append", help="such as local or openai/<model>; repeat for fallbacks"
    )
    model.add_argument("--temperature", type=float, metavar="T", help="from 0 to 2")
    model.add_argument(
        "--max-output-tokens", type=count, metavar="N", help="of one reply, with its reasoning"
    )
    model.add_argument(
        "--reasoning-effort", choices=("none", "minimal", "low", "medium", "high"), help="how long to think"
    )
    model.add_argument("--extra-body", metavar="JSON", help="fields to add to each request")
    budget = command.add_argument_group("budget, for the whole run")
    budget.add_argument("--max-steps", type=count, metavar="N", help="model calls (default: 50)")
    budget.add_argument("--max-tool-calls", type=count, metavar="N", help="tool calls")
    budget.add_argument("--max-tokens", type=count, metavar="N", help="tokens, in and out")
    budget.add_argument(
        "--max-usd", type=float, metavar="DOLLARS", help="cost; the models need a known price"
    )
    budget.add_argument("--max-seconds", type=float, metavar="S", help="working time, without pauses")


def add_language(command: Parser, default: str = "KAJITORI_LANG, then the locale") -> None:
    command.add_argument(
        "--lang", choices=("en", "ja"), help=f"the language to write in (default: {default})"
    )


def add_report(command: Parser, *formats: str) -> None:
    """Adds the flags that `console.ReportOutput` reads. The first format is the default."""
    command.add_argument(
        "--format",
        choices=formats,
        type=str.lower,
        help=f"(default: by the name of --output, or {formats[0]})",
    )
    command.add_argument("-o", "--output", metavar="FILE", help="where the report goes (default: stdout)")
    command.set_defaults(formats=formats)


def count(text: str) -> int:
    if not text.isdecimal() or len(text) > 15:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 10^15")
    return int(text)
