"""This module writes a message, and works out whom a reply goes to."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from datetime import datetime
from email import policy
from email.header import Header
from email.message import EmailMessage
from email.utils import format_datetime, formataddr

from yarl import URL

from kajitori.apps.mail.post.headers import addresses_of, ids_of, one_line
from kajitori.apps.mail.post.message import Address, Mail, MailError
from kajitori.text import mend

MAX_REFERENCES = 20
MAX_SUBJECT_CHARACTERS = 900

Recipients = str | Address | Iterable[str | Address]

_REPLY_PREFIXES = re.compile(r"\A(?:(?:re|ｒｅ|aw|sv|返信)(?:\[\d+\]|\^?\d+)?\s?[:：]\s*)+", re.I)
_ONE_ADDRESS = re.compile(r"[^<>\r\n]*+<[^<>\s]++>|[^@\s]++@[^@\s]++")
_LOCAL = re.compile(r"[\w.!#$%&'*+/=?^`{|}~-]{1,64}", re.ASCII)
_DOMAIN = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63}){0,20}")
# Seven bits pass through every server. Headers are folded here and left alone by the library.
_POLICY = policy.SMTP.clone(cte_type="7bit", refold_source="none")


def reply_recipients(
    mail: Mail, me: str | Address | None, everyone: bool = False
) -> tuple[list[Address], list[Address]]:
    """Returns the To and Cc of a reply. A reply to one's own message goes to those it was sent to."""
    seen = {comparable(each.address) for each in _listed(me or ())}

    def new(addresses: Iterable[Address]) -> list[Address]:
        found = []
        for each in addresses:
            if comparable(each.address) not in seen:
                seen.add(comparable(each.address))
                found.append(each)
        return found

    author = [mail.sender] if mail.sender else []
    is_mine = any(comparable(each.address) in seen for each in author)
    # A contact form writes from the user's own address to it, and names the visitor in Reply-To.
    to = (new(mail.to) if is_mine else []) or new(mail.reply_to) or new(author)
    return to or author, new([*mail.to, *mail.cc]) if everyone else []


def message_id_for(key: str, sender: str | Address) -> str:
    """Returns the same id for the same key, so that a message made twice is known to be one message."""
    address = on_the_wire(_sender(sender).address)
    digest = hashlib.sha256(mend(f"{address.lower()}\n{key}").encode()).hexdigest()
    return f"<{digest[:32]}@{address.rpartition('@')[2]}>"


def compose(
    *,
    sender: str | Address,
    to: Recipients,
    cc: Recipients = (),
    subject: str,
    text: str,
    html: str | None = None,
    answering: Mail | None = None,
    message_id: str,
) -> bytes:
    """Returns a message that is ready to send or save. Raises `MailError` for an address or an id that is not one.

    An address is an `Address`, `ann@example.com` or `Ann <ann@example.com>`. A reply with an empty subject
    takes that of the message it answers.
    """
    if len(ids := ids_of(message_id)) != 1 or ids[0].strip("<>") != message_id.strip("<>"):
        raise MailError(f"{message_id[:100]!r} is not a message id. Make one with message_id_for.")
    subject = one_line(subject)
    if answering:
        subject = "Re: " + _REPLY_PREFIXES.sub("", subject or one_line(answering.subject))
    fields = {
        "From": [_for_header(_sender(sender))],
        "To": _with_commas(to),
        "Cc": _with_commas(cc),
        "Subject": [_encoded(subject.strip()[:MAX_SUBJECT_CHARACTERS], "Subject")],
        "Date": [format_datetime(datetime.now().astimezone())],
        "Message-ID": ids,
        **(_threading(answering) if answering else {}),
    }
    message = EmailMessage(_POLICY)
    for name, lines in fields.items():
        if lines:
            message.set_raw(name, "\r\n ".join(lines))
    message.set_content(mend(text))
    if html is not None:
        message.add_alternative(mend(html), subtype="html")
    return message.as_bytes()


def on_the_wire(address: str) -> str:
    """Returns the address in ASCII, with an international domain in Punycode. Raises `MailError`."""
    local, _, domain = unicodedata.normalize("NFKC", address).strip().rpartition("@")
    try:
        domain = domain.lower() if domain.isascii() else URL.build(host=domain).raw_host or ""
    except ValueError:
        domain = ""
    if local.startswith('"') and local.endswith('"'):
        local = local[1:-1]
    if not _LOCAL.fullmatch(local) or not _DOMAIN.fullmatch(domain) or "=?" in local:
        raise MailError(f"{address[:100]!r} is not a mail address. Write it as name@example.com.")
    # Japanese carriers gave out addresses with doubled or final dots, which are valid only in quotes.
    return f'"{local}"@{domain}' if "" in local.split(".") else f"{local}@{domain}"


def comparable(address: str) -> str:
    """Returns a form that is the same for every spelling of one address."""
    try:
        return on_the_wire(address).lower()
    except MailError:
        return address.lower()


def _listed(recipients: Recipients) -> list[Address]:
    found: list[Address] = []
    for each in [recipients] if isinstance(recipients, str | Address) else recipients:
        if isinstance(each, Address):
            found.append(each)
        elif each.strip():
            # What does not read as addresses is kept whole, to be refused by name.
            text = each.replace("＠", "@").strip()
            pieces = re.split("[,;]", re.sub(r'"(?:[^"\\]|\\.){0,500}+"', "name", text))
            is_list = all(_ONE_ADDRESS.fullmatch(piece.strip()) for piece in pieces if piece.strip())
            found += (addresses_of(text) if is_list else ()) or [Address("", each)]
    return found


def _sender(sender: str | Address) -> Address:
    if len(found := _listed(sender)) != 1:
        raise MailError("A message needs one sender. Write it as name@example.com.")
    return found[0]


def _with_commas(recipients: Recipients) -> list[str]:
    written = [_for_header(each) for each in _listed(recipients)]
    return [f"{each}," for each in written[:-1]] + written[-1:]


def _for_header(address: Address) -> str:
    name, bare = one_line(address.name)[:200], on_the_wire(address.address)
    if not name.isascii() or "=?" in name:
        return f"{_encoded(name, 'From')} <{bare}>"
    return formataddr((name, bare))


def _encoded(text: str, header: str) -> str:
    """Encodes a header's text, also where it looks like an encoded word, which the reader's program would decode."""
    charset = "us-ascii" if text.isascii() and "=?" not in text else "utf-8"
    return Header(text, charset, 76, header).encode(linesep="\r\n")


def _threading(parent: Mail) -> dict[str, list[str]]:
    # An id that was made up for a message without one would mean nothing to anybody else.
    own = [] if parent.message_id.endswith("@kajitori.invalid>") else ids_of(parent.message_id)[:1]
    earlier = ids_of(" ".join(parent.references) or parent.in_reply_to or "")
    chain = list(dict.fromkeys([*earlier, *own]))
    return {"In-Reply-To": own, "References": chain[:1] + chain[1:][1 - MAX_REFERENCES :]}
