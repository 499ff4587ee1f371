"""This module treats a note as nested data: how its parts are named, and how changes are merged into it.

Nothing that is given twice is merged with itself.
"""

from __future__ import annotations

import contextlib
import copy
import json
import re
import unicodedata
from collections import Counter, defaultdict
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
Path = tuple[Any, ...]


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


class Draft:
    """A draft is a copy of a note's data, to be changed."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = copy.deepcopy(data)
        self.replaced: list[Any] = []
        self.repeated: list[Path] = []
        """The keys and indexes of the values that were given, and were there already."""

    def apply(self, change: Change) -> None:
        how, path, value = change
        if how == "clear":
            self._remove(self.data, path, value)
            return
        value = _Appended(value) if how == "add" else value
        for step in reversed(path):
            value = {step: value}
        self.data = self._merged(self.data, value, ())

    def _merged(self, held: Any, given: Any, path: Path) -> Any:
        if isinstance(given, _Appended):
            return [*_as_list(held), given.value]
        if isinstance(given, dict):
            return self._fields(held, given, path)
        if isinstance(given, list):
            return self._items(held, [item for item in given if not is_blank(item)], path)
        if is_blank(given):
            return held
        if exactly(held) == exactly(given):
            self.repeated.append(path)
        elif not is_blank(held) and same(held) not in same(given):
            self.replaced.append(held)
        return given

    def _fields(self, held: Any, given: dict[str, Any], path: Path) -> Any:
        if isinstance(held, list):  # a path names its entries
            for name, value in given.items():
                if (at := _only(held, name)) is not None:
                    held[at] = self._merged(held[at], value, (*path, at))
                elif not is_blank(new := self._merged(None, value, path)):
                    held.append({"name": name, **new} if isinstance(new, dict) else new)
            return held
        fields = held if isinstance(held, dict) else {}
        others = {same(key): key for key in reversed(fields) if key not in given}
        for name, value in given.items():
            key = name if name in fields else others.pop(same(name), name)
            if not is_blank(new := self._merged(fields.get(key), value, (*path, key))):
                fields[key] = new
        return fields or held

    def _items(self, held: Any, given: list[Any], path: Path) -> Any:
        items = _as_list(held)
        matched = _matched(items, given)
        for number, item in enumerate(given):
            if (at := matched.get(number)) is None:
                items.append(self._merged(None, item, path) if naming_of(item) else item)
            elif naming_of(item):
                items[at] = self._merged(items[at], item, (*path, at))
            else:
                self.repeated.append((*path, at))
        return items if given else held

    def _remove(self, holder: Any, path: Sequence[Step], value: Any) -> None:
        if (at := _only(holder, path[0])) is None:
            return
        held = holder[at]
        if path[1:]:
            self._remove(held, path[1:], value)
        elif value is not None and same(value) != same(held):
            # A text is shown just as a list is.
            items = [item.strip() for item in held.split(";")] if isinstance(held, str) else _as_list(held)
            if (found := _only(items, value)) is not None:
                holder[at] = [*items[:found], *items[found + 1 :]]
        else:
            holder[at] = None
        if is_blank(holder[at]):
            del holder[at]


class _Appended:
    def __init__(self, value: Any) -> None:
        self.value = value


def rebased(base: Any, wanted: Any, now: Any) -> Any:
    """Returns `wanted`, which was made from `base`, with what has become of that since. A blank field is left out."""
    if exactly(base) == exactly(wanted):
        return now
    if isinstance(wanted, dict):
        was, held = (each if isinstance(each, dict) else {} for each in (base, now))
        fields = {key: rebased(was.get(key), wanted.get(key), held.get(key)) for key in {**held, **wanted}}
        return {key: value for key, value in fields.items() if not is_blank(value)}
    if not isinstance(wanted, list):
        return wanted
    old, new = (Counter(map(exactly, _as_list(each))) for each in (base, now))
    gone, come = old - new, new - old
    return [
        *(item for item in wanted if not _take(gone, item)),
        *(item for item in _as_list(now) if _take(come, item)),
    ]


def _take(counts: Counter[str], item: Any) -> bool:
    counts[text := exactly(item)] -= 1
    return counts[text] >= 0


def _as_list(held: Any) -> list[Any]:
    return held if isinstance(held, list) else [] if held is None else [held]


def _only(holder: Any, step: Step) -> Any:
    """Returns the place that a step means, which of items that are quite alike is the last."""
    found = places(holder, step)
    if len({exactly(holder[at]) for at in found}) > 1:
        name = name_of(step)
        raise UsageError(f"{len(found)} entries are called {name}. Say which, as in '{name} #2'.")
    return found[-1] if found else None


def _matched(held: list[Any], given: list[Any]) -> dict[int, int]:
    """Maps each given item that speaks of a held one to the index of that. No two speak of the same."""
    matched: dict[int, int] = {}
    for spelling in (exactly, _loosely):
        free, taken = defaultdict(list), set(matched.values())
        for at in reversed(range(len(held))):
            if at not in taken and (text := spelling(held[at])):
                free[text].append(at)
        for number, item in enumerate(given):
            if number not in matched and free[text := spelling(item)]:
                matched[number] = free[text].pop()
    taken, called = set(matched.values()), defaultdict(list)
    for at, entry in enumerate(held):
        for key, value in naming_of(entry).items() if at not in taken else ():
            called[key, same(value)].append(at)
    rivals: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, item in enumerate(given):
        if number not in matched and (naming := naming_of(item)):
            near = {at for key, value in naming.items() for at in called[key, same(value)]}
            rivals[tuple(at for at in sorted(near) if _is_about(naming, held[at]))].append(number)
    for candidates, numbers in rivals.items():
        left = [at for at in candidates if at not in taken]
        pairs = _paired({number: given[number] for number in numbers}, {at: held[at] for at in left})
        matched |= pairs
        taken.update(pairs.values())
    return matched


def _loosely(item: Any) -> str:
    return "" if naming_of(item) else same(as_text(item))


def _is_about(naming: dict[str, Any], entry: Any) -> bool:
    """Tells whether a given entry speaks of a held one. Two people may share an address, but one has a single id."""
    first = next((key for key in UNIQUE if key in naming and key in naming_of(entry)), None)
    return same(naming[first]) == same(entry[first]) if first else is_entry(entry, naming)


def _paired(given: dict[int, Any], held: dict[int, Any]) -> dict[int, int]:
    """Pairs entries of one name by the other fields that they agree in, and else only if the numbers are even."""
    pairs: dict[int, int] = {}
    for number, item in given.items():
        scores = {
            at: sum(key in entry and same(entry[key]) == same(value) for key, value in item.items())
            for at, entry in held.items()
        }
        best = [at for at, score in scores.items() if score == max(scores.values())]
        if len(best) == 1 and scores[best[0]] > len(naming_of(item)):
            pairs[number] = best[0]
            del held[best[0]]
    left = [number for number in given if number not in pairs]
    if len(left) == len(held):
        return pairs | dict(zip(left, held, strict=True))
    if 0 < len(left) < len(held):
        raise UsageError(
            f"{len(held)} entries are called {name_of(given[left[0]])}. Give a field that tells which is meant, "
            "or give them all in their order, with any new one last."
        )
    return pairs
