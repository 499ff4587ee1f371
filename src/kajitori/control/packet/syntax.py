"""YAML or JSON text to plain data in which every scalar is text, with the line of each value.

The data is built from the parser's events, so that `no`, `1.10` and `2026-12-01` stay as they were written and
the limits apply before anything is expanded.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from os import PathLike, fspath
from typing import Any, Literal

from pydantic import BaseModel

from kajitori.control.packet.problems import Place, Problem, bare, dotted, quotable
from kajitori.core.text import mend

MAX_BYTES = 2_000_000
MAX_DEPTH = 32
MAX_VALUES = 50_000

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}\n]|[^\s\[\]{},:"]+')
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "timestamp", "map", "seq")}
_TOO_DEEP = f"It is nested over {MAX_DEPTH} levels deep."
_QUOTE = "Put quotes around a value that starts with *, !, @, ` or {, or that holds a colon and a space."


@dataclass(frozen=True, slots=True)
class _Event:
    kind: Literal["map", "list", "end", "text", "alias"]
    line: int
    text: str | None = None
    anchor: str | None = None


def parse(text: str) -> tuple[Any, dict[Place, int]]:
    """The data, and the line of each place in it, with keys in their `bare` spelling. Raises `Problem`."""
    builder = _Builder(_json_events(text) if _is_json(text) else _yaml_events(text))
    return builder.document(), builder.lines


def plain(data: Any) -> Any:
    """A Python object as `parse` would have given it, within the same limits."""
    budget = _Budget()

    def convert(value: Any, place: Place) -> Any:
        budget.spend(1, len(value) if isinstance(value, str) else 0, len(place))
        if isinstance(value, BaseModel):
            value = dict(value)
        if isinstance(value, Mapping):
            return {mend(str(key)): convert(each, (*place, str(key))) for key, each in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            items = value if isinstance(value, list | tuple) else sorted(value, key=str)
            return [convert(each, (*place, index)) for index, each in enumerate(items)]
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, date):
            return value.isoformat()
        if isinstance(value, str | int | float | PathLike):
            return mend(str(fspath(value) if isinstance(value, PathLike) else value))
        if value is not None:
            raise Problem(f"{dotted(place)} is a {type(value).__name__}.", "Give text, a list or a mapping.")
        return None

    return convert(data, ())


class _Budget:
    def __init__(self) -> None:
        self.values = self.characters = 0

    def spend(self, values: int, characters: int, depth: int, line: int | None = None) -> None:
        self.values += values
        self.characters += characters
        if depth > MAX_DEPTH:
            raise Problem(_TOO_DEEP, "Flatten it.", line=line)
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise Problem(
                f"It holds over {MAX_VALUES:,} values or {MAX_BYTES:,} characters, aliases included.",
                "Keep only what this run needs.",
                line=line,
            )


class _Builder:
    def __init__(self, events: Iterator[_Event]) -> None:
        self.events = events
        self.lines: dict[Place, int] = {}
        self.anchors: dict[str | None, Any] = {}
        self.budget = _Budget()

    def document(self) -> Any:
        data = None
        for event in self.events:
            if data is None:
                data = self.value(event, ())
            elif event.kind != "text" or event.text is not None:  # a closing `---` starts an empty document
                raise Problem(
                    "A second document starts here.", "Keep one document in a file.", line=event.line
                )
        return data

    def value(self, event: _Event, place: Place) -> Any:
        self.lines.setdefault(place, event.line)
        self.budget.spend(1, len(event.text or ""), len(place), event.line)
        value: Any
        if event.kind == "alias":
            if event.anchor not in self.anchors:
                raise Problem("A value starts with *, but names no earlier anchor.", _QUOTE, line=event.line)
            self.charge(self.anchors[event.anchor], len(place), event.line)
            return self.anchors[event.anchor]
        if event.kind == "map":
            value = self.mapping(place)
        elif event.kind == "list":
            value = [self.value(each, (*place, index)) for index, each in enumerate(self.members())]
        else:
            value = event.text and mend(event.text)
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def members(self) -> Iterator[_Event]:
        while (event := next(self.events)).kind != "end":
            yield event

    def mapping(self, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self.members():
            if event.kind != "text":
                raise Problem("A field's name must be text.", _QUOTE, line=event.line)
            key = mend(event.text or "")
            inner = (*place, bare(key))
            if key in own:
                message = f"{quotable(key)} is given twice, first on line {self.lines[inner]}."
                raise Problem(message, "Join the two into one.", line=event.line)
            self.lines.setdefault(inner, event.line)
            self.budget.spend(0, len(key), 0, event.line)
            own[key] = self.value(next(self.events), inner)
        merged = own.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise Problem("<< merges mappings only.", "Remove it.", line=self.lines[*place, "<<"])
            own.update({key: value for key, value in base.items() if key not in own})
        return own

    def charge(self, value: Any, depth: int, line: int) -> None:
        self.budget.spend(1, len(value) if isinstance(value, str) else 0, depth, line)
        if isinstance(value, dict | list):
            for each in (*value, *value.values()) if isinstance(value, dict) else value:
                self.charge(each, depth + 1, line)


def _is_json(text: str) -> bool:
    if not text.lstrip().startswith("{"):
        return False
    try:
        json.loads(text, parse_int=str, strict=False)
    except (ValueError, RecursionError):
        return False  # it may be YAML's flow style, and that parser reports the line too
    return True


def _json_events(text: str) -> Iterator[_Event]:
    line = 1
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token in ("{", "["):
            yield _Event("map" if token == "{" else "list", line)
        elif token in ("}", "]"):
            yield _Event("end", line)
        elif token != "\n":
            yield _Event(
                "text", line, json.loads(token, strict=False) if token[0] == '"' else _text_or_null(token)
            )
        line += token.count("\n")


def _text_or_null(token: str) -> str | None:
    return None if token in _NULLS else token


def _yaml_events(text: str) -> Iterator[_Event]:
    import yaml

    try:
        for event in yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            line = event.start_mark.line + 1 if event.start_mark else 1
            if getattr(event, "tag", None) not in (None, *_TAGS):
                raise Problem("A value starts with !, which YAML takes for a tag.", _QUOTE, line=line)
            if isinstance(event, yaml.ScalarEvent):
                yield _Event(
                    "text", line, event.value if event.style else _text_or_null(event.value), event.anchor
                )
            elif isinstance(event, yaml.AliasEvent):
                yield _Event("alias", line, anchor=event.anchor)
            elif isinstance(event, yaml.CollectionStartEvent):
                is_map = isinstance(event, yaml.MappingStartEvent)
                yield _Event("map" if is_map else "list", line, anchor=event.anchor)
            elif isinstance(event, yaml.CollectionEndEvent):
                yield _Event("end", line)
    except yaml.MarkedYAMLError as error:
        raise _explained(error, text) from None
    except yaml.YAMLError:
        control = re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text)
        line = text.count("\n", 0, control.start()) + 1 if control else 1
        fix = "Remove it. `kajitori packet evidence` cleans a pasted log."
        raise Problem("There is a control character, such as a colour code.", fix, line=line) from None


def _explained(error: Any, text: str) -> Problem:
    """The parser's own message quotes the line, which may hold a secret."""
    if "nesting" in error.problem:  # the parser's own limit, met while it looked ahead
        return Problem(_TOO_DEEP, "Flatten it.", line=error.problem_mark.line + 1)
    lines = text.rstrip("\n").split("\n")
    unclosed = error.context_mark and any(word in error.context for word in ("quoted", "simple key", "flow"))
    mark = error.context_mark if unclosed and not text.lstrip().startswith("{") else error.problem_mark
    number = min(mark.line + 1, len(lines))
    near = lines[max(number - 2, 0) : number]
    indents = "".join(line[: len(line) - len(line.lstrip())] for line in near)
    if "\t" in indents or "\u3000" in indents:
        fix = "Indent with ordinary spaces, not tabs or full-width spaces."
    elif any(line.startswith("```") for line in near):
        fix = "Remove the ``` lines around the text."
    elif any(mistyped in line for line in near for mistyped in (":\xa0", ":\u3000", "：")):
        fix = "After a field's name, type an ordinary colon and space, not full-width or no-break ones."
    elif text.lstrip().startswith(("{", "//")):
        fix = "Check the commas, quotes and brackets. JSON has no comments."
    else:
        fix = f"Check the indentation, and that quotes and brackets are closed. {_QUOTE}"
    return Problem(f"This is not valid YAML or JSON: {error.problem}.", fix, line=number)
