"""This module treats a note as nested data: what changes can be asked of it, and how its parts are named."""

from __future__ import annotations

import contextlib
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_jsonable_python

from kajitori.core.errors import UsageError
from kajitori.core.text import dump

MAX_DEPTH = 8
MAX_VALUE_CHARACTERS = 4_000
UNIQUE = ("id", "key", "email")
_NAME = re.compile("name|.*(_name|Name)|名前|氏名")
_NUMBERED = re.compile(r"(.+?) ?#([1-9][0-9]{0,5})")

Step = str | int | dict[str, Any]
"""A key, the number of a list's item, or `{"name": "Sato"}` for that entry of a list."""


class Change(NamedTuple):
    """A change is one edit of a note.

    `add` appends to a list. `clear` with a value removes that item, and without one the whole field.

    In a note's history, `keep` is what an update put in another place, and did not write.
    """

    how: Literal["set", "add", "clear", "keep"]
    path: Sequence[Step]
    value: Any = None


def same(name: Any) -> str:
    """Returns one spelling for `Sato Taro`, `sato  taro` and their full-width forms."""
    if isinstance(name, dict):
        name = name_of(name)
    return "".join(unicodedata.normalize("NFKC", as_text(name)).casefold().split())


def exactly(value: Any) -> str:
    """Returns a text that is equal for equal JSON, where Python would take `1` for `True`."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(as_text, value))
    return " ".join((value if isinstance(value, str) else dump(value).decode()).split())


def is_blank(value: Any) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def changes_in(data: Any) -> list[Change]:
    """Returns what merges `data` into a note. A blank says nothing, so an empty template erases nothing."""
    return [Change("set", (), data)] if _says_something(data := as_data(data)) else []


def as_data(value: Any, names: int = 0, lists: int = 0) -> Any:
    """Returns a value as JSON has it, but for a tuple, which is one value and not a list that is added to."""
    if max(names, lists) > MAX_DEPTH:
        raise UsageError(f"A note may nest {MAX_DEPTH} deep at most.")
    if isinstance(value, dict):
        return {str(key): as_data(inner, names + 1, lists) for key, inner in value.items()}
    if isinstance(value, list | set | frozenset | tuple):
        items = [as_data(item, names, lists + 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value if isinstance(value, str) else to_jsonable_python(value)


def _says_something(data: Any) -> bool:
    if isinstance(data, dict):
        return any(map(_says_something, data.values()))
    return not (all(map(is_blank, data)) if isinstance(data, list) else is_blank(data))


def retyped(edited: Any, old: list[Any]) -> Any:
    """Retypes data that was read back as text: `3` is a number again if one of the `old` values of its field is."""
    old = _flat(old)
    if isinstance(edited, dict):
        entries = [each for each in old if isinstance(each, dict)]
        return {
            key: retyped(value, [each[key] for each in entries if key in each])
            for key, value in edited.items()
        }
    if isinstance(edited, list):
        return [retyped(item, old) for item in edited]
    if isinstance(edited, str) and edited not in old and not all(isinstance(each, str) for each in old):
        with contextlib.suppress(ValueError):
            if not isinstance(value := from_json(edited, allow_inf_nan=False), str | dict | list):
                return value
    return edited


def _flat(values: list[Any]) -> list[Any]:
    return [each for value in values for each in (_flat(value) if isinstance(value, list) else [value])]


def lookup(note: Any, path: Sequence[Step]) -> Any:
    for step in path:
        note = note[found[0]] if (found := places(note, step)) else None
    return note


def sections(
    note: dict[str, Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Yields each entry's plain fields, under the names that lead to it."""
    inner: list[tuple[tuple[str, ...], dict[str, Any]]] = []
    fields = {}
    for key, value in note.items():
        if isinstance(value, dict):
            inner.append(((*path, key), value))
        elif isinstance(value, list) and all(map(naming_of, value)):
            inner += [((*path, key, name_of(item)), item) for item in value]
        else:
            fields[key] = value
    if fields:
        yield path, fields
    for below, value in inner:
        yield from sections(value, below)


def name_of(step: Step) -> str:
    if not isinstance(step, dict):
        return str(step)
    naming = naming_of(step)
    names = (
        [value for key, value in naming.items() if key not in UNIQUE] or list(naming.values())[:1] or [step]
    )
    return " ".join(map(as_text, names))


def naming_of(entry: Any) -> dict[str, Any]:
    """Returns the fields that say which entry of a list this is. A title does only where nothing else can."""
    given = (
        {key: value for key, value in entry.items() if not is_blank(value)} if isinstance(entry, dict) else {}
    )
    naming = {key: value for key, value in given.items() if key in UNIQUE or _NAME.fullmatch(key)}
    return naming or {key: value for key, value in given.items() if key == "title"}


def is_entry(entry: Any, step: Step) -> bool:
    naming = naming_of(entry)
    if not isinstance(step, dict):
        return same(step) in map(same, [entry, *naming.values()])
    agree = {key: same(value) == same(naming[key]) for key, value in step.items() if key in naming}
    return any(agree.get(key) for key in UNIQUE) or (bool(agree) and all(agree.values()))


def places(container: Any, step: Step) -> list[Any]:
    """Returns the keys or indexes that a step may mean. `Sato #2` is the second of that name."""
    if isinstance(container, dict):
        if isinstance(step, str) and step in container:
            return [step]
        return [key for key in container if same(key) == same(step)][:1]
    if not isinstance(container, list):
        return []
    found = [at for at, entry in enumerate(container) if is_entry(entry, step)]
    if not found and isinstance(step, str) and (numbered := _NUMBERED.fullmatch(step)):
        return places(container, numbered[1])[int(numbered[2]) - 1 :][:1]
    return [at for at in found if container[at] == step] or found
