"""The flags of `kajitori mail`."""

import argparse
from typing import Any

from kajitori.cli.flags import EXIT_CODES, Commands, Parser, add_command, add_language, add_running, count
from kajitori.cli.slack_flags import add_slack_options

_EPILOG = f"also: `kajitori mail show FILE` and `kajitori mail login ADDRESS`. {EXIT_CODES}"


def add_mail(commands: "Commands[Parser]") -> None:
    command = add_command(commands, "mail", "mail:mail", "find mail, and draft replies for your approval")
    command.epilog = _EPILOG
    command.add_argument("request", nargs="?", help="what to do; without one, it is a chat")
    command.add_argument(
        "--mailbox",
        metavar="LOCATION",
        help="imaps://you@example.com@host, a Maildir or a folder of .eml files (default: KAJITORI_MAILBOX)",
    )
    command.add_argument(
        "--me", metavar="ADDRESS", help="your address (default: KAJITORI_MAIL_FROM, then the mailbox's)"
    )
    modes = command.add_mutually_exclusive_group()
    modes.add_argument("--list", action="store_true", help="list the newest mail with its handles")
    modes.add_argument(
        "--reply", metavar="HANDLE", help="draft a reply to m12 or latest; the request is what it should say"
    )
    modes.add_argument("--watch", action="store_true", help="draft a reply to each new mail, until Ctrl-C")
    command.add_argument(
        "--drafts-per-hour", type=count, default=20, metavar="N", help="for --watch (default: 20)"
    )
    command.add_argument("--no-send", action="store_true", help="save replies in Drafts even if SMTP is set")
    command.add_argument("--thread", help="continue the conversation of this name")
    command.add_argument("--slack", action="store_true", help="talk and approve in the DMs of --slack-user")
    add_language(command, "that of the request, then KAJITORI_LANG or the locale")
    add_slack_options(command)
    add_running(command)
    _branch(command, {"show": _show(), "login": _login()})


def _show() -> Parser:
    show = Parser(prog="kajitori mail show", description="Print a message as the agent sees it.")
    show.add_argument("file", metavar="FILE", help="an .eml file, or - for stdin")
    show.add_argument("--json", action="store_true", help="print the result as JSON")
    show.set_defaults(handler="mail_account:show")
    return show


def _login() -> Parser:
    login = Parser(prog="kajitori mail login", description="Log in to Gmail with OAuth.")
    login.add_argument("address", metavar="ADDRESS", help="your Gmail address")
    login.add_argument("--client-secrets", metavar="FILE", help="the JSON file of your OAuth desktop client")
    login.add_argument("--no-browser", action="store_true", help="only print the address to visit")
    login.set_defaults(handler="mail_account:login")
    return login


def _branch(command: Parser, branches: dict[str, Parser]) -> None:
    """argparse's own subcommands cannot stand where free text may."""
    command.set_defaults(branches=branches)  # for the manual's reference
    parse = command.parse_known_args

    def choose(args: list[str], namespace: Any = None) -> tuple[argparse.Namespace, list[str]]:
        if args and args[0] in branches:
            return branches[args[0]].parse_known_args(args[1:], namespace)
        return parse(args, namespace)

    command.parse_known_args = choose  # type: ignore[assignment,method-assign]
