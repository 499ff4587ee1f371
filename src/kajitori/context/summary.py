"""This module has the typed summary that stands for earlier messages, and keeps the user's words beside it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from html import escape

from pydantic import BaseModel, ConfigDict, Field

from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens

# A line that ends in a colon goes together with the list that it introduces.
_SENTENCE = re.compile(
    r"[^\n。！？]+?(?:[:：][ \t]*(?:\n[ \t]*(?:[-*・•]|\d+[.)])[^\n]*)+|[.!?](?=\s|$)|[。！？]|$)",
    re.MULTILINE,
)
_RULE = re.compile(
    r"(?<![a-z])(?:never|must|always|only|avoid|don['’]t|do not|may not|shall|should|forbidden|prohibited|"
    r"required|make sure|at most|at least|under no)(?![a-z])|禁止|厳禁|必ず|絶対|必須|不可|ないで|ないこと|"
    r"すること|てはいけ|てはなら|ではいけ|なければ|べき|のみ|だけ|以内|避け|するな",
    re.IGNORECASE,
)
_CLOSING_TAG = re.compile("<(/summary_of)")
_LONGEST_RULE = 1_000
_SCANNED = 200_000


class Choice(BaseModel):
    model_config = ConfigDict(defer_build=True)

    decision: str
    why: str


class Summary(BaseModel):
    model_config = ConfigDict(defer_build=True)  # most runs never need one

    goal: str = Field(description="What the user wants.")
    facts: list[str] = Field(description="What was found out.")
    decisions: list[Choice]
    failed: list[str] = Field(description="What was tried and did not work.")
    open_items: list[str]
    files: list[str] = Field(description="Paths that were read or changed.")

    def sections(self) -> dict[str, list[str]]:
        return {
            "Goal": [self.goal] if self.goal else [],
            "Facts": self.facts,
            "Decisions": [f"{choice.decision} (why: {choice.why})" for choice in self.decisions],
            "Tried and failed": self.failed,
            "Open items": self.open_items,
            "Files touched": self.files,
        }


def markdown(summary: Summary | None, said: Sequence[str], *, inside_tags: bool = False) -> str:
    """Renders a summary.

    `inside_tags` escapes what a model wrote, which may repeat a tool's result. The user's words stay as they are.
    """
    sections = {
        title: [" ".join((escape(item, quote=False) if inside_tags else item).split()) for item in items]
        for title, items in (summary.sections() if summary else {}).items()
    }
    sections[prompt(__file__, "own words")] = [_CLOSING_TAG.sub(r"&lt;\1", words) for words in said]
    return "\n\n".join(
        f"## {title}\n" + "\n".join(f"- {i}" for i in items) for title, items in sections.items() if items
    )


def verbatim(texts: Iterable[str], tokens: int, *, whole: bool = True) -> tuple[list[str], int]:
    """Returns what of the user's messages fits, and how many sentences that read like rules did not.

    Those sentences come first, and `whole` messages, newest first, take the room that is left.
    """
    messages = _latest_of_each([text.strip() for text in texts if text.strip()])
    kept: dict[str, list[str]] = {message: [] for message in messages}
    lost = 0
    for message in sorted(messages, key=len):  # a pasted document must not crowd out a one-line rule
        for sentence in dict.fromkeys(_SENTENCE.findall(message[:_SCANNED])):
            if len(sentence) <= _LONGEST_RULE and _RULE.search(sentence):
                if fits := (cost := _cost([sentence])) <= tokens:
                    kept[message].append(sentence.strip())
                    tokens -= cost
                lost += not fits
    for message in reversed(messages) if whole else ():
        if (more := _cost([message]) - _cost(kept[message])) <= tokens:
            kept[message], tokens = [message], tokens - more
    return _latest_of_each([text for texts in kept.values() for text in texts]), lost


def _latest_of_each(texts: list[str]) -> list[str]:
    """Keeps the latest of each text, since a rule that was lifted and then given again must come last."""
    return list(dict.fromkeys(reversed(texts)))[::-1]


def _cost(texts: list[str]) -> int:
    return sum(estimate_tokens(text) + 1 for text in texts)
