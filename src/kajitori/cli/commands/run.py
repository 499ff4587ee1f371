"""`kajitori run` does one task and prints the answer."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Awaitable

from kajitori.terminal.flags import Parser, add_starting, set_handler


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
    from kajitori.cli.starting import start

    return start(arguments)
