"""This package reads, writes and sends mail. Its names load on first use, so that sending does not load IMAP."""

from typing import TYPE_CHECKING

from kajitori.core.lazy import exports

if TYPE_CHECKING:
    from kajitori.apps.mail.post.composing import compose, message_id_for, reply_recipients
    from kajitori.apps.mail.post.folders import open_mailbox
    from kajitori.apps.mail.post.mailbox import Mailbox
    from kajitori.apps.mail.post.message import Address, Mail, MailError
    from kajitori.apps.mail.post.parsing import parse
    from kajitori.apps.mail.post.smtp import Smtp

__all__ = [
    "Address",
    "Mail",
    "MailError",
    "Mailbox",
    "Smtp",
    "compose",
    "message_id_for",
    "open_mailbox",
    "parse",
    "reply_recipients",
]

if not TYPE_CHECKING:  # so that a type checker still reports a misspelt name
    __getattr__ = exports(__name__)
