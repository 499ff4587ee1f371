"""This module gathers, in code, what the writer of one reply is shown.

It is given only mail that every recipient of the reply has seen, so it cannot tell one correspondent of another.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kajitori import RunContext
from kajitori.apps.mail.archive import Archive
from kajitori.apps.mail.entries import Entry
from kajitori.apps.mail.phrases import Form, reminder_of
from kajitori.language import Language, language_of
from kajitori.text import estimate_tokens, fitting, prompt

_SAMPLED = 30  # sent mails, for the lines that recur in them
_LONGEST_HABIT = 60


@dataclass(frozen=True, slots=True)
class _Limits:
    """These limits say how many mails of each kind are shown, and how many tokens of each."""

    mail: int
    thread: int
    related: int
    each: int
    notes: int


@dataclass(frozen=True)
class Briefing:
    """A Briefing is the writer's whole input, with every mail as the guards have left it."""

    subject: str
    text: str
    form: Form | None = None


_SMALL = _Limits(mail=500, thread=2, related=2, each=160, notes=120)
_LARGE = _Limits(mail=4_000, thread=8, related=12, each=600, notes=1_500)


@dataclass(frozen=True)
class _Material:
    """This class holds a reply's material. `sender`, `subject`, `notes` and `parts` have passed the guards."""

    sender: str
    subject: str
    language: Language
    opening: list[str]
    closing: list[str]
    notes: str
    parts: dict[str, str]
    """The sections of the prompt, by name and in order."""
    earlier: list[Entry]
    """The mails that the sections quote."""
    meant: list[Entry]
    """The mails that the new one seems to refer to, best first. Sought only for a small model."""


async def brief(
    ctx: RunContext, archive: Archive, entry: Entry, audience: set[str], wish: str, last_draft: str
) -> Briefing:
    """Gathers the briefing for a reply to `entry` that goes to `audience`, and says what the user may `wish`."""
    material = await _gather(ctx, archive, entry, audience, wish)
    if ctx.profile.small and material.language == "ja" and not wish:
        return await _ask_for_gist(ctx, archive, material)
    return await _ask_for_reply(ctx, material, wish, last_draft)


async def _gather(
    ctx: RunContext, archive: Archive, entry: Entry, audience: set[str], wish: str
) -> _Material:
    room = _SMALL if ctx.profile.small else _LARGE
    (mail,) = await archive.mails([entry])
    text = (mail.fresh if ctx.profile.small else "") or mail.body
    language = language_of(text or entry.head.subject)

    shared = _seen_by(audience, archive, besides=entry)
    thread = [each for each in shared if each.head.thread == entry.head.thread][-room.thread :]
    others = [each for each in shared if each.head.thread != entry.head.thread]
    query = f"{entry.head.subject}\n{wish}\n{text}"
    nearest = await archive.search(query, room.related, among=others)
    # The newest fill any room that is left.
    related = list(dict.fromkeys([*nearest, *reversed(others)]))[: room.related]
    facts = await archive.facts_about(*audience) if len(audience) == 1 else []
    opening, closing = await _habits_of(archive, language)
    habits = [*opening, *closing]
    gathered = {
        "voice": "\n".join(habits),
        # The best match comes last, where a small model heeds it most.
        "related": await _quoted(archive, related[::-1], room.each, language, habits),
        "notes": cut("\n".join(f"- {fact}" for fact in facts), room.notes),
        "thread": await _quoted(archive, thread, room.each, language, habits),
    }
    gathered = {name: await ctx.screen("mail", found) for name, found in gathered.items() if found}
    sender, subject = await ctx.screen("mail", entry.name), await ctx.screen("mail", entry.head.subject)
    new = await ctx.screen("mail", f"{entry.head.subject}\n{text}")
    parts = {name: prompt(__file__, name, text=found) for name, found in gathered.items()}
    parts["new"] = prompt(__file__, "new mail", sender=sender, text=cut(new, room.mail))
    # A small model does not work out for itself which earlier mail is meant. The nearest may be about
    # something else, so this takes a second, stricter search.
    needs_pointer = ctx.profile.small and not thread
    meant = await archive.search(query, 2, among=others, relevant_only=True) if needs_pointer else []
    notes = gathered.get("notes", "")
    return _Material(sender, subject, language, opening, closing, notes, parts, [*related, *thread], meant)


