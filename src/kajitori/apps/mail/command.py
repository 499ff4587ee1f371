"""`kajitori mail` serves one request, a chat or a watch, in the terminal or in Slack."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import webbrowser
from argparse import Namespace
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kajitori.core.errors import ToolError, UsageError
from kajitori.core.model import Listener
from kajitori.core.text import shorten
from kajitori.language import Language, Words, language_of, system_language
from kajitori.terminal import wording
from kajitori.terminal.console import inert, piped_input, say, show, show_bytes, show_json, show_table
from kajitori.terminal.flags import EXIT_CODES, Parser, add_language, add_running, count, set_handler
from kajitori.terminal.progress import Progress, outcome
from kajitori.terminal.slack import add_slack_options, channel_for

if TYPE_CHECKING:
    from kajitori import Agent, Pause, Run
    from kajitori.apps.mail.archive import Archive
    from kajitori.apps.mail.post import Mail
    from kajitori.control.gate import OnAsk
    from kajitori.evals.results import Result


_EPILOG = f"also: `kajitori mail show FILE` and `kajitori mail login ADDRESS`. {EXIT_CODES}"
_LISTED = 50
_MARKUP = re.compile(r"[\\`*_~\[\]<>&]")


def configure(command: Parser) -> None:
    set_handler(command, mail)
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
    show.set_defaults(handler=show_mail)
    return show


def _login() -> Parser:
    login_parser = Parser(prog="kajitori mail login", description="Log in to Gmail with OAuth.")
    login_parser.add_argument("address", metavar="ADDRESS", help="your Gmail address")
    login_parser.add_argument(
        "--client-secrets", metavar="FILE", help="the JSON file of your OAuth desktop client"
    )
    login_parser.add_argument("--no-browser", action="store_true", help="only print the address to visit")
    login_parser.set_defaults(handler=login)
    return login_parser


def _branch(command: Parser, branches: dict[str, Parser]) -> None:
    """Adds subcommands by hand, since argparse's own cannot stand where free text may."""
    command.set_defaults(branches=branches)  # for the manual's reference
    parse = command.parse_known_args

    def choose(args: list[str], namespace: Any = None) -> tuple[argparse.Namespace, list[str]]:
        if args and args[0] in branches:
            return branches[args[0]].parse_known_args(args[1:], namespace)
        return parse(args, namespace)

    command.parse_known_args = choose  # type: ignore[assignment,method-assign]


def mail(arguments: Namespace) -> int | Awaitable[int]:
    """Starts the command. It is not async, since a chat has a loop of its own."""
    from kajitori.apps.mail.agent import archive_of
    from kajitori.terminal.running import converse

    _check(arguments)
    request = arguments.request or ""
    language = arguments.lang or (language_of(request) if request else system_language())
    sends = not arguments.no_send and bool(os.environ.get("KAJITORI_SMTP", "").strip())
    agent = recording_agent(arguments.mailbox, arguments.me, language, sends, arguments.model)
    archive = archive_of(agent)
    arguments.user = archive.user
    if archive.is_owner_guessed:
        say(archive.words("guessed", me=archive.me))
    if arguments.list:
        return _list(archive, arguments)
    if arguments.watch or arguments.slack:
        return _serve(agent, archive.words, arguments)
    return _once(agent, archive, arguments) if request or arguments.reply else converse(agent, arguments)


def recorded_agent(options: dict[str, Any], on_ask: OnAsk | None) -> Agent[str]:
    """Returns the agent of a run that another process began."""
    if options["sends"] and not os.environ.get("KAJITORI_SMTP", "").strip():
        raise UsageError(
            "This run sends by SMTP, and KAJITORI_SMTP is not set here. Set it, and then use `kajitori runs resume`."
        )
    agent = recording_agent(options["mailbox"], options["me"], options["language"], options["sends"], None)
    return agent.with_on_ask(on_ask) if on_ask else agent


def recording_agent(
    mailbox: str, me: str | None, language: Language, sends: bool, model: list[str] | None
) -> Agent[str]:
    from kajitori.apps.mail.agent import archive_of, mail_agent

    agent = mail_agent(mailbox, me=me, model=model, language=language, send=sends)
    archive = archive_of(agent)
    options = {"mailbox": archive.location, "me": str(archive.owner), "language": language, "sends": sends}
    return agent.with_origin(entry="mail", options=options)


def _check(arguments: Namespace) -> None:
    arguments.mailbox = arguments.mailbox or os.environ.get("KAJITORI_MAILBOX")
    if not arguments.mailbox:
        raise UsageError(
            "Say where the mail is, with --mailbox or KAJITORI_MAILBOX: "
            "imaps://you@example.com@imap.example.com, a Maildir, or a folder of .eml files."
        )
    if arguments.request is not None and not arguments.request.strip():
        raise UsageError("The request is empty. Leave it out for a chat.")
    if arguments.request and (arguments.list or arguments.watch or arguments.slack):
        raise UsageError("A request does not go with --list, --watch or --slack. Leave one out.")
    if arguments.slack and (arguments.list or arguments.reply):
        raise UsageError("--slack goes alone or with --watch.")
    if arguments.slack and not arguments.slack_user:
        raise UsageError("Say who may reach the mailbox, with --slack-user ID. It is in their Slack profile.")
    if not arguments.slack and (arguments.slack_user or arguments.approver or arguments.port is not None):
        raise UsageError("--slack-user, --approver and --port go with --slack.")


