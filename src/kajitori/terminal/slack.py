"""This module opens the Slack channel that a command's flags describe."""

from __future__ import annotations

import logging
from argparse import Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from kajitori.terminal.console import say
from kajitori.terminal.flags import Parser, count
from kajitori.terminal.progress import Progress

if TYPE_CHECKING:
    from kajitori.channels.slack import Slack
    from kajitori.runtime.program import Program, ResumeOptions


def add_slack_options(command: Parser) -> None:
    """Adds the flags that `slack.channel_for` and `Slack.serve` take."""
    slack = command.add_argument_group("Slack")
    slack.add_argument(
        "--slack-user", action="append", metavar="ID", help="a member who may talk to it; may be repeated"
    )
    slack.add_argument(
        "--approver",
        action="append",
        metavar="ID",
        help="a member who may decide; may be repeated (default: the person who asked)",
    )
    slack.add_argument("--port", type=count, help="take signed HTTP events here (default: Socket Mode)")
    slack.add_argument("--host", default="127.0.0.1", help="the address for --port (default: 127.0.0.1)")


def channel_for(
    agent: Program[Any], arguments: Namespace, private: bool = False, *, also: Iterable[Program[Any]] = ()
) -> Slack:
    """Makes the channel from the flags of `add_slack_options`, and those of `add_running` and `add_language` if any."""
    from kajitori.channels.slack import Slack
    from kajitori.channels.slack.api import log
    from kajitori.terminal.running import options_of

    options: ResumeOptions = {}
    if "max_steps" in arguments:
        options = options_of(arguments, Progress(quiet=True, as_json=False))
    log.handlers, log.propagate = [_ToStderr()], False
    log.setLevel(logging.WARNING if getattr(arguments, "quiet", False) else logging.INFO)
    return Slack(
        agent,
        users=_listed(arguments.slack_user),
        approvers=_listed(arguments.approver),
        private=private,
        language=getattr(arguments, "lang", None),
        also=also,
        model=options.get("model"),
        budget=options.get("budget"),
        settings=options.get("settings"),
    )


def _listed(flags: list[str] | None) -> list[str] | None:
    return [member for flag in flags for member in flag.split(",")] if flags else None


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from kajitori.channels.slack.api import library_log

        # The library logs each failed reconnection with a traceback, which tells an operator nothing more.
        say(record.getMessage() if record.name == library_log.name else self.format(record))
