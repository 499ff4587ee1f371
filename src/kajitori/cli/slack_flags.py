"""The flags of `kajitori slack`."""

from kajitori.cli.flags import (
    Commands,
    Parser,
    add_command,
    add_language,
    add_public_files,
    add_running,
    count,
)


def add_slack(commands: "Commands[Parser]") -> None:
    command = add_command(commands, "slack", "slack:slack", "serve an agent in Slack")
    command.description = "Serve an agent in Slack, until Ctrl-C. Start with --manifest."
    command.add_argument("--agent", metavar="FILE.py:NAME", help="your own agent or workflow")
    command.add_argument("--dir", metavar="FOLDER", help="files that the agent may list, search and read")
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


def add_slack_options(command: Parser) -> None:
    """The flags that `slack.channel_for` and `Slack.serve` take."""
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
