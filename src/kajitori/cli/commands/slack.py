"""`kajitori slack` serves an agent in Slack."""

from __future__ import annotations

from argparse import Namespace

from kajitori.core.errors import UsageError
from kajitori.terminal.console import say, show_json
from kajitori.terminal.flags import Parser, add_code, add_language, add_public_files, add_running, set_handler
from kajitori.terminal.slack import add_slack_options, channel_for


def configure(command: Parser) -> None:
    set_handler(command, slack)
    command.description = "Serve an agent in Slack, until Ctrl-C. Start with --manifest."
    add_code(command)
    add_public_files(command)
    command.add_argument("--memory", action="store_true", help="remember each person across threads")
    command.add_argument("--private", action="store_true", help="answer only in DMs; needs --slack-user")
    add_language(command, "that of each message")
    add_slack_options(command)
    setup = command.add_argument_group("creating the app")
    setup.add_argument("--manifest", action="store_true", help="print the Slack app's manifest, and end")
    setup.add_argument("--name", default="kajitori", help="the app's name in it (default: kajitori)")
    setup.add_argument("--url", help="your public https:// address, for HTTP events in place of Socket Mode")
    add_running(command)


async def slack(arguments: Namespace) -> int:
    from kajitori.channels.slack import manifest
    from kajitori.cli.programs import program_for
    from kajitori.terminal.running import until_stopped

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
