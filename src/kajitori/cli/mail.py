"""`kajitori mail`: one request, a chat, or a watch; in the terminal or in Slack."""

from __future__ import annotations

import os
import re
import sys
from argparse import Namespace
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from kajitori import Agent, Pause, Run, ToolError, UsageError
from kajitori.apps.language import Language, language_of, system_language
from kajitori.apps.mail import mail_agent, watch
from kajitori.apps.mail.agent import archive_of
from kajitori.cli import wording
from kajitori.cli.approvals import ask_inline, question
from kajitori.cli.chat import converse
from kajitori.cli.programs import MAIL
from kajitori.cli.progress import Progress, outcome
from kajitori.cli.stopping import until_stopped
from kajitori.cli.terminal import inert, say, show, show_json, show_table
from kajitori.cli.working import options_of, starting_options
from kajitori.core.text import shorten

if TYPE_CHECKING:
    from kajitori.control.gate import OnAsk

_LISTED = 50
_MARKUP = re.compile(r"[\\`*_~\[\]<>&]")


def mail(arguments: Namespace) -> int | Awaitable[int]:
    """Not async itself, since a chat has a loop of its own."""
    _check(arguments)
    request = arguments.request or ""
    language = arguments.lang or (language_of(request) if request else system_language())
    sends = not arguments.no_send and bool(os.environ.get("KAJITORI_SMTP", "").strip())
    agent = _agent(arguments.mailbox, arguments.me, language, sends, arguments.model)
    archive = archive_of(agent)
    arguments.user = archive.user
    if archive.is_owner_guessed:
        say(archive.words("guessed", me=archive.me))
    if arguments.list:
        return _list(agent, arguments)
    if arguments.watch or arguments.slack:
        return _serve(agent, arguments)
    return _once(agent, arguments) if request or arguments.reply else converse(agent, arguments)


def recorded_agent(options: dict[str, Any], on_ask: OnAsk | None) -> Agent[str]:
    """The agent of a run that another process began."""
    if options["sends"] and not os.environ.get("KAJITORI_SMTP", "").strip():
        raise UsageError(
            "This run sends by SMTP, and KAJITORI_SMTP is not set here. Set it, and then use `kajitori runs resume`."
        )
    agent = _agent(options["mailbox"], options["me"], options["language"], options["sends"], None)
    return agent._on_ask(on_ask) if on_ask else agent


def _agent(
    mailbox: str, me: str | None, language: Language, sends: bool, model: list[str] | None
) -> Agent[str]:
    agent = mail_agent(mailbox, me=me, model=model, language=language, send=sends)
    archive = archive_of(agent)
    options = {"mailbox": archive.location, "me": str(archive.owner), "language": language, "sends": sends}
    agent._entry = {"entry": MAIL, "options": options}
    return agent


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


async def _list(agent: Agent[str], arguments: Namespace) -> int:
    archive = archive_of(agent)
    await archive.catch_up(say)
    newest = sorted(archive.here, key=lambda entry: entry.date, reverse=True)[:_LISTED]
    rows = [
        {
            "id": entry.handle,
            "date": entry.date.isoformat(),
            "from": entry.sender,
            "to": [each.address for each in entry.head.to],
            "subject": entry.head.subject,
            "kind": "sent" if entry.is_mine else entry.head.automatic or "received",
        }
        for entry in newest
    ]
    if arguments.json:
        show_json(rows)
    elif not rows:
        say(archive.words("no_mail"))
    else:
        show_table(
            [
                [
                    e.handle,
                    f"{e.date:%Y-%m-%d}",
                    str(row["kind"]),
                    ", ".join(sorted(e.people)[:2]),
                    shorten(e.head.subject, 60),
                ]
                for e, row in zip(newest, rows, strict=True)
            ]
        )
    return 0


async def _once(agent: Agent[str], arguments: Namespace) -> int:
    progress, request = Progress(quiet=arguments.quiet, as_json=arguments.json), arguments.request or ""
    archive = archive_of(agent)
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
    """Real values go only to a terminal: a pipe may well end in a log."""
    return await question(pause, run.user) if sys.stdout.isatty() else wording.question(pause)


async def _serve(agent: Agent[str], arguments: Namespace) -> int:
    options = options_of(arguments, Progress(quiet=True, as_json=False))
    agent.budget, agent.settings = options["budget"] or agent.budget, options["settings"] or agent.settings
    words = archive_of(agent).words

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
    from kajitori.cli.slack import channel_for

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
