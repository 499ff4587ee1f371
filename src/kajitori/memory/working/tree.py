"""This module folds a note's stored operations into a tree in which each value knows who wrote it.

An operation finds an item of a list by a number that the item keeps, and not by its place or its text. So it still
means the same item when the rows of a deleted run are gone, or when two items are alike.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kajitori.core.labels import Label
from kajitori.memory.working.changes import Change, Step, exactly, is_entry, name_of, places, same

SEPARATORS = re.compile(r"[;；,，、\s]*")
# For the items that a change by name adds. They would shift if a row were deleted, so no operation uses them.
_FIRST_UNNUMBERED = -(2**62)
_UNNUMBERED = itertools.count(_FIRST_UNNUMBERED)


@dataclass(frozen=True, slots=True)
class Source:
    """A source is the run that wrote a value, or None for a person, and the label that it had."""

    run: str | None
    label: Label


class Operation(NamedTuple):
    """An operation is one stored edit of the tree.

    `put` writes a value, `part` one line of a text, and `open` an entry's name. `clear` with `[]` empties a place.

    `set`, `add` and any other `clear` are changes by name, which notes stored before items had numbers consist of.
    """

    how: Literal["put", "part", "open", "clear", "set", "add"]
    path: Sequence[Step]
    value: Any = None

    def shown(self, is_own: bool) -> list[Change]:
        """Returns the changes as a note's history has them."""
        how, path, value = self
        if how == "open":
            return []
        if how == "clear":
            return [Change(how, path, value or None)]
        if how in ("set", "add"):
            return [Change("set" if how == "set" else "add", path, value)]
        if isinstance(path[-1], int):
            return [Change("add" if is_own else "keep", path[:-1], value)]
        return [Change("set" if is_own else "keep", path, value)]


@dataclass(slots=True, eq=False)
class Node:
    children: dict[Any, Node] | None = None
    """By key, or in a list by number."""
    is_list: bool = False
    value: Any = None
    by: list[Source] = field(default_factory=list)
    """Who wrote the value, or the name of an entry, and then who has said it again."""
    parts: dict[int, tuple[str, Source]] = field(default_factory=dict)
    """In place of `value`, for a text whose lines have different writers."""

    @classmethod
    def of(cls, value: Any, by: Source) -> Node:
        if value and isinstance(value, dict):
            return cls({key: cls.of(inner, by) for key, inner in value.items()})
        if value and isinstance(value, list):
            return cls({next(_UNNUMBERED): cls.of(item, by) for item in value}, is_list=True)
        return cls(value=value, by=[by])

    @property
    def is_dict(self) -> bool:
        return self.children is not None and not self.is_list

    @property
    def is_empty(self) -> bool:
        return not (self.by or self.parts) if self.children is None else not self.children

    def items(self) -> list[tuple[Any, Node]]:
        found = list((self.children or {}).items())
        return sorted(found, key=lambda item: item[0]) if self.is_list else found

    def plain(self) -> Any:
        if self.is_list:
            return [child.plain() for _, child in self.items()]
        if self.children is not None:
            return {key: child.plain() for key, child in self.children.items()}
        if not self.parts:
            return self.value
        text = "".join(text for text, _ in self.parts.values())
        return text if 0 in self.parts else SEPARATORS.sub("", text, count=1)

    def sources(self) -> Iterator[Source]:
        yield from self.by[:1]
        yield from (by for _, by in self.parts.values())
        for _, child in self.items():
            yield from child.sources()

    def become(self, other: Node) -> None:
        self.children, self.is_list, self.value = other.children, other.is_list, other.value
        self.by, self.parts = other.by, other.parts


def to_data(root: Node) -> Any:
    """Returns the tree as JSON can hold it, with each of its sources once."""
    sources: dict[Source, int] = {}

    def number(source: Source) -> int:
        return sources.setdefault(source, len(sources))

    def encoded(node: Node) -> Any:
        children = None if node.children is None else [(key, encoded(child)) for key, child in node.items()]
        parts = [(at, text, number(by)) for at, (text, by) in node.parts.items()]
        return children, node.is_list, node.value, [*map(number, node.by)], parts

    return encoded(root), [(source.run, source.label.to_data()) for source in sources]


def from_data(data: Any) -> Node:
    sources = [Source(run, Label.from_data(label)) for run, label in data[1]]

    def place(key: Any) -> Any:
        """Draws the number of an unnumbered item again, so that it stays before those that this process adds."""
        return next(_UNNUMBERED) if isinstance(key, int) and key < _FIRST_UNNUMBERED // 2 else key

    def decoded(children: Any, is_list: bool, value: Any, by: list[int], parts: list[Any]) -> Node:
        inside = None if children is None else {place(key): decoded(*child) for key, child in children}
        writers = [sources[number] for number in by]
        return Node(inside, is_list, value, writers, {at: (text, sources[by]) for at, text, by in parts})

    return decoded(*data[0])


