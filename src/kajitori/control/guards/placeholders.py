"""This module decides which placeholders a conversation may use, and how values go into a tool and come back out."""

from __future__ import annotations

import copy
import json
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from hashlib import blake2b
from html import escape
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, quote_plus

from pydantic import BaseModel

from kajitori.control.guards.guard import scan
from kajitori.control.guards.spans import Folded, Span, merged, replaced
from kajitori.core.capability import RunContext
from kajitori.core.events import Event
from kajitori.core.messages import ToolCall
from kajitori.core.text import dump
from kajitori.journal.vault import PLACEHOLDER, Vault

if TYPE_CHECKING:
    from kajitori.events import NoteData

_NOTE = "guards.issued."
_MOST_ECHOES = 200
_NUMBERS = ("<PHONE_", "<CARD_", "<MY_NUMBER_")


def kind_of(placeholder: str) -> str:
    return placeholder[1:].rpartition("_")[0].lower()


def named_in(value: Any, kinds: Iterable[str]) -> list[str]:
    """Returns the placeholders of these kinds in a text or in a call's arguments, each once."""
    text = value if isinstance(value, str) else dump(value).decode()
    names = dict.fromkeys(match[0] for match in PLACEHOLDER.finditer(text))
    return [name for name in names if kind_of(name) in kinds]


def issue(ctx: RunContext, names: Iterable[str]) -> None:
    """Records that a guard has put these in place of values that really were in the conversation."""
    noted = set(_noted(ctx))
    if new := [name for name in dict.fromkeys(names) if name not in noted]:
        ctx.note((note := note_of(new))["name"], note["value"])


def note_of(names: Sequence[str]) -> NoteData:
    """Returns the note that records them, named by a digest of them all, since a later note of one name replaces it."""
    names = list(dict.fromkeys(names))
    return {"name": _NOTE + blake2b(dump(names), digest_size=8).hexdigest(), "value": names}


def issued_in(events: Iterable[Event]) -> set[str]:
    """Returns what the guards of a run with no context here have noted, and what its model was told."""
    names: set[str] = set()
    for event in events:
        if event.kind == "note" and event.data["name"].startswith(_NOTE):
            names.update(event.data["value"])
        elif event.kind == "message" and event.data["message"]["role"] == "user":
            names.update(match[0] for match in PLACEHOLDER.finditer(dump(event.data["message"]).decode()))
        elif event.kind == "run.created":  # of a workflow, which keeps no notes
            names.update(event.data.get("placeholders", ()))
    return names


class Issued:
    """This fold keeps the placeholders that were issued in a thread."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def apply(self, event: Event) -> None:
        self.names |= issued_in([event])

    def to_data(self) -> list[str]:
        return sorted(self.names)

    def restore(self, data: list[str]) -> None:
        self.names = set(data)


def issued(ctx: RunContext, kinds: Iterable[str]) -> list[str]:
    """Returns what the user or a guard has put there. One that only the model or a tool wrote is not among them."""
    said = [message.text for message in (*ctx.messages, ctx.input) if message.role == "user"]
    return list(dict.fromkeys([*_noted(ctx), *named_in("\n".join(said), kinds)]))


def _noted(ctx: RunContext) -> list[str]:
    return [name for note, names in ctx.notes.items() if note.startswith(_NOTE) for name in names]


def filled(value: Any, values: dict[str, str]) -> Any:
    return _mapped(value, partial(PLACEHOLDER.sub, lambda match: values.get(match[0], match[0])), {})


def strings_in(value: Any) -> list[str]:
    """Returns the strings that `filled` reaches."""
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    _mapped(value, note, {})
    return found


def _mapped(value: Any, change: Callable[[str], str], seen: dict[int, Any]) -> Any:
    """Returns a copy with its strings changed. What holds no changed string stays the same object."""
    if isinstance(value, str):
        return value if (changed := change(value)) == value else changed
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, dict):
        old = [each for pair in value.items() for each in pair]
    elif isinstance(value, list | tuple | set | frozenset):
        old = list(value)
    elif isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        names = list(dict(value)) if isinstance(value, BaseModel) else [each.name for each in fields(value)]
        old = [getattr(value, name, None) for name in names]
    else:
        return value
    seen[id(value)] = made = value
    new = [_mapped(each, change, seen) for each in old]
    if all(map(operator.is_, old, new)):
        return value
    if isinstance(value, dict):
        (made := copy.copy(value)).clear()
        made.update(zip(new[::2], new[1::2], strict=True))
    elif isinstance(value, list | tuple | set | frozenset):
        made = getattr(value, "_make", type(value))(new)
    elif isinstance(value, BaseModel):
        made = value.model_copy(update={n: b for n, a, b in zip(names, old, new, strict=True) if a is not b})
    else:
        made = copy.copy(value)
        for name, each in zip(names, new, strict=True):
            object.__setattr__(made, name, each)
    seen[id(value)] = made
    return made


def is_built_in(function: Callable[..., Any]) -> bool:
    inner = function.func if isinstance(function, partial) else function
    return (getattr(inner, "__module__", None) or "").startswith("kajitori.")


def quoted(text: str, names: Iterable[str]) -> str:
    """Makes these placeholders into text that is never restored."""
    return str(filled(text, {name: f"[quoted {name[1:-1]}]" for name in names}))


async def without_echoes(ctx: RunContext, call: ToolCall, text: str, kinds: Iterable[str]) -> str:
    """Swaps a known value wherever it appears, with or without the context that the rules need."""
    known = issued(ctx, kinds)
    names = {*known[-_MOST_ECHOES:], *set(known).intersection(named_in(call.arguments, kinds))}
    values = await Vault().values(ctx.user, sorted(names)) if names else {}
    return await scan(partial(_swapped, values), text) if values else text


def _swapped(values: dict[str, str], text: str) -> str:
    folded = Folded(text)
    spans = [
        folded.unfold(Span(name, *match.span()))
        for name, value in values.items()
        for match in _spellings(name, value).finditer(folded.text)
    ]
    return replaced(text, merged(spans), lambda span: span.kind)


def _spellings(name: str, value: str) -> re.Pattern[str]:
    """Matches a value as it is and as programs pass it on: in JSON, a URL, HTML, a `repr`, or with other separators."""
    plain = Folded(value).text
    forms = {
        plain,
        json.dumps(plain, ensure_ascii=False)[1:-1],
        repr(plain)[1:-1],
        escape(plain),
        quote(value),
        quote_plus(value),
    }
    either = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
    if name.startswith(_NUMBERS):
        either += "|" + r"[-. ()ー]{0,2}".join(re.findall(r"\d", plain))
    elif len(plain) < 8 and plain.isascii():  # Ann is not in Annual, and Will is not will
        return re.compile(rf"(?<![A-Za-z0-9])(?:{either})(?![A-Za-z0-9])")
    return re.compile(either, re.I)
