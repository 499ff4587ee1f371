"""This module holds the two ways out of the agent: sending, which always waits for a person, and saving in Drafts."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable
from typing import Any

from kajitori import Action, Gate, Label, ToolContext, ToolError, Verdict, tool
from kajitori.apps.mail.archive import Archive
from kajitori.apps.mail.post import MailError, Smtp, compose, message_id_for, parse
from kajitori.apps.mail.post.composing import comparable

MAX_BODY_CHARACTERS = 100_000
MAX_RECIPIENTS = 50
_LABEL = Label("outbox", sensitivity="private")
_PLACEHOLDER = re.compile(r"<EMAIL_(\d{1,9})>")
_STAND_IN = re.compile(r"email_(\d{1,9})@placeholder\.invalid")


class Outbox:
    def __init__(self, archive: Archive, smtp: Smtp | None) -> None:
        self._archive, self._smtp, self._words = archive, smtp, archive.words
        save = tool(label=_LABEL, idempotent=True)(self.save_draft)  # a Message-ID is saved only once
        # No timeout of its own: the client's tell a mail that did not go from one that may have.
        send = tool(
            effect="send", destination="{to}, {cc}", label=_LABEL, timeout=None, reconcile=self._find_sent
        )(self.send_mail)
        self.tools = (send, save) if smtp else (save,)
        """The first is the one that a draft goes to."""

    async def send_mail(
        self, context: ToolContext[Any], to: str, subject: str, body: str, cc: str = "", answers: str = ""
    ) -> str:
        """Send a mail, once the user has approved it.

        Args:
            to: Addresses, with commas between them.
            answers: The handle of the mail that it replies to, if any.
        """
        assert self._smtp is not None
        words, mailbox = self._words, self._archive.mailbox
        content = self._compose(context.step_key, to, subject, body, cc, answers)
        try:
            refused = await asyncio.to_thread(self._smtp.send, content)
        except MailError as error:
            failure = words("not_sent", why=error)
        else:
            said = [words("sent", to=", ".join(filter(None, [to, cc])), subject=parse(content).subject)]
            said += [words("refused", addresses=", ".join(refused))] if refused else []
            return "\n".join([*said, *await self._file(content)])
        try:
            await asyncio.to_thread(mailbox.save, "drafts", content)
        except MailError:
            raise ToolError(f"{failure}\n\n{body}") from None
        raise ToolError(f"{failure} {words('kept')}")

    async def save_draft(
        self, context: ToolContext[Any], to: str, subject: str, body: str, cc: str = "", answers: str = ""
    ) -> str:
        """Save a mail in the Drafts folder, without sending it.

        Args:
            to: Addresses, with commas between them.
            answers: The handle of the mail that it replies to, if any.
        """
        content = self._compose(context.step_key, to, subject, body, cc, answers)
        fields = {"To": to, "Cc": cc, "Subject": parse(content).subject}
        draft = "".join(f"{name}: {value}\n" for name, value in fields.items() if value) + f"\n{body}"
        try:
            await asyncio.to_thread(self._archive.mailbox.save, "drafts", content)
        except MailError as error:
            raise ToolError(f"{draft}\n\n{self._words('not_saved', why=error)}") from None
        return "\n".join([draft, "", *self._doubts(content, answers), self._words("saved")])

    async def _find_sent(
        self, context: ToolContext[Any], to: str, subject: str, body: str, cc: str = "", answers: str = ""
    ) -> str:
        """Looks for a copy in Sent, which proves that the mail went. Its lack proves nothing, so this never says no."""
        mail = parse(self._compose(context.step_key, to, subject, body, cc, answers))
        if not await asyncio.to_thread(self._archive.mailbox.has_sent, mail.message_id):
            raise LookupError("The mail is not in the Sent folder, and may have gone all the same.")
        return self._words("sent", to=", ".join(filter(None, [to, cc])), subject=mail.subject)

    def subject_of_reply(self, subject: str, answers: str) -> str:
        return parse(self._compose("", self._archive.me, subject, "-", "", answers)).subject

    def question(self, values: dict[str, Any]) -> str:
        """Returns what the person who approves a mail should know. Raises `ToolError` if it could not be sent."""
        # A placeholder is no address yet, and is shown to the person with its value.
        people = {
            name: _PLACEHOLDER.sub(r"email_\1@placeholder.invalid", values[name]) for name in ("to", "cc")
        }
        content = self._compose("", **{**values, **people})
        lines = [self._words("sends", me=self._archive.me), *self._doubts(content, values["answers"])]
        if values["answers"]:
            entry = self._archive.get(values["answers"])
            if entry.has_orders:
                lines.append(self._words("planted", handle=entry.handle, sender=entry.sender))
            own = (each for each in self._archive.entries if each.is_mine)
            if earlier := next((e for e in own if e.head.in_reply_to == entry.head.message_id), None):
                lines.append(self._words("answered", handle=entry.handle, answer=earlier.handle))
        return _STAND_IN.sub(r"<EMAIL_\1>", ".\n".join(line.rstrip(".。") for line in lines))

    def _compose(self, key: str, to: str, subject: str, body: str, cc: str, answers: str) -> bytes:
        if not to.strip() or not 0 < len(body.strip()) <= MAX_BODY_CHARACTERS:
            raise ToolError(
                f"A mail needs a recipient, and a body of up to {MAX_BODY_CHARACTERS:,} characters."
            )
        if f"{to}{cc}".count("@") > MAX_RECIPIENTS:
            raise ToolError(f"A mail may have {MAX_RECIPIENTS} recipients at most.")
        sender = self._archive.sender
        return compose(
            sender=sender,
            to=to,
            cc=cc,
            subject=subject,
            text=body,
            answering=self._archive.get(answers).head if answers else None,
            message_id=message_id_for(key, sender),
        )

    def _doubts(self, content: bytes, answers: str) -> list[str]:
        """Lists what is odd about a mail's recipients, read back from the message as the server would get them."""
        archive, mail = self._archive, parse(content)
        recipients = _others({each.address for each in (*mail.to, *mail.cc)}, [archive.me])
        sent = [entry for entry in archive.entries if entry.is_sent]
        if not answers:
            unknown = _others(recipients, *(entry.people for entry in sent))
            return [self._words("unknown", addresses=", ".join(sorted(unknown)))] if unknown else []
        answered = archive.get(answers)
        # Anybody can claim a place in a thread, so of its other mails only the owner's own count.
        own = [entry.people for entry in sent if entry.head.thread == answered.head.thread]
        if not (strangers := _others(recipients, answered.people, *own)):
            return []
        doubts = [self._words("stranger", addresses=", ".join(sorted(strangers)))]
        if any(comparable(each.address) in strangers for each in answered.head.reply_to):
            doubts.append(self._words("reply_to", sender=answered.sender))
        return doubts

    async def _file(self, content: bytes) -> list[str]:
        """Files a copy in Sent. The mail has gone, so nothing here may look like a failure to send it."""
        assert self._smtp is not None
        try:
            mail = parse(content)
            await self._archive.add({mail.message_id: mail}, {}, is_sent=True)
            if not (self._smtp.keeps_a_copy and "://" in self._archive.location):
                await asyncio.to_thread(self._archive.mailbox.save, "sent", content)
        except Exception as error:
            return [self._words("not_filed", why=error)]
        return []


def _others(addresses: Iterable[str], *known: Iterable[str]) -> set[str]:
    """Returns the unknown addresses, in any spelling: a sent message may add quotes or Punycode to a received one."""
    return set(map(comparable, addresses)) - set(map(comparable, set().union(*known)))


class SendGate(Gate):
    """This capability asks before every mail, whatever rules are added, and says what is odd about it."""

    def __init__(self, outbox: Outbox) -> None:
        super().__init__()
        self._outbox = outbox

    async def decide(self, action: Action) -> Verdict:
        if action.name != "send_mail":
            return await super().decide(action)
        try:
            return Verdict("ask", self._outbox.question(action.values))
        except ToolError as error:
            return Verdict("deny", str(error).rstrip("."))
