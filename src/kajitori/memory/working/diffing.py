"""This module finds the operations that turn a note into other data.

Whatever is unchanged keeps its writer, wherever it moves.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kajitori.core.errors import UsageError
from kajitori.core.labels import Label
from kajitori.memory.working.changes import MAX_VALUE_CHARACTERS, as_text, exactly, naming_of
from kajitori.memory.working.tree import SEPARATORS, Node, Operation, Source, has_own_name

Path = tuple[Any, ...]
_ITEM = re.compile(r"[;；,，、\s]*+(?:[^;；,，、\n]|(?<=\d)[,，](?=\d{3}))++(?:[;；,，、\s]++\Z)?")
_NO_TEXT = "\0\0"
_GRAM = 4  # characters
_FEWEST_GRAMS = 3
_MOST_ALIKE = 50


@dataclass(eq=False)
class _Piece:
    """A piece keeps its writer if it turns up again. It is a value, an entry's name, or a line or item of a text."""

    text: str
    by: list[Source]
    is_taken: bool = False


class Diff:
    def __init__(self, root: Node, editor: Source) -> None:
        self._root, self._editor = root, editor
        self._clears: list[tuple[Source, Operation]] = []
        self._writes: list[tuple[Source, Operation]] = []
        self._was: dict[Node, Node] = {}
        self._new: list[tuple[Node, Path]] = []
        self._loose: dict[tuple[Path | None, str], deque[_Piece]] = defaultdict(deque)

    @property
    def operations(self) -> list[tuple[Source, Operation]]:
        return [*self._clears, *self._writes]

    def change_to(self, data: dict[str, Any]) -> None:
        new = self._follow(self._root, data, ()) if data else Node({})
        # A value that a model puts in another field is its own claim. One that a person moves is still the same.
        may_move = self._editor.run is None and self._editor.label.trust == "trusted"
        pieces = [(node, field, _pieces(node, field)) for node, field in self._new]
        for anywhere in (False, True)[: 1 + may_move]:
            for _, field, each in pieces:
                for piece in each:
                    self._inherit(piece, None if anywhere else field)
        if may_move:
            self._inherit_doubt([piece for _, _, each in pieces for piece in each if not piece.by])
        for node, _, each in pieces:
            writers = [piece.by or [self._editor] for piece in each]
            if all(by == writers[0] for by in writers):
                node.by = writers[0]
            else:
                runs = itertools.groupby(each, lambda piece: (piece.by or [self._editor])[0])
                node.parts = {
                    at: ("".join(piece.text for piece in run), by) for at, (by, run) in enumerate(runs)
                }
        self._change(self._root, new, ())

    def repeat(self, paths: Iterable[Path]) -> None:
        """Records that the editor says these values again. A path has the places of items, and not their numbers."""
        for path in paths:
            node, numbered = self._root, []
            for step in path:
                step, node = node.items()[step] if node.is_list else (step, (node.children or {})[step])
                numbered.append(step)
            if node.children is None and not node.parts and not any(map(_is_unnumbered, numbered)):
                self._write(self._editor, "put", numbered, node.value)

    def vouch(self) -> None:
        for key, node in self._root.items():
            self._clear((key,))
            self._build(_vouched(node, self._editor.label), (key,))

    def _follow(self, old: Node | None, value: Any, field: Path) -> Node:
        """Returns the tree for `value`, with the old nodes that stay. A list's plain items share one `field`."""
        if old and exactly(old.plain()) == exactly(value):
            return old
        if value and isinstance(value, dict):
            held = dict(old.items()) if old and old.is_dict else {}
            new = Node({key: self._follow(held.pop(key, None), value[key], (*field, key)) for key in value})
            left = [(node, (*field, key)) for key, node in held.items()]
        elif value and isinstance(value, list):
            held = dict(enumerate(node for _, node in old.items())) if old and old.is_list else {}
            pairs = _aligned([node.plain() for node in held.values()], value)
            items = (
                self._follow(
                    held.pop(pairs.get(at), None), item, (*field, at) if isinstance(item, dict) else field
                )
                for at, item in enumerate(value)
            )
            new = Node(dict(enumerate(items)), is_list=True)
            left = [(node, (*field, None) if node.is_dict else field) for node in held.values()]
        else:
            new, left = Node(value=list(value) if isinstance(value, tuple) else value), []
        if old and new.children is not None and (old.is_dict, old.is_list) == (new.is_dict, new.is_list):
            self._was[new], new.by = old, old.by if old.is_dict else []
        else:
            left += [(old, field)] if old else []
            if any(len(as_text(each)) > MAX_VALUE_CHARACTERS for each in (*field[-1:], new.value)):
                raise UsageError(
                    f"A value in memory may have {MAX_VALUE_CHARACTERS:,} characters at most. Shorten it."
                )
            if new.children is None or (new.is_dict and has_own_name(field)):
                self._new.append((new, field))
        for node, place in left:
            self._loosen(node, place)
        return new

    def _loosen(self, node: Node, field: Path) -> None:
        for piece in _pieces(node, field) if node.by or node.parts else ():
            for place in (field, None):
                self._loose[place, _spelling(piece)].append(piece)
        for step, child in node.items():
            self._loosen(child, field if node.is_list and not child.is_dict else (*field, step))

    def _inherit(self, piece: _Piece, place: Path | None) -> None:
        loose = self._loose[place, _spelling(piece)]
        while loose and not piece.by:
            if not (found := loose.popleft()).is_taken:
                piece.by, found.is_taken = found.by, True

    def _inherit_doubt(self, pieces: list[_Piece]) -> None:
        """Leaves an untrusted text with its writer if a person has only touched it up."""
        holders: dict[str, list[_Piece]] = defaultdict(list)
        sizes: dict[_Piece, int] = {}
        for (place, _), loose in self._loose.items():
            for old in loose if place is None else ():
                if not old.is_taken and old.by[0].label.trust == "untrusted":
                    sizes[old] = len(grams := _grams(old))
                    for gram in grams:
                        holders[gram].append(old)
        for piece in pieces if holders else ():
            grams = _grams(piece)
            shared = Counter(old for gram in grams for old in holders[gram][:_MOST_ALIKE])
            for old, count in shared.most_common():
                if count >= max(_FEWEST_GRAMS, min(len(grams), sizes[old]) / 2):
                    piece.by = old.by[:1]
                    break

    def _change(self, old: Node | None, new: Node, path: Path) -> None:
        if old is new:
            return
        if old and old.is_dict and new.is_dict:
            self._change_fields(old, new, path)
        elif old and old.is_list and new.is_list and (numbers := self._numbers(old, new)):
            kept = {self._was.get(item, item) for _, item in new.items()}
            held = {number: item for number, item in old.items() if item in kept}
            for number, item in old.items():
                if item not in kept:
                    self._clear((*path, number))
            for number, (_, item) in zip(numbers, new.items(), strict=True):
                self._change(held.get(number), item, (*path, number))
        else:
            # A plain value is written over, so that the one before comes back if its writer is deleted.
            is_plain = old and old.children is None and new.children is None and new.by == [self._editor]
            if old and not is_plain:
                self._clear(path)
            self._build(new, path)

    def _change_fields(self, old: Node, new: Node, path: Path) -> None:
        held, start = dict(old.items()), len(self._writes)
        for key, child in new.items():
            self._change(held.pop(key, None), child, (*path, key))
        for key in held:
            self._clear((*path, key))
        if not any(by is self._editor for by, _ in self._writes[start:]):
            return
        # What the editor wrote needs the entry's name if the run that gave the name is deleted. It keeps its label.
        names = [(old, Operation("open", path))] if old.by else []
        for key in naming_of(new.plain()) if path and isinstance(path[-1], int) else ():
            if (name := dict(old.items()).get(key)) is dict(new.items())[key] and name.children is None:
                names += [(name, Operation("put", (*path, key), name.value))] if name.by else []
        self._writes[start:start] = [
            (Source(self._editor.run, name.by[0].label), operation)
            for name, operation in names
            if all(by.run != self._editor.run for by in name.by)
        ]

    def _numbers(self, old: Node, new: Node) -> list[int] | None:
        """Returns a rising number for each item, where those that stay keep theirs, or None if all must be new."""
        held = {item: number for number, item in old.items()}
        if any(map(_is_unnumbered, held.values())):
            return None
        numbers = [0]
        for _, item in new.items():
            numbers.append(held.get(self._was.get(item, item), numbers[-1] + 1))
            if numbers[-1] <= numbers[-2]:
                return None
        return numbers[1:]

    def _build(self, node: Node, path: Path) -> None:
        for at, (text, by) in enumerate(node.parts.values()):
            self._write(
                by, "part", (*path, at), text if at or 0 in node.parts else SEPARATORS.sub("", text, 1)
            )
        for by in node.by:
            if node.children is None:
                self._write(by, "put", path, node.value)
            elif node.is_dict:
                self._write(by, "open", path)
        for at, (key, child) in enumerate(node.items(), 1):
            self._build(child, (*path, at if node.is_list else key))

    def _write(self, by: Source, how: Any, path: Sequence[Any], value: Any = None) -> None:
        self._writes.append((by, Operation(how, path, value)))

    def _clear(self, path: Path) -> None:
        self._clears.append((self._editor, Operation("clear", path, [])))


