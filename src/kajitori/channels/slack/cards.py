"""This module shows a pause as a card: all that is asked, with a button for each answer or with who answered."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from kajitori.channels.slack.api import Json
from kajitori.channels.slack.messages import (
    MAX_CHARACTERS,
    MAX_MESSAGES,
    Message,
    Paragraph,
    code,
    escaped,
    pack,
    plain,
)
from kajitori.core.events import Decision, Pause
from kajitori.core.text import shorten
from kajitori.journal.vault import PLACEHOLDER, Vault
from kajitori.language import Words

ACTION = "kajitori:"
_STYLES = {"approve": "primary", "answer": "primary", "reject": "danger"}


@dataclass(frozen=True, slots=True)
class Card:
    run: str
    pause: Pause
    values: Mapping[str, str]
    """What its placeholders stand for: nobody can approve a mail to `<EMAIL_1>`."""
    words: Words

    @classmethod
    async def of(cls, run: str, user: str, pause: Pause, words: Words) -> Card:
        return cls(run, pause, await Vault().values_in(user, [pause.reason, pause.arguments]), words)

    @property
    def reference(self) -> str:
        """Returns what a button and a form carry. All else is read from the journal, so they outlive the process."""
        return f"{self.run} {self.pause.id}"

    @property
    def is_whole(self) -> bool:
        """What cannot be shown in full cannot be approved here."""
        is_huge = len(json.dumps(self.pause.arguments, ensure_ascii=False)) > 2 * MAX_CHARACTERS
        return not is_huge and len(self._content()) <= MAX_MESSAGES

    def revealed(self, text: str) -> str:
        return PLACEHOLDER.sub(lambda match: self.values.get(match[0], match[0]), text)

    def asking(self) -> list[Message]:
        choices = [choice for choice in self.pause.choices if self.is_whole or choice == "reject"]
        buttons = [self._button(choice) for choice in choices]
        footer: list[Json] = [{"type": "actions", "elements": buttons}] if buttons else []
        if self.pause.expires_at and self.pause.kind != "sleep":
            footer.append(_context(self.words("expires", time=_local_time(self.pause.expires_at))))
        *leading, last = self._shown()
        return [*leading, Message(last.text, (*last.blocks, *footer))]

    def settled(self, decision: Decision | None) -> Message:
        """Returns what takes the place of the message that had the buttons."""
        verdict = verdict_of(decision, self.words)
        return Message(verdict, (*self._shown()[-1].blocks, _context(verdict)))

    def changes(self, decision: Decision) -> list[Message]:
        heading = plain(self.words("changed", name=self.pause.name), "bold")
        return pack([heading, *self._arguments(decision.arguments or {})])[:MAX_MESSAGES]

    def _shown(self) -> list[Message]:
        if self.is_whole:
            return self._content()
        return pack([self._heading(), plain(self.words("too_long_to_show", run=self.run))])

    def _content(self) -> list[Message]:
        reason = plain(visible(self.revealed(self.pause.reason)))
        paragraphs = [self._heading(), reason, *self._arguments(self.pause.arguments)]
        if new := self.pause.replacement:
            paragraphs += [
                plain(self.words("replacement", name=visible(new["name"]))),
                *self._arguments(new["arguments"]),
            ]
        return pack(paragraphs)

    def _heading(self) -> Paragraph:
        return plain(self.words(f"asks_{self.pause.kind}", name=visible(self.pause.name)), "bold")

    def _arguments(self, arguments: Mapping[str, Any]) -> Sequence[Paragraph]:
        paragraphs = []
        for name, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            paragraphs += [plain(visible(name), "bold"), code(visible(self.revealed(text)))]
        return paragraphs

    def _button(self, choice: str) -> Json:
        meaning = "without" if (self.pause.kind, choice) == ("diverged", "happened") else choice
        label = {"type": "plain_text", "text": self.words(f"button_{meaning}")}
        button = {"type": "button", "text": label, "action_id": ACTION + choice, "value": self.reference}
        return {**button, "style": _STYLES[choice]} if choice in _STYLES else button


def verdict_of(decision: Decision | None, words: Words) -> str:
    if decision is None:
        return words("withdrawn")
    if decision.by == "kajitori":
        return words("superseded" if decision.is_superseding else "expired")
    member = decision.by.removeprefix("slack:")
    is_member = member != decision.by and member.isascii() and member.isalnum()
    who = f"<@{member}>" if is_member else escaped(shorten(decision.by, 100))
    return words(f"decided_{decision.choice}", who=who)


def visible(text: str) -> str:
    """Letters that hide or reorder text are spelt out, so that what is seen is what is approved."""
    return "".join(
        f"[U+{ord(letter):04X}]"
        if letter not in "\n\t" and unicodedata.category(letter) in ("Cc", "Cf")
        else letter
        for letter in text.replace("\r\n", "\n")
    )


def _context(mrkdwn: str) -> Json:
    return {"type": "context", "elements": [{"type": "mrkdwn", "text": mrkdwn, "verbatim": True}]}


def _local_time(iso: str) -> str:
    """Slack shows it in each reader's own time zone."""
    return f"<!date^{int(datetime.fromisoformat(iso).timestamp())}^{{date_short}} {{time}}|{iso}>"
