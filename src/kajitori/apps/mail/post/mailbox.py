"""This module defines what every kind of mailbox can do."""

from __future__ import annotations

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Literal, Self

from kajitori.apps.mail.post.message import Mail

MAX_SEARCH_WORDS = 10
MAX_SEARCH_CHARACTERS = 500

Readable = Literal["inbox", "sent"]
Writable = Literal["drafts", "sent"]

_FOLDER_NAMES = {
    "sent": (
        "sent",
        "sent items",
        "sent mail",
        "sent messages",
        "送信済み",
        "送信済みアイテム",
        "送信済みメール",
        "送信済みトレイ",
    ),
    "drafts": ("drafts", "draft", "下書き"),
    "rubbish": (
        "trash",
        "deleted items",
        "junk",
        "spam",
        "ゴミ箱",
        "ごみ箱",
        "削除済みアイテム",
        "迷惑メール",
    ),
}


class Mailbox(ABC):
    """A Mailbox is an inbox with its sent mail and drafts, on a server or on disk.

    Synchronous, and safe to call from several threads. A failure raises `MailError`.
    """

    owner: str | None = None
    """The user's address, if the mailbox tells it."""

    @abstractmethod
    def keys(self, folder: Readable = "inbox") -> list[str]:
        """Returns a folder's keys, oldest first. A key stays the same across connections and changes of flags."""

    @abstractmethod
    def read(self, keys: Iterable[str]) -> Iterator[tuple[str, Mail]]:
        """Yields the messages in the order given, without those that have vanished. Nothing is marked as read."""

    @abstractmethod
    def search(self, text: str, limit: int = 20) -> list[str]:
        """Returns the keys of received and sent messages that hold every word of `text`, newest first."""

    @abstractmethod
    def save(self, folder: Writable, content: bytes) -> None:
        """Saves a message, unless the folder already has one with its Message-ID."""

    @abstractmethod
    def wait(self, seconds: float) -> None:
        """Returns after `seconds`, or once mail has come since the last wait (at first, the first `keys`)."""

    @abstractmethod
    def close(self) -> None:
        """Closes the mailbox, which also ends a `wait` in another thread."""

    def has_sent(self, message_id: str) -> bool:
        """Tells whether the Sent folder holds a message with this Message-ID."""
        return any(mail.message_id == message_id for _, mail in self.read(reversed(self.keys("sent"))))

    def usual_recipient(self) -> str | None:
        """Returns a guess at the owner of a mailbox that has none."""
        return None

    def revisions(self, folder: Readable) -> dict[str, str]:
        """Returns by key a text that changes when the message is replaced, in a mailbox where it can be."""
        return {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def search_words(text: str) -> list[str]:
    words = "".join(each if each.isprintable() else " " for each in text[:MAX_SEARCH_CHARACTERS]).split()
    return list(dict.fromkeys(words))[:MAX_SEARCH_WORDS]


def role_of(name: str) -> str | None:
    """Returns what a folder is for, by the names that mail programs give it."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return next((role for role, names in _FOLDER_NAMES.items() if name in names), None)