def _is_unnumbered(step: Any) -> bool:
    return isinstance(step, int) and step < 0


def _pieces(node: Node, field: Path) -> list[_Piece]:
    if node.parts:
        return [_Piece(item, [by]) for text, by in node.parts.values() for item in _items(text)]
    if node.children is not None:
        return [_Piece(f"\0{field[-1]}", node.by)]
    if not isinstance(node.value, str):
        return [_Piece(f"{_NO_TEXT}{field[-1]} {exactly(node.value)}", node.by)]
    return [_Piece(item, node.by) for item in _items(node.value)]


def _items(text: str) -> list[str]:
    """Splits a text into items, each with the separator before it, so that they add up to the text."""
    items = [] if SEPARATORS.fullmatch(text) else _ITEM.findall(text)
    return items if items and "".join(items) == text else [text]


def _spelling(piece: _Piece) -> str:
    return as_text(piece.text).strip(";；,，、 ")


def _grams(piece: _Piece) -> list[str]:
    text = "" if piece.text.startswith(_NO_TEXT) else _spelling(piece).casefold()
    return list(dict.fromkeys(text[at : at + _GRAM] for at in range(len(text) - _GRAM + 1)))


def _vouched(node: Node, label: Label) -> Node:
    return replace(
        node,
        children=node.children and {key: _vouched(child, label) for key, child in node.children.items()},
        by=[Source(by.run, label) for by in node.by],
        parts={at: (text, Source(by.run, label)) for at, (text, by) in node.parts.items()},
    )


