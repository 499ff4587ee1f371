"""How the user opens and closes a mail, learnt from the mail that they really sent."""

from __future__ import annotations

from collections import defaultdict

from kajitori.apps.mail.archive import Archive
from kajitori.apps.mail.entries import Entry
from kajitori.language import Language, language_of

_SAMPLED = 30  # sent mails, for the lines that recur in them
_LONGEST_HABIT = 60


def without_forgeries(archive: Archive) -> list[Entry]:
    """Anybody can write the owner's address as From. Where there is a sent folder, only that speaks for the owner."""
    has_sent = any(entry.is_sent for entry in archive.entries)
    return [entry for entry in archive.entries if entry.is_sent or not (entry.is_mine and has_sent)]


async def habits_of(archive: Archive, language: Language) -> tuple[list[str], list[str]]:
    """The user's voice: opening and closing lines that went to unrelated people, and so tell nothing of any."""
    sent = [entry for entry in without_forgeries(archive) if entry.is_mine][-_SAMPLED:]
    readers: dict[str, list[frozenset[str]]] = defaultdict(list)
    places: dict[str, float] = {}  # how far down the latest mail that has it
    for entry, text in zip(sent, await archive.remembered(sent), strict=True):
        if language_of(text) == language:
            lines = [line.strip() for line in text.splitlines() if line.strip()]
            for line in dict.fromkeys([*lines[:2], *lines[-3:]]):
                readers[line].append(entry.people)
                places[line] = lines.index(line) / len(lines)
    habits = [
        line
        for line, groups in readers.items()
        if len(line) <= _LONGEST_HABIT
        and not any(letter.isdigit() or letter == "[" for letter in line)  # a figure, or a redacted value
        and not frozenset.intersection(*groups)
        and len(groups) > 1
    ]
    commonest = sorted(habits, key=lambda line: -len(readers[line]))
    opening = [line for line in commonest if places[line] < 0.5][:1]
    return opening, sorted([line for line in commonest if places[line] >= 0.5][:2], key=places.__getitem__)
