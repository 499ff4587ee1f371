"""This module joins a mailbox and its owner's memory: the mail that was read in, and notes on correspondents."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import unicodedata
from collections.abc import Callable, Sequence
from email.utils import parseaddr
from functools import partial
from typing import Any

from kajitori import Label, Listener, ModelError, ToolError, UsageError, memory
from kajitori.apps.mail.entries import KIND, Entry, body_of, ref_of, to_said
from kajitori.apps.mail.post import Address, Mail, MailError, message_id_for, open_mailbox
from kajitori.language import Words

FIRST_IMPORT = 500
"""The first import takes this many messages from the inbox, and as many from the sent mail."""
_BATCH = 50
_CONTACTS = "contacts"  # a working memory with an entry for each address

Tell = Callable[[str], None]


class Archive:
    def __init__(self, location: str, me: str | None, words: Words) -> None:
        self.mailbox, self.words = open_mailbox(location), words
        self.location = location if "://" in location else os.path.abspath(os.path.expanduser(location))
        self.mailbox_id = hashlib.sha256(os.fsencode(self.location)).hexdigest()[:8]
        self.is_owner_guessed = not (me or self.mailbox.owner)
        self.owner = _owner(me or self.mailbox.owner or self.mailbox.usual_recipient())
        self.me = self.owner.address.lower()
        self.user = f"mail:{self.me}"
        """Whose memory it is, whoever is talking to the agent."""
        self.entries: list[Entry] = []
        """There is one for each message, in the order they were read in."""
        self._all: list[Entry] = []
        self._correspondents = {self.me}
        self._has_tried_download = False

    @property
    def count(self) -> int:
        return len(self._all)

    @property
    def here(self) -> list[Entry]:
        """Returns the entries that came from this mailbox. The owner's memory may hold other mailboxes too."""
        firsts = {entry.identity: entry for entry in self.entries}
        return list(dict.fromkeys(firsts[e.identity] for e in self._all if e.mailbox == self.mailbox_id))

    @property
    def sender(self) -> Address:
        """Returns the owner, under the name that their latest mail has, if they gave none."""
        used = (e.head.sender for e in reversed(self.entries) if e.is_mine and e.sender == self.me)
        return self.owner if self.owner.name else next(used, None) or self.owner

    async def load(self) -> None:
        """Reads the entries from memory again. Another process may have read mail in, or had the owner forgotten."""
        listed = await memory.listed(KIND, user=self.user)
        if [said.ref for said in listed] == [entry.ref for entry in self._all]:
            return
        self._all = [Entry.of(number, said, self.me) for number, said in enumerate(listed, 1)]
        firsts: dict[str, Entry] = {}
        for entry in self._all:
            firsts.setdefault(entry.identity, entry)
        self.entries = list(firsts.values())
        self._correspondents = {self.me}.union(
            *(entry.people for entry in self.entries),
            (each.address.lower() for entry in self.entries for each in entry.head.reply_to),
        )

    async def catch_up(self, tell: Tell, *, download: bool = False) -> None:
        """Reads new mail in. With `download`, the embedding model is fetched if it is missing."""
        if download and not self._has_tried_download:
            self._has_tried_download = True
            try:
                await memory.prepare(listener=_ProgressListener(tell))
                await memory.add([], user=self.user)  # makes the vectors of what was read in before
            except ModelError as error:
                tell(str(error))
        await self.load()
        known = {entry.ref for entry in self._all}
        for folder in ("sent", "inbox"):
            keys = await asyncio.to_thread(self.mailbox.keys, folder)
            revisions = await asyncio.to_thread(self.mailbox.revisions, folder)
            new = _unread(keys, [ref_of(self.mailbox_id, key, revisions.get(key)) in known for key in keys])
            for at in range(0, len(new), _BATCH):
                if len(new) >= _BATCH:
                    tell(self.words("importing", folder=folder, done=at, count=len(new)))
                mails = await self._fetch(new[at : at + _BATCH])
                await self.add(mails, revisions, is_sent=folder == "sent")

    async def add(self, mails: dict[str, Mail], revisions: dict[str, str], *, is_sent: bool) -> None:
        stored = partial(to_said, mailbox=self.mailbox_id, is_sent=is_sent, me=self.me)
        said = [await stored(mail, key=key, revision=revisions.get(key)) for key, mail in mails.items()]
        with contextlib.suppress(ModelError):  # the text is in, and a later search makes the vectors
            await memory.add(said, user=self.user)
        await self.load()

    def get(self, handle: str) -> Entry:
        """Returns the entry of a handle, or of `latest`. Raises `ToolError`."""
        name = unicodedata.normalize("NFKC", handle).strip(" []").lower()
        if name == "latest":
            if latest := next((each for each in reversed(self.here) if each.wants_answer), None):
                return latest
            raise ToolError(self.words("no_mail"))
        number = name.removeprefix("m")
        if not (number.isdecimal() and len(number) < 10 and 1 <= int(number) <= self.count):
            raise ToolError(self.words("no_message", handle=handle[:50]))
        return self._all[int(number) - 1]

    def answerable(self, handle: str) -> Entry:
        """Returns an entry that may be answered, or raises `ToolError`. Bulk mail may: it can be a post to a list."""
        entry = self.get(handle)
        if entry.head.automatic in ("bounce", "auto-reply"):
            raise ToolError(self.words("automatic", handle=entry.handle))
        if not (entry.sender or entry.head.reply_to):
            raise ToolError(self.words("nobody", handle=entry.handle))
        return entry

    def is_correspondent(self, address: str) -> bool:
        return address.lower() in self._correspondents

    def address_of(self, person: str) -> str | None:
        """Returns the one correspondent whom an address, a handle or a part of a name stands for."""
        wanted = _folded(person)
        for title in ("さん", "さま", "様", "-san"):
            wanted = wanted.removesuffix(title)
        if self.is_correspondent(address := parseaddr(person)[1]):
            return address.lower()
        try:
            found = set(self.get(wanted).people)
        except ToolError:
            found = {
                each.address.lower()
                for entry in self.entries
                for each in (*filter(None, [entry.head.sender]), *entry.head.to)
                if wanted and wanted in _folded(f"{each.name} {each.address.partition('@')[0]}")
            } - {self.me}
        return found.pop() if len(found) == 1 else None

    async def search(
        self, query: str, limit: int, *, among: Sequence[Entry] | None = None, relevant_only: bool = False
    ) -> list[Entry]:
        by_ref = {entry.ref: entry for entry in (self.entries if among is None else among)}
        if not by_ref:
            return []
        found = await memory.search(
            query, user=self.user, limit=limit, among=by_ref, relevant_only=relevant_only
        )
        return [by_ref[hit.said.ref] for hit in found.hits]

    async def remembered(self, entries: Sequence[Entry]) -> list[str]:
        """Returns their text as memory has it."""
        kept = await memory.read([entry.ref for entry in entries], user=self.user) if entries else []
        texts = {said.ref: body_of(said) for said in kept}
        return [texts.get(entry.ref, "") for entry in entries]

    async def mails(self, entries: Sequence[Entry]) -> list[Mail]:
        """Returns the messages from the mailbox or, for those that have left it, from memory."""
        live = await self._fetch([entry.key for entry in entries if entry.mailbox == self.mailbox_id])
        return [
            live[entry.key]
            if entry.key in live and live[entry.key].message_id == entry.head.message_id
            else entry.head.model_copy(update={"date": entry.date, "body": text, "fresh": text})
            for entry, text in zip(entries, await self.remembered(entries), strict=True)
        ]

    async def note_fact(self, address: str, fact: str, labels: Sequence[Label]) -> None:
        """Notes a fact about a correspondent, which is as untrusted as the `labels` of the run that says so."""
        is_trusted = all(label.trust == "trusted" for label in labels)
        label = Label(_CONTACTS, "trusted" if is_trusted else "untrusted", "private")
        await memory.edit({address: {"facts": [fact]}}, user=self.user, name=_CONTACTS, label=label)

    async def facts_about(self, address: str) -> list[str]:
        """Returns the facts about a correspondent, newest first, whatever shape `kajitori memory edit` gave them."""
        notes = [note.data for note in await memory.notes(self.user) if note.name == _CONTACTS]
        entries = [entry for note in notes for name, entry in note.items() if name.lower() == address]
        return _facts(entries)[::-1]

    async def _fetch(self, keys: Sequence[str]) -> dict[str, Mail]:
        return await asyncio.to_thread(lambda: dict(self.mailbox.read(keys))) if keys else {}


