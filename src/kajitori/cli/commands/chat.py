"""`kajitori chat` makes each line a run on one thread."""

from __future__ import annotations

from argparse import Namespace

import kajitori
from kajitori.core.errors import UsageError
from kajitori.terminal.flags import Parser, add_starting, set_handler


def configure(command: Parser) -> None:
    set_handler(command, chat)
    add_starting(command)


def chat(arguments: Namespace) -> int:
    from kajitori.cli.programs import chosen_by, note_if_here
    from kajitori.terminal.running import converse

    agent = chosen_by(arguments)
    if not isinstance(agent, kajitori.Agent):
        raise UsageError("A workflow has no conversation. Use `kajitori run`.")
    note_if_here(agent, arguments)
    return converse(agent, arguments)
