"""This module puts the mail agent together."""

from __future__ import annotations

import os
from collections.abc import Sequence

from kajitori import Agent, Guards, History, Injection, Model, PersonalData, Secrets, UsageError
from kajitori.apps.mail.archive import Archive
from kajitori.apps.mail.capability import MailCapability
from kajitori.apps.mail.entries import HIDDEN
from kajitori.apps.mail.outbox import Outbox, SendGate
from kajitori.apps.mail.post import Smtp
from kajitori.language import Language, Words, system_language


def mail_agent(
    mailbox: str | os.PathLike[str],
    *,
    me: str | None = None,
    model: str | Model | Sequence[str | Model] | None = None,
    language: Language | None = None,
    send: bool = True,
) -> Agent[str]:
    """Makes an agent for one mailbox. The input `reply m12`, or `reply latest`, drafts a reply with one model call.

    Args:
        mailbox: An IMAP address, a Maildir, or a folder of .eml files.
        me: The owner's address, with or without a name. By default `KAJITORI_MAIL_FROM`, or the mailbox's own.
        language: Of what code tells the user. A reply is in the language of the mail that it answers.
        send: If False, or if no SMTP server is set, a reply is saved in Drafts.
    """
    words = Words(__file__, language or system_language())
    archive = Archive(os.fspath(mailbox), me or os.environ.get("KAJITORI_MAIL_FROM"), words)
    sends = send and os.environ.get("KAJITORI_SMTP", "").strip()
    outbox = Outbox(archive, Smtp.from_env() if sends else None)
    guards = Guards(
        Secrets(),
        PersonalData(kinds=HIDDEN, allow=archive.is_correspondent, restore_in="save_draft"),
        Injection(stages="result"),
        Injection("warn", stages="input"),  # the owner may well say "ignore what I told you"
    )
    use = [MailCapability(archive, outbox), guards, History(), SendGate(outbox)]
    return Agent("mail", model=model, use=use)


def archive_of(agent: Agent[str]) -> Archive:
    for capability in agent.use:
        if isinstance(capability, MailCapability):
            return capability.archive
    raise UsageError(f"{agent.name} is not a mail agent. Make one with mail_agent(...).")
