"""This module builds a Japanese reply from set phrases, for a small model.

Left to write one, such a model takes the sender's side and repeats their words. It can spot an invitation and point
at a fact, and Japanese business mail is formulaic enough for code to do the rest.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from kajitori.text import prompt

_SENTENCE = re.compile(r"[^。\n]{1,200}。")
_PREFIX = re.compile(r"^(?:(?:re|fwd?) ?[:：] ?)+", re.I)
_NOUN = re.compile("[一-鿿ァ-ヶー]{3,}")
_MOST_QUOTED = 2


class Gist(BaseModel):
    meaning: str = Field(json_schema_extra={"pattern": "^The sender [ -~]{10,90}$"})
    """Unused. Having said it in English, the model chooses better."""
    kind: Literal["order", "question", "invitation", "notice"]
    """It confuses the three that are no invitation, so they get the same phrases."""
    need: str = Field(json_schema_extra={"pattern": "^[^ -~、。]{0,20}$"})


@dataclass(frozen=True)
class Form:
    """A Form is all of a reply that code knows beforehand."""

    sender: str
    opening: list[str]
    closing: list[str]
    reminder: str
    """It recalls the user's own earlier mail, if the new one is about it."""
    known: str
    """What the sender has said of themselves, and the user's notes on them."""

    def filled(self, gist: Gist) -> str:
        need = self._stated(gist.need.strip("。「」 "))
        if gist.kind == "invitation" and (need or not self.reminder):
            thanks, answer = prompt(__file__, "phrases invitation").splitlines()
            middle = [answer, need and prompt(__file__, "phrase need", need=need)]
        else:
            thanks, answer = prompt(__file__, "phrases other").splitlines()
            middle = [self.reminder, answer]
        opening, closing = (prompt(__file__, f"phrase {part}") for part in ("opening", "closing"))
        name = "" if "@" in self.sender else f"{self.sender}様"  # some senders give only an address
        paragraphs = [[name], [*(self.opening or [opening]), thanks], middle, self.closing or [closing]]
        return "\n\n".join("\n".join(filter(None, lines)) for lines in paragraphs).lstrip()

    def _stated(self, need: str) -> str:
        """Returns the sender's own word for what the model has paraphrased. With none, the need is its invention."""
        if len(need) > 1 and need in self.known and not _NOUN.fullmatch(need):
            return need
        for word in sorted(_NOUN.findall(need), key=len, reverse=True):
            for noun in _NOUN.findall(self.known):
                if word in noun and not noun.endswith("様"):  # which is a name
                    return str(noun)
        return ""


def reminder_of(date: datetime, subject: str, lines: list[str]) -> str:
    """Names a mail, and repeats its sentences that hold figures, as they were written. Empty if it has none."""
    sentences = _SENTENCE.findall("\n".join(lines))
    terms = "".join([each.strip() for each in sentences if re.search(r"\d", each)][:_MOST_QUOTED])
    return terms and prompt(
        __file__, "phrase terms", date=date, subject=_PREFIX.sub("", subject), terms=terms
    )
