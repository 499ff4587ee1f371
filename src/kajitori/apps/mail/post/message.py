"""This module defines a message as plain data."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from kajitori import ToolError

Automatic = Literal["bounce", "auto-reply", "bulk"]


class MailError(ToolError):
    """This error says that a mailbox or a server failed, and that nothing was sent, for certain."""


@dataclass(frozen=True)
class Address:
    """An Address is a mail address with a name. `name` is whatever the sender chose to be called, and may be empty."""

    name: str
    address: str

    def __str__(self) -> str:
        name = self.name
        if re.search(r'[<>@,;:"()\\]', name):  # or a name could pass for an address
            name = '"' + re.sub(r'(["\\])', r"\\\1", name) + '"'
        return f"{name} <{self.address}>" if name else self.address


class Mail(BaseModel, frozen=True):
    """A Mail is one message, decoded. Ids keep their angle brackets."""

    message_id: str
    in_reply_to: str | None = None
    references: tuple[str, ...] = ()
    date: datetime | None = None
    sender: Address | None = None
    reply_to: tuple[Address, ...] = ()
    to: tuple[Address, ...] = ()
    cc: tuple[Address, ...] = ()
    subject: str = ""
    body: str = ""
    fresh: str = ""
    """The body without the quoted history and the signature."""
    hidden: str = ""
    """Text of an HTML body that a mail program would not show. It is not in `body`."""
    attachments: tuple[str, ...] = ()
    automatic: Automatic | None = None
    cut: bool = False
    """The message was over a limit, and only its beginning was read."""

    @property
    def thread(self) -> str:
        """Returns the id of the first message of the conversation."""
        return self.references[0] if self.references else self.in_reply_to or self.message_id

    def to_text(self) -> str:
        """Returns the main headers and the body, with a line on whatever was left out."""
        fields = {
            "From": str(self.sender or ""),
            "Reply-To": ", ".join(map(str, self.reply_to)),
            "To": ", ".join(map(str, self.to)),
            "Cc": ", ".join(map(str, self.cc)),
            "Date": self.date.isoformat(" ", "minutes") if self.date else "",
            "Subject": self.subject,
            "Attachments": ", ".join(self.attachments),
            "Automatic": self.automatic,
            "Hidden": f"{len(self.hidden):,} characters of invisible text, left out" if self.hidden else "",
            "Cut": "too large or too complex, so only the beginning was read" if self.cut else "",
        }
        head = "\n".join(f"{name}: {value}" for name, value in fields.items() if value)
        return f"{head}\n\n{self.body}".strip("\n")
