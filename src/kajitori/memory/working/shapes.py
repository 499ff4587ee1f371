"""A note's shape is a Markdown template or a pydantic model. This module makes the tool's arguments for each."""

from __future__ import annotations

import functools
import itertools
import operator
import re
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, RootModel, ValidationError, create_model
from pydantic_core.core_schema import ErrorType

from kajitori.core.errors import ToolError, UsageError
from kajitori.core.text import dump, shorten
from kajitori.memory.working.changes import MAX_DEPTH, Change, changes_in, same

MAX_TEMPLATE_CHARACTERS = 20_000
_HEADING = re.compile(r"(#{1,6})\s*(.+)")
_FIELD = re.compile(
    r"(?:[-*+・]\s*)?[*_]{0,2}([^:：*]{1,80}?)[*_]{0,2}\s*[:：][*_]{0,2}(.*)|[-*+・]\s*(.{1,80})"
)
_PLACEHOLDER = re.compile(r"[{<\[（(]+\s*([^{}<>\[\]（）()]+?)\s*[}>\]）)]+")
_ENTRY = re.compile(r"[{<\[]+\s*([^{}<>\[\]]+?)\s*[}>\]]+")
_NOTHING = {"", "-", "?", "...", "n/a", "null", "unknown", "tbd", "不明", "未設定"}
_CONTAINERS: dict[Any, Any] = {list: list, dict: dict, Sequence: list, Mapping: dict}
# The tool's arguments are checked for these already, and a note may lack any field.
_CHECKED_OR_PARTIAL = set(typing.get_args(ErrorType)) - {"value_error", "assertion_error", "too_long"}
_CLOSED = ConfigDict(extra="forbid")


@dataclass(frozen=True, slots=True)
class _Field:
    section: str
    name: str
    hint: str
    repeats: bool  # its section is one of many entries


class Template:
    """A template is a note's shape in Markdown.

    A heading such as `## {name}` stands for any number of entries, each with the fields below it.
    """

    def __init__(self, text: str) -> None:
        if len(text) > MAX_TEMPLATE_CHARACTERS:
            raise UsageError(f"A template may have {MAX_TEMPLATE_CHARACTERS:,} characters at most.")
        fields = _fields(text)
        if not fields:
            raise UsageError('A template needs at least one field, such as "- Hobbies:".')
        names = [field.name for field in fields]
        self._fields = {
            field.name if names.count(field.name) == 1 else f"{field.section}/{field.name}": field
            for field in fields
        }
        self.check = None
        self.has_entries = any(field.repeats for field in fields)
        self.hints = "".join(f"\n{name}: {field.hint}" for name, field in self._fields.items() if field.hint)
        shape: dict[str, Any] = {}
        if self.has_entries:
            repeated = ", ".join(name for name, field in self._fields.items() if field.repeats)
            shape["entry"] = (str, Field("", description=f"Whom or what it is about, for: {repeated}"))
        shape["field"] = (Literal[tuple(self._fields)], ...)
        shape["value"] = (str, ...)
        how = Field(
            "set", description="set replaces the field; add appends to it; remove drops this value, or all"
        )
        shape["how"] = (Literal["set", "add", "remove"], how)
        config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        self.arguments: type[BaseModel] = create_model("Update", __config__=config, **shape)

    def changes(self, given: Any) -> list[Change]:
        field, value = self._fields[given.field], given.value.strip()
        path = [field.section] if field.section else []
        if field.repeats:
            if not given.entry.strip():
                raise ToolError(f"Say in entry whose {field.name} this is.")
            path.append(given.entry.strip())
        # A hint of a word or two, as in "Language: English", may well be the value too.
        is_hint = same(value) == same(field.hint) and (
            len(value.split()) > 2 or _PLACEHOLDER.fullmatch(value)
        )
        is_empty = is_hint or same(value) in _NOTHING
        if given.how == "remove":
            return [Change("clear", [*path, field.name], None if is_empty or value == "all" else value)]
        return [] if is_empty else [Change(given.how, [*path, field.name], value)]