async def _list(archive: Archive, arguments: Namespace) -> int:
    await archive.catch_up(say)
    newest = sorted(archive.here, key=lambda entry: entry.date, reverse=True)[:_LISTED]
    listed, rows = [], []
    for entry in newest:
        kind, subject = "sent" if entry.is_mine else entry.head.automatic or "received", entry.head.subject
        envelope = {"id": entry.handle, "date": entry.date.isoformat(), "from": entry.sender}
        listed.append(
            {**envelope, "to": [to.address for to in entry.head.to], "subject": subject, "kind": kind}
        )
        people = ", ".join(sorted(entry.people)[:2])
        rows.append([entry.handle, f"{entry.date:%Y-%m-%d}", kind, people, shorten(subject, 60)])
    if arguments.json:
        show_json(listed)
    elif rows:
        show_table(rows)
    else:
        say(archive.words("no_mail"))
    return 0


async def _once(agent: Agent[str], archive: Archive, arguments: Namespace) -> int:
    from kajitori.terminal.asking import ask_inline
    from kajitori.terminal.running import starting_options

    progress, request = Progress(quiet=arguments.quiet, as_json=arguments.json), arguments.request or ""
    await archive.catch_up(say)  # so that a wrong password leaves no failed run behind
    if arguments.reply:
        try:
            request = f"reply {archive.answerable(arguments.reply).handle} {request}".strip()
        except ToolError as error:
            raise UsageError(str(error)) from None
    run = await outcome(progress, agent.run(request, **starting_options(arguments, progress)))
    is_attended = sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()
    while run.status == "paused" and is_attended and (decisions := await ask_inline(run)):
        run = await outcome(progress, agent.resume(run.id, decisions, on_event=progress))
    if run.status == "paused" and not (arguments.json or is_attended):
        progress.clear()
        for pause in run.pauses:
            show(inert("\n".join(await _asked(run, pause))))
    return progress.finish(run)


async def _asked(run: Run[Any], pause: Pause) -> list[str]:
    """Words a pause's question. Real values go only to a terminal: a pipe may well end in a log."""
    from kajitori.terminal.asking import question

    return await question(pause, run.user) if sys.stdout.isatty() else wording.question(pause)


async def _serve(agent: Agent[str], words: Words, arguments: Namespace) -> int:
    from kajitori.apps.mail import watch
    from kajitori.terminal.running import options_of, until_stopped

    options = options_of(arguments, Progress(quiet=True, as_json=False))
    agent = agent.replace(
        budget=options["budget"] or agent.budget, settings=options["settings"] or agent.settings
    )

    async def print_draft(run: Run[str], intro: str) -> None:
        if arguments.json:
            return show_json(run.to_data(), indent=None)
        lines = [intro, run.output] if run.status == "completed" else [intro]
        for pause in run.pauses:
            lines += await _asked(run, pause)
            lines += [words("how_to_answer", id=pause.id)] if pause.editable else []
        show(inert("\n".join([*lines, ""])))
        return account(run)

    def account(run: Run[str]) -> None:
        if not arguments.quiet:
            say(f"run {run.id} {run.status}: {wording.spending(run.usage)}")

    if not arguments.slack:
        return await until_stopped(watch(agent, print_draft, per_hour=arguments.drafts_per_hour, tell=say))
    async with channel_for(agent, arguments, private=True) as slack:
        first = arguments.slack_user[0].split(",")[0].strip()

        async def bring(run: Run[str], intro: str) -> None:
            plain = _MARKUP.sub(r"\\\g<0>", intro)  # it quotes a subject, and is read as Markdown
            await slack.bring(run, user=f"slack:{first}", intro=plain)
            account(run)

        jobs = [slack.serve(arguments.port, arguments.host)]
        if arguments.watch:
            jobs.append(watch(agent, bring, per_hour=arguments.drafts_per_hour, tell=say))
        return await until_stopped(*jobs)


async def suite(arguments: Namespace, listener: Listener) -> Result:
    """Runs `kajitori eval --suite mail`."""
    from kajitori.apps.mail.suite import mail_suite

    return await mail_suite()


def show_mail(arguments: Namespace) -> int:
    mail = _read(str(arguments.file))
    if not arguments.json:
        show_bytes((mail.to_text() + ("" if sys.stdout.isatty() else "\n")).encode())
        return 0
    people = {name: [each.address for each in getattr(mail, name)] for name in ("to", "cc", "reply_to")}
    show_json(
        {
            "subject": mail.subject,
            "from": mail.sender.address if mail.sender else None,
            "from_name": mail.sender.name if mail.sender else None,
            **people,
            **mail.model_dump(mode="json", exclude={"subject", "sender", *people}),
            "thread": mail.thread,
        }
    )
    return 0


def _read(name: str) -> Mail:
    from kajitori.apps.mail.post import parse
    from kajitori.apps.mail.post.folders import read_file
    from kajitori.apps.mail.post.parsing import MAX_BYTES

    try:
        path = Path(name).expanduser()
        mail = parse(piped_input(MAX_BYTES, needed=True)) if name == "-" else read_file(path)
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None
    if not (mail.sender or mail.to or mail.subject or mail.date):
        raise UsageError(
            f"{name} is not a mail message: it has no From, To, Subject or Date. "
            "Save the message as .eml; Outlook's .msg cannot be read."
        )
    return mail


def login(arguments: Namespace) -> int:
    from kajitori.apps.mail.post.oauth import log_in

    def visit(url: str) -> None:
        say(f"Open this page in a browser on this machine, and allow access:\n\n{url}\n")
        if not arguments.no_browser:
            with contextlib.suppress(webbrowser.Error):
                webbrowser.open(url)

    address = log_in(arguments.address, arguments.client_secrets, visit)
    say(f"Logged in as {address}. Put these lines in .env:")
    show(f"KAJITORI_MAILBOX=imaps://{address}@imap.gmail.com")
    show(f"KAJITORI_SMTP=smtps://{address}@smtp.gmail.com")
    return 0