class _ProgressListener(Listener):
    def __init__(self, tell: Tell) -> None:
        self._tell = tell

    def notice(self, text: str) -> None:
        self._tell(text)


def _unread(keys: list[str], is_known: list[bool]) -> list[str]:
    """Returns the keys to read in. What a large folder has before the first import stays out, even after deletions."""
    if not any(is_known):
        return keys[-FIRST_IMPORT:]
    start = is_known.index(True) if len(keys) > FIRST_IMPORT else 0
    return [key for key, known in zip(keys[start:], is_known[start:], strict=True) if not known]


def _owner(given: str | None) -> Address:
    if not given:
        raise UsageError("Whose mailbox is this? Give your address with --me, or set KAJITORI_MAIL_FROM.")
    name, bracket, rest = unicodedata.normalize("NFKC", given).rpartition("<")
    owner = Address(name.strip(' "'), (rest.rstrip("> ") if bracket else rest).strip())
    try:
        message_id_for("", owner)
    except MailError as error:
        raise UsageError(str(error)) from None
    return owner


def _folded(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _facts(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [
            line if name == "facts" else f"{name}: {line}"
            for name, inner in value.items()
            for line in _facts(inner)
        ]
    return [line for item in value for line in _facts(item)] if isinstance(value, list) else [str(value)]