class Typed:
    """This is a note's shape as a pydantic model. Every field may be left out of an update, at any depth."""

    has_entries, hints = True, ""

    def __init__(self, model: type[BaseModel]) -> None:
        self._model = model
        remove: Any = Field(
            [], description='Paths of fields, entries or list items to drop, such as [["tags", "old"]]'
        )
        self.arguments: type[BaseModel] = create_model(
            "Update",
            __config__=_CLOSED,
            changes=(_partial(model, 0) | None, None),
            remove=(list[list[str]], remove),
        )

    def changes(self, given: Any) -> list[Change]:
        data = given.model_dump(exclude_unset=True, by_alias=True).get("changes") or {}
        if not isinstance(data, dict):
            raise ToolError("The note's type must be a model or a mapping at its top, and is not.")
        return [*(Change("clear", path) for path in given.remove if path), *changes_in(data)]

    def check(self, before: Any, after: Any) -> None:
        """Runs the model's own validators on the note as it would be. A fault that was there already stops nothing."""
        if (faults := self._faults(after)) and (new := faults - self._faults(before)):
            raise ToolError(
                f"Nothing was saved. {shorten(' '.join(sorted(fault for fault, _ in new)), 1_000)}"
            )

    def _faults(self, data: Any) -> set[tuple[str, str]]:
        try:
            self._model.model_validate_json(dump(data))
        except KeyError as error:  # from a validator that looks at another field
            return {(f"Give {error} too.", "")}
        except ValidationError as error:
            return {
                (
                    f"{'.'.join(at for at in each['loc'] if isinstance(at, str))}: {each['msg']}",
                    repr(each["input"]),
                )
                for each in error.errors()
                if each["type"] not in _CHECKED_OR_PARTIAL
            }
        return set()


def _fields(text: str) -> list[_Field]:
    """Returns a template's fields.

    A heading with nothing under it is a field too. One inside an entry, or a list inside a list, joins names.
    """
    lines = [line.expandtabs(4) for line in text.lstrip("\ufeff").splitlines() if any(map(str.isalnum, line))]
    fields: list[_Field] = []
    headings: list[tuple[int, str]] = []
    bullets: list[tuple[int, str]] = []
    for line, following in zip(lines, [*lines[1:], "# end"], strict=False):
        if heading := _HEADING.fullmatch(line.strip()):
            level, name, bullets = len(heading[1]), heading[2].strip(), []
            headings = [above for above in headings if above[0] < level]
            after = _HEADING.fullmatch(following.strip())
            if after and len(after[1]) <= level and not _ENTRY.search(name):
                fields.append(_placed(headings, name, ""))
            headings.append((level, name))
        elif found := _FIELD.fullmatch(line.strip()):
            indent, name = len(line) - len(line.lstrip()), (found[1] or found[3]).strip(" *_")
            bullets = [*(above for above in bullets if above[0] < indent), (indent, name)]
            fields.append(_placed(headings, " ".join(name for _, name in bullets), (found[2] or "").strip()))
    return _numbered(fields)


def _numbered(fields: list[_Field]) -> list[_Field]:
    """Numbers a line that a template repeats, so that it is a field each time: `Phone`, and `Phone 2`."""
    taken = {(same(field.section), same(field.name)): field for field in reversed(fields)}
    numbered = []
    for field in fields:
        name, numbers = field.name, itertools.count(2)
        while taken.setdefault((same(field.section), same(name)), field) is not field:
            name = f"{field.name} {next(numbers)}"
        numbered.append(replace(field, name=name))
    return numbered


def _placed(headings: list[tuple[int, str]], name: str, hint: str) -> _Field:
    titles = [title for _, title in headings]
    for at, title in enumerate(titles):
        if entry := _ENTRY.search(title):
            section = titles[at - 1] if at else title[: entry.start()].strip(" :：") or entry[1]
            return _Field(section, " ".join([*titles[at + 1 :], name]), hint, True)
    return _Field(titles[-1] if titles else "", name, hint, False)


def _partial(annotation: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise UsageError(f"A model for working memory may nest {MAX_DEPTH} deep, and may not contain itself.")
    if isinstance(annotation, type) and issubclass(annotation, RootModel):
        return _partial(annotation.model_fields["root"].annotation, depth + 1)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields: dict[str, Any] = {}
        for name, info in annotation.model_fields.items():
            inner = _partial(info.annotation, depth + 1)
            checked = typing.Annotated[(inner, *info.metadata)] if info.metadata else inner
            fields[name] = (checked | None, Field(None, description=info.description, alias=info.alias))
        return create_model(annotation.__name__, __config__=_CLOSED, __doc__=annotation.__doc__, **fields)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, (_partial(each, depth) for each in arguments))
    if origin in _CONTAINERS:
        return _CONTAINERS[origin][tuple(_partial(each, depth) for each in arguments)]
    return annotation
