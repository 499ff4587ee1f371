"""`kajitori slack`."""

from __future__ import annotations

import logging
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from kajitori.channels.slack import Slack, manifest
from kajitori.channels.slack.api import library_log, log
from kajitori.cli.programs import program_for
from kajitori.cli.progress import Progress
from kajitori.cli.stopping import until_stopped
from kajitori.cli.terminal import say, show_json
from kajitori.cli.working import options_of
from kajitori.core.errors import UsageError
from kajitori.runtime.program import ResumeOptions, Runnable


async def slack(arguments: Namespace) -> int:
    if arguments.manifest:
        if arguments.port is not None and arguments.url is None:
            raise UsageError("For HTTP events, the manifest needs your public address: --url https://...")
        show_json(manifest(arguments.name, arguments.url))
        return 0
    if arguments.url:
        raise UsageError("--url goes with --manifest. To take HTTP events, give --port.")
    agent = program_for(
        arguments.agent, arguments.dir, memory=arguments.memory, public=arguments.public_files
    )
    async with channel_for(agent, arguments, arguments.private) as channel:
        if not (arguments.slack_user or arguments.quiet):
            say(f"Everyone in the workspace may talk to {agent.name}. --slack-user ID narrows that.")
        return await until_stopped(channel.serve(arguments.port, arguments.host))


def channel_for(
    agent: Runnable[Any], arguments: Namespace, private: bool = False, *, also: Iterable[Runnable[Any]] = ()
) -> Slack:
    """From the flags of `add_slack_options` and, where the command has them, `add_running` and `add_language`."""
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
        # The library logs each failed reconnection with a traceback, which tells an operator nothing more.
        say(record.getMessage() if record.name == library_log.name else self.format(record))
