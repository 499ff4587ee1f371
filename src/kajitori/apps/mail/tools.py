"""This module holds the tools that look into the mailbox and the notes. None of them sends anything."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kajitori import ToolContext, ToolError, tool
from kajitori.apps.mail import contacts
from kajitori.apps.mail.archive import Archive
from kajitori.apps.mail.briefing import cut
from kajitori.apps.mail.entries import MAIL, Entry
from kajitori.text import prompt


class MailTools:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        reads = tool(effect="read", label=MAIL)
        draft = reads(self.draft_reply)
        self.validate_draft = draft.validate
        self.tools = (
            reads(self.find_mail),
            reads(self.read_mail),
            draft,
            tool(idempotent=True)(self.remember),
        )

    async def find_mail(self, context: ToolContext[Any], query: str = "", page: int = 1) -> str:
        """Search received and sent mail. With no query, list it, newest first."""
        archive, is_small = self._archive, context.profile.small
        count, tokens = (3, 70) if is_small else (15, 150)
        if not 1 <= page <= 50:
            raise ToolError("page is from 1 to 50.")
        newest = sorted(archive.entries, key=lambda entry: entry.date, reverse=True)
        start = (page - 1) * count
        if not query.strip():
            listed = await self._lines(newest[start : start + count], tokens)
            return listed or prompt(__file__, "nothing")
        found = (await archive.search(query, start + count, relevant_only=True))[start:]
        latest = [entry for entry in newest[:3] if entry not in found and page == 1]
        text = prompt(
            __file__,
            "found",
            found=await self._lines(found, tokens) or prompt(__file__, "nothing"),
            newest=await self._lines(latest, tokens // 2) or "-",
        )
        return "\n\n".join([text, *await self._notes_on(found[:1] if is_small else found)])

    async def read_mail(self, message: str) -> str:
        """Read one mail whole, by its handle."""
        entry = self._archive.get(message)
        (mail,) = await self._archive.mails([entry])
        return "\n\n".join([f"[{entry.handle}]\n{mail.to_text()}", *await self._notes_on([entry])])

    async def draft_reply(self, message: str, say: str = "", everyone: bool = False) -> str:
        """Have a reply written and put before the user.

        Args:
            message: The handle of the mail to answer.
            say: What the user wants it to say, if anything.
            everyone: Reply to all.
        """
        entry = self._archive.answerable(message)
        return await self._lines([entry], 100)

    async def remember(self, context: ToolContext[Any], person: str, fact: str) -> str:
        """Note a lasting fact about a correspondent, given by name or address."""
        if not (address := self._archive.address_of(person)):
            raise ToolError(prompt(__file__, "no person", person=person))
        if not 0 < len(fact.strip()) <= 1_000:
            raise ToolError("A fact has from 1 to 1,000 characters.")
        await contacts.remember(self._archive.user, address, fact.strip(), context.labels)
        return prompt(__file__, "remembered", address=address)

    async def _lines(self, entries: Sequence[Entry], tokens: int) -> str:
        texts = await self._archive.remembered(entries)
        return "\n\n".join(
            f"{entry.heading}\n{cut(' '.join(text.split()), tokens)}"
            for entry, text in zip(entries, texts, strict=True)
        )

    async def _notes_on(self, entries: Sequence[Entry]) -> list[str]:
        people = sorted({address for entry in entries for address in entry.people})[:10]
        known = {address: await contacts.facts_about(self._archive.user, address) for address in people}
        return [
            prompt(__file__, "contact", address=address, facts=cut("; ".join(facts), 200))
            for address, facts in known.items()
            if facts
        ]
