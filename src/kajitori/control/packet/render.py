"""This module renders a packet for the model: a few short sections, in a fixed order, each with its label."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kajitori.control.packet.constraints import customer_label, label_of
from kajitori.control.packet.normalize import sentence
from kajitori.control.packet.paths import file_text, is_never, is_path
from kajitori.control.packet.spec import Evidence, PacketSpec
from kajitori.control.packet.withholding import WITHHELD
from kajitori.core.labels import Label
from kajitori.core.prompts import prompt
from kajitori.core.text import fitting
from kajitori.sandbox.paths import Folder

__all__ = ["Section", "as_text", "if_needed", "render"]

MAX_MEMORY_TOKENS = 4_000
"""This limits each file under `memory.always`."""

_AUTHOR = Label("packet")
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1b\x7f]")
_Piece = tuple[str, list[str], Label]


@dataclass(frozen=True, slots=True)
class Section:
    """A section is one labelled part of a packet's text. Neighbours from several sources may share a title."""

    title: str
    text: str
    label: Label


def render(spec: PacketSpec, folder: Folder | str | os.PathLike[str] | None = None) -> list[Section]:
    """Returns the sections that a model is given. With no folder, files under `memory.always` are only named."""
    writer = _Writer(spec, folder if isinstance(folder, Folder | None) else Folder(folder))
    return [
        Section(writer.words[title], _without_never(spec, text), label)
        for title, lines, label in writer.pieces()
        if (text := "\n".join(filter(None, lines)))
    ]


def as_text(sections: Iterable[Section]) -> str:
    """Returns the sections as one Markdown text."""
    lines, title = [], None
    for section in sections:
        if section.title != title:
            lines.append(f"## {(title := section.title)}")
        lines.append(section.text)
    return "\n".join(lines)


def if_needed(spec: PacketSpec) -> dict[str, str]:
    """Returns the `if_needed` entries that are sentences and not paths, by the handle that the model is shown."""
    notes = [e for e in spec.memory.if_needed if not (is_path(e) or is_never(spec, e))]
    return {f"note-{number}": _without_never(spec, note) for number, note in enumerate(notes, 1)}


class _Writer:
    def __init__(self, spec: PacketSpec, folder: Folder | None) -> None:
        self.spec, self.folder = spec, folder
        self.words = dict(line.split(": ", 1) for line in prompt(__file__, spec.language).splitlines())

    def pieces(self) -> Iterator[_Piece]:
        spec, state = self.spec, self.spec.current_state
        yield "goal", list(self.goal()), _AUTHOR
        yield "limits", list(self.limits()), _AUTHOR
        facts = {"branch": state.branch, "base": state.base, "dirty": self.names(state.dirty)}
        yield "state", self.fields(**facts, last_error=state.last_error), _AUTHOR
        targets = self.fields(
            allowed_paths=", ".join(spec.scope.allowed_paths),
            scratch_paths=", ".join(spec.scope.scratch_paths),
            files=self.names(state.files),
        )
        yield "targets", targets, _AUTHOR
        yield from self.evidence()
        yield from self.memory()
        yield "results", list(map(_item, spec.tool_results)), Label("packet:tool_results", "untrusted")

    def fields(self, indent: str = "", /, **values: str | None) -> list[str]:
        return [_item(f"{self.words[name]}: {value}", indent) for name, value in values.items() if value]

    def names(self, names: Iterable[str]) -> str:
        return ", ".join(name for name in names if name and not is_never(self.spec, name))

    def goal(self) -> Iterator[str]:
        goal = self.spec.goal
        yield _item(goal.outcome)
        if goal.done_when:
            yield self.words["done"]
        for each in goal.done_when:
            yield _item(f"{each.text} ({self.words['check']}: `{each.check}`)" if each.check else each.text)

    def limits(self) -> Iterator[str]:
        spec = self.spec
        yield from (_item(text) for text in spec.constraints.approval)
        yield from (_item(text) for text in spec.constraints.content)
        for name, group in spec.constraints.other.items():
            yield from (_item(f"{name}: {text}") for text in group)  # `forbidden: [x]` needs its name
        for rule in spec.constraints.rules:
            yield _item(f"{self.words[rule.then]}: {str(rule).partition(' ')[2]}")
        for name, uses in (
            *((each.server_id, each.forbidden_use) for each in spec.mcp_context),
            *((each.source, each.forbidden_use) for each in spec.evidence),
        ):
            if uses:
                yield _item(f"{name}, {self.words['forbidden_use']}: {'; '.join(uses)}")
        yield from self.fields(out_of_scope="; ".join(spec.scope.out_of_scope))

    def evidence(self) -> Iterator[_Piece]:
        spec = self.spec
        bare = [each for each in spec.evidence if each == Evidence(source=each.source)]
        sources = self.fields(sources=self.names(each.source for each in bare))
        yield "evidence", [*map(_item, spec.domain_facts), *sources], _AUTHOR
        for each in spec.evidence:
            if each != Evidence(source=each.source) and not is_never(spec, each.source):
                details = self.fields(
                    "  ",
                    excerpt="".join(f"\n{line}" for line in each.relevant_lines),
                    ruled_out="; ".join(each.ruled_out),
                    implication=each.implication,
                    allowed_use="; ".join(each.allowed_use),
                )
                head = _with_notes(each.source or "?", each.observed_at)
                yield "evidence", [_item(head), *details], label_of(each)
        for server in spec.mcp_context:
            name = " ".join(filter(None, ("MCP", server.server_id, server.resource)))
            head = _with_notes(name, server.owner, server.trust_level, server.sensitivity, server.freshness)
            uses = self.fields("  ", allowed_use="; ".join(server.allowed_use))
            yield "evidence", [_item(head), *uses], label_of(server)
        customer = self.fields(customer=sentence(spec.customer_context))
        yield "evidence", customer, customer_label(spec)

    def memory(self) -> Iterator[_Piece]:
        spec = self.spec
        for entry in spec.memory.always:
            if is_never(spec, entry):
                continue
            text = file_text(spec, self.folder, entry)
            if text is None:
                yield "memory", [_item(entry)], _AUTHOR
                continue
            text = spec.scrub(text).strip()
            size = fitting(text, MAX_MEMORY_TOKENS)
            shown = text if size == len(text) else f"{text[:size]}\n{self.words['cut']}"
            yield "memory", [_item(f"{entry}:\n{shown}")], Label(f"file:{entry}", "untrusted")
        files = self.names(filter(is_path, spec.memory.if_needed))
        notes = ", ".join(f"{handle} ({_opening(text)}…)" for handle, text in if_needed(spec).items())
        yield "memory", self.fields(if_needed=files, notes=notes), _AUTHOR


def _item(text: str, indent: str = "") -> str:
    """Returns a list item. No line of it starts at the margin or with `#`, so none can pass for a heading."""
    lines = [line.rstrip() for line in _CONTROLS.sub("", text).splitlines() if line.strip()]
    if not lines:
        return ""
    first = f"\\{lines[0]}" if lines[0].startswith("#") else lines[0]
    return "\n".join([f"{indent}- {first}", *(f"{indent}  | {line}" for line in lines[1:])])


def _with_notes(name: str, *notes: str | None) -> str:
    return f"{name} ({', '.join(filter(None, notes))})" if any(notes) else name


def _opening(note: str) -> str:
    """Returns enough of a note to choose it by."""
    return " ".join(note[: min(len(note) // 2, fitting(note, 8))].split())


def _without_never(spec: PacketSpec, text: str) -> str:
    for entry in spec.memory.never:
        if is_path(entry):
            text = text.replace(entry.removeprefix("./"), WITHHELD)
    return text