def _aligned(old: list[Any], new: list[Any]) -> dict[int, int]:
    """Maps each new item that is an old one, as it was or edited, to the index of that."""
    before, after = [*map(exactly, old)], [*map(exactly, new)]
    shared = min(len(old), len(new))
    # The ends first, so that of two equal items the one whose neighbours stay is the one that stays.
    start = next((at for at in range(shared) if before[at] != after[at]), shared)
    end = next((at for at in range(shared - start) if before[~at] != after[~at]), shared - start)
    pairs = {at: at for at in range(start)} | {len(new) + ~at: len(old) + ~at for at in range(end)}
    free: dict[str, deque[int]] = defaultdict(deque)
    for at in range(start, len(old) - end):
        free[before[at]].append(at)
    for at in range(start, len(new) - end):
        if free[after[at]]:
            pairs[at] = free[after[at]].popleft()
    taken, holders = set(pairs.values()), defaultdict(list)
    for at, item in enumerate(old):
        for fact in _facts(item) if at not in taken else ():
            holders[fact].append(at)
    votes: Counter[tuple[int, int]] = Counter()
    for at, item in enumerate(new):
        for fact in _facts(item) if at not in pairs else ():
            # A field that few entries share, such as a name, says most.
            votes.update(
                {(at, other): 1 + _MOST_ALIKE // len(holders[fact]) for other in holders[fact][:_MOST_ALIKE]}
            )
    for (at, other), _ in votes.most_common():
        if at not in pairs and other not in taken:
            pairs[at] = other
            taken.add(other)
    return pairs


def _facts(item: Any) -> Iterator[str]:
    if isinstance(item, dict):
        for key, value in item.items():
            yield from (f"{key}\0{fact}" for fact in [*_facts(value)] or [exactly(value)])
        yield from (f"\0{key}\0{exactly(value)}" for key, value in naming_of(item).items())
    elif isinstance(item, list):
        yield from map(exactly, item)
