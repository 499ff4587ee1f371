"""This module reads the text files of rules and skills, and tells the user what could not be read."""

from __future__ import annotations

from collections.abc import Sequence

from kajitori.core.capability import RunContext
from kajitori.core.text import decode
from kajitori.sandbox.paths import Unreadable

MAX_NOTICES = 20


def as_text(path: str, content: bytes) -> str:
    """Returns the same text whichever editor saved it. Raises `Unreadable`."""
    try:
        text = decode(content)
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise Unreadable(path, "is not text in a known encoding; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def report(ctx: RunContext, topic: str, problems: Sequence[str]) -> None:
    """Reports problems once for a thread, and not at each of its turns or resumes, unless they change."""
    lines = list(dict.fromkeys(problems))
    if len(lines) > MAX_NOTICES:
        lines[MAX_NOTICES:] = [f"And {len(lines) - MAX_NOTICES} more problems with {topic}."]
    if lines != ctx.notes.get(name := f"problems:{topic}", []):
        for line in lines:
            ctx.notice(line)
        ctx.note(name, lines)