async def _ask_for_gist(ctx: RunContext, archive: Archive, material: _Material) -> Briefing:
    """Asks a small model for only the gist of a Japanese reply, which code then puts into set phrases."""
    own = [each for each in material.meant if each.is_mine]
    reminder = await _reminder(ctx, archive, own[0], [*material.opening, *material.closing]) if own else ""
    theirs = await archive.mails([each for each in material.earlier if not each.is_mine])
    stated = [material.notes, *(cut(each.fresh or each.body, _SMALL.each) for each in theirs)]
    known = await ctx.screen("mail", "\n".join(stated))
    shown = [part for name, part in material.parts.items() if name != "voice"]
    text = "\n\n".join([*shown, prompt(__file__, "gist", sender=material.sender)])
    form = Form(material.sender, material.opening, material.closing, reminder, known)
    return Briefing(material.subject, text, form)


async def _ask_for_reply(ctx: RunContext, material: _Material, wish: str, last_draft: str) -> Briefing:
    language = material.language
    task = prompt(__file__, f"write {language}", sender=material.sender)
    if material.meant:
        best = material.meant[0]
        whose, subject = "own" if best.is_mine else "their", await ctx.screen("mail", best.head.subject)
        task += " " + prompt(__file__, f"point to {whose} {language}", date=best.date, subject=subject)
    revised = [prompt(__file__, "last draft", text=last_draft)] if wish and last_draft else []
    wished = [prompt(__file__, "wish", text=wish)] if wish else []
    return Briefing(material.subject, "\n\n".join([*material.parts.values(), *revised, task, *wished]))


def _seen_by(audience: set[str], archive: Archive, *, besides: Entry) -> list[Entry]:
    """Returns what an audience has seen, oldest first, without automatic mail or mail with orders for the agent."""
    seen = [
        each
        for each in _without_forgeries(archive)
        if each.identity != besides.identity
        and audience <= each.people
        and not (each.head.automatic or each.has_orders)
    ]
    return sorted(seen, key=lambda each: each.date)


async def _reminder(ctx: RunContext, archive: Archive, entry: Entry, habits: Sequence[str]) -> str:
    (mail,) = await archive.mails([entry])
    lines = [line for line in (mail.fresh or mail.body).splitlines() if line.strip() not in habits]
    return await ctx.screen("mail", reminder_of(entry.date, entry.head.subject, lines))


async def _quoted(
    archive: Archive, entries: Sequence[Entry], tokens: int, language: Language, habits: Sequence[str]
) -> str:
    """Quotes mails, each in a paragraph of one line, so that none can pass for another, and without its set phrases."""
    quoted = []
    for entry, mail in zip(entries, await archive.mails(entries), strict=True):
        lines = [line.strip() for line in (mail.fresh or mail.body).splitlines()]
        text = cut(" ".join(line for line in lines if line and line not in habits), tokens)
        who = prompt(__file__, f"mine {language}") if entry.is_mine else entry.name
        values = {"date": entry.date, "who": who, "subject": entry.head.subject, "text": text}
        quoted.append(prompt(__file__, f"earlier {language}", **values))
    return "\n\n".join(quoted)


def cut(text: str, tokens: int) -> str:
    return text if estimate_tokens(text) <= tokens else f"{text[: fitting(text, tokens)]}…"


def _without_forgeries(archive: Archive) -> list[Entry]:
    """Returns the entries without mail that only claims to be the owner's.

    Anybody can write the owner's address as From. Where there is a sent folder, only that speaks for the owner.
    """
    has_sent = any(entry.is_sent for entry in archive.entries)
    return [entry for entry in archive.entries if entry.is_sent or not (entry.is_mine and has_sent)]


async def _habits_of(archive: Archive, language: Language) -> tuple[list[str], list[str]]:
    """Returns the user's voice: opening and closing lines that went to unrelated people, and so tell nothing of any."""
    sent = [entry for entry in _without_forgeries(archive) if entry.is_mine][-_SAMPLED:]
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
