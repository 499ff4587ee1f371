"""This module defines a message as memory keeps it: its headers, and its text without secrets or personal data."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from kajitori import Guards, Injection, KajitoriError, Label, PersonalData, Secrets
from kajitori.apps.mail.post import Address, Mail
from kajitori.memory import Said

MAIL = Label("mail", trust="untrusted", sensitivity="private")
HIDDEN = ("email", "phone", "card", "my_number", "address")  # not names: a reply has to greet somebody
KIND = {"mail_format": 1}
MAX_CHARACTERS = 4_000
MAX_ADDRESSES = 50
_SCANNED_CHARACTERS = 100_000

_FOR_HEADERS = Guards(Secrets(), Injection())
_FOR_TEXT = Guards(Secrets(), PersonalData("redact", kinds=HIDDEN), Injection())
_FOR_ORDERS = Guards(Injection())


@dataclass(frozen=True, eq=False)
class Entry:
    """An Entry is one message that was read in.

    `number` is its place among all that were read in, which never changes. `head` has no body.
    """

    number: int
    ref: str
    date: datetime
    mailbox: str
    key: str
    identity: str
    """It is the same for every copy of one message."""
    is_mine: bool
    is_sent: bool
    """Whether it is from the sent mail. One that only says it is the owner's may be forged."""
    has_orders: bool
    stored_head: dict[str, Any] = field(repr=False)
    me: str = field(repr=False)

    @classmethod
    def of(cls, number: int, said: Said, me: str) -> Entry:
        names = ("mailbox", "key", "identity", "is_mine", "has_orders")
        fields = {name: said.metadata[name] for name in names}
        fields["is_sent"] = said.metadata.get("is_sent", False)
        return cls(number, said.ref, said.time, **fields, stored_head=said.metadata["head"], me=me)

    @cached_property
    def head(self) -> Mail:
        return Mail.model_validate(self.stored_head)

    @property
    def handle(self) -> str:
        return f"m{self.number}"

    @property
    def sender(self) -> str:
        return self.head.sender.address.lower() if self.head.sender else ""

    @property
    def name(self) -> str:
        """Returns what to call the sender."""
        return (self.head.sender and self.head.sender.name) or self.sender

    @cached_property
    def people(self) -> frozenset[str]:
        """Returns who has seen it, but for the owner. Whoever is only named in Reply-To has not."""
        named = {self.sender, *(each.address.lower() for each in (*self.head.to, *self.head.cc))}
        return frozenset(named - {self.me, ""})

    @property
    def wants_answer(self) -> bool:
        return bool(self.sender) and not (self.is_mine or self.head.automatic)

    @property
    def heading(self) -> str:
        head = self.head
        who = f"to {', '.join(map(str, head.to[:3]))}" if self.is_mine else f"from {head.sender or '?'}"
        kind = f" ({head.automatic})" if head.automatic else ""
        return f"[{self.handle}] {self.date:%Y-%m-%d} {who}{kind}: {head.subject}"


def ref_of(mailbox: str, key: str, revision: str | None) -> str:
    return f"mail/{mailbox}/{key}" + (f"@{revision}" if revision else "")


async def to_said(
    mail: Mail, *, mailbox: str, key: str, revision: str | None, is_sent: bool, me: str
) -> Said:
    sender = mail.sender.address.lower() if mail.sender else ""
    whole = "\n\n".join([str(mail.sender or ""), mail.subject, mail.hidden[:10_000], mail.body])
    (orders,) = await _FOR_ORDERS.check(whole[:_SCANNED_CHARACTERS], stage="result")
    if mail.sender and await _cleaned(_FOR_HEADERS, name := mail.sender.name[:300]) != name:
        # Left in, it would have the guards remove the whole heading, with the handle that the warning needs.
        mail = mail.model_copy(update={"sender": Address("", mail.sender.address)})
    subject = await _cleaned(_FOR_HEADERS, mail.subject[:300])
    head = Mail(
        message_id=mail.message_id,
        in_reply_to=mail.in_reply_to,
        references=(*mail.references[:1], *mail.references[1:][-19:]),
        sender=mail.sender and _short((mail.sender,))[0],
        reply_to=_short(mail.reply_to[:5]),
        to=_short(mail.to),
        cc=_short(mail.cc),
        subject=subject,
        automatic=mail.automatic,
    )
    identity = "\n".join([me, mail.message_id, sender, mail.subject, *mail.body.split()])
    metadata = {
        **KIND,
        "mailbox": mailbox,
        "key": key,
        "identity": hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16],
        # A contact form writes from the owner's address, and names its visitor in Reply-To.
        "is_mine": is_sent or (sender == me and not mail.reply_to),
        "is_sent": is_sent,
        "has_orders": orders.then != "pass",
        "head": head.model_dump(mode="json", exclude_defaults=True),
    }
    text = await _cleaned(_FOR_TEXT, (mail.fresh or mail.body)[: MAX_CHARACTERS + 1_000])
    others = mail.to[:3] if metadata["is_mine"] else (mail.sender,) if mail.sender else ()
    title = f"{subject} ({', '.join(map(str, _short(others)))})"  # so that a search by name finds it
    return Said(
        ref_of(mailbox, key, revision),
        mail.thread[:400],
        sender[:200] or "unknown",
        f"{title}\n{text[:MAX_CHARACTERS]}",
        mail.date or datetime.now(UTC),
        MAIL,
        metadata=metadata,
    )


def body_of(said: Said) -> str:
    return said.text.partition("\n")[2]


def _short(addresses: tuple[Address, ...]) -> tuple[Address, ...]:
    return tuple(Address(each.name[:60], each.address[:254]) for each in addresses[:MAX_ADDRESSES])


async def _cleaned(guards: Guards, text: str) -> str:
    last = (await guards.check(text, stage="result"))[-1]
    if last.failed:
        raise KajitoriError(last.notice)
    return last.text