def apply(root: Node, operations: Iterable[tuple[Source, Operation]]) -> None:
    """Applies one version's operations. What they empty keeps its place until the last, as it may be filled again."""
    emptied: list[Sequence[Step]] = []
    for by, operation in operations:
        how, path, value = operation
        if how == "clear" and value == []:
            if len(trail := _trail(root, path)) > len(path):
                trail[-1].become(Node())
                emptied.append(path)
        elif how == "open":
            if by not in (node := _made(root, [*path, ""], by)).by[-1:]:
                node.by.append(by)
            emptied.append(path)
        elif how == "part":
            node = _child(_made(root, path[:-1], by), path[-2])
            node.become(Node(parts=node.parts))
            node.parts[int(str(path[-1]))] = (value, by)
        elif how == "put":
            node = _child(_made(root, path, by), path[-1])
            if node.by and node.children is None and exactly(node.value) == exactly(value):
                node.by.append(by)
            else:
                node.become(Node.of(value, by))
        else:
            _apply_by_name(root, operation, by)
    for path in emptied:
        trail = _trail(root, path)
        for above, step, node in reversed(list(zip(trail, path, trail[1:], strict=False))):
            if node.is_empty and above.children:
                del above.children[step]


def _trail(root: Node, path: Sequence[Step]) -> list[Node]:
    """Returns the nodes from the root along a path, as far as it leads."""
    trail = [root]
    for step in path:
        if (child := (trail[-1].children or {}).get(step)) is None:
            break
        trail.append(child)
    return trail


def _made(root: Node, path: Sequence[Step], by: Source) -> Node:
    """Returns the node that holds the end of a path, made if need be."""
    node = root
    for depth, (step, following) in enumerate(itertools.pairwise(path)):
        node, is_list = _child(node, step), isinstance(following, int)
        if node.children is None or node.is_list != is_list:
            node.become(Node({}, is_list, by=[by] if not is_list and has_own_name(path[: depth + 1]) else []))
    return node


def has_own_name(path: Sequence[Step]) -> bool:
    """Tells whether the key of the object at this path is text that its writer chose. Those at the top are headings."""
    return len(path) > 1 and isinstance(path[-1], str)


def _child(node: Node, step: Step) -> Node:
    assert node.children is not None
    return node.children.setdefault(step, Node())


def _apply_by_name(root: Node, operation: Operation, by: Source) -> None:
    how, path, value = operation
    trail = [root]
    for step, following in itertools.pairwise(path):
        child = _get(trail[-1], step)
        if child is None or child.children is None:
            if how == "clear":
                return
            child = _put(trail[-1], step, Node({}, isinstance(following, dict)), by)
        if how != "clear" and len(trail) > 1:
            child.by = child.by or [by]
        trail.append(child)
    held = _get(trail[-1], path[-1])
    items = [] if held is None else [item for _, item in held.items()] if held.is_list else [held]
    alike = [item for item in items if same(item.plain()) == same(value)]
    if how == "clear":
        if held and not alike and isinstance(text := held.plain(), str):  # it is shown just as a list is
            items = [Node.of(item.strip(), next(held.sources())) for item in text.split(";")]
            alike, held = [item for item in items if same(item.value) == same(value)], _listed(items)
        if held and value is not None and (left := [item for item in items if item not in alike]):
            _put(trail[-1], path[-1], _listed(left) if held.is_list else held, by)
        else:
            _remove(trail, path)
        return
    # A run that only says again what is there changes no label. A person who did so vouched for it.
    writer = next(alike[0].sources()) if alike and by.run else by
    if how == "set":
        _put(trail[-1], path[-1], Node.of(value, writer), by)
        return
    for item in alike if writer is by else ():
        item.become(Node.of(item.plain(), by))
    _put(trail[-1], path[-1], _listed(items if alike else [*items, Node.of(value, by)]), by)


def _listed(items: list[Node]) -> Node:
    return Node({next(_UNNUMBERED): item for item in items}, is_list=True)


def _remove(trail: list[Node], path: Sequence[Step]) -> None:
    for node, step in reversed(list(zip(trail, path, strict=True))):
        (node.children or {}).pop(_place(node, step), None)
        if node.children:
            break


def _place(node: Node, step: Step) -> Any:
    if node.is_list:
        return next((at for at, entry in node.items() if is_entry(entry.plain(), step)), None)
    return next(iter(places(node.children, step)), None)


def _get(node: Node, step: Step) -> Node | None:
    return (node.children or {}).get(_place(node, step))


def _put(node: Node, step: Step, child: Node, by: Source) -> Node:
    assert node.children is not None
    if (place := _place(node, step)) is None:
        place = next(_UNNUMBERED) if node.is_list else name_of(step)
        if node.is_list and child.children is not None and child.is_dict:
            child.children |= Node.of(step if isinstance(step, dict) else {"name": step}, by).children or {}
    node.children[place] = child
    return child
