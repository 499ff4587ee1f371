"""This module reads a plan as a Markdown checklist, and edits it without removing a line that anyone wrote."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from kajitori.core.errors import ToolError
from kajitori.core.text import shorten

MAX_STEPS = 100
MAX_TITLE = 160
MAX_DETAILS = 20_000
CLOSED = "<!-- The plan above is finished. -->"

# Wider than GitHub's task lists, to take boxes as people type them, with a Japanese keyboard too.
_BOX = re.compile(
    r"(?P<indent>\s*)(?:[-*+・－]|\d+[.)．]|(?P<heading>#{1,6}))\s*"
    r"[\[［](?P<mark>\s*|\s*[xXｘＸ×✓✔-]\s*)[\]］](?![(\[])\s*(?P<title>\S.*)"
)
_HEADING = re.compile(r"(#{1,6})\s+(\S.*)")
_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")
_NUMBERING = re.compile(r"(?:[-*]\s+|\d+[.)]\s+|\d+．(?!\d)|step \d+[:.]\s+)?(?:\[ ?\]\s+)?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Step:
    title: str
    done: bool = False
    phase: str = ""


@dataclass(frozen=True, slots=True)
class Checklist:
    steps: tuple[Step, ...] = ()
    details: str = ""
    """Of the current step and its phase only."""

    @property
    def open(self) -> list[int]:
        """Returns the numbers of the steps still to do. The first is the current one."""
        return [number for number, step in enumerate(self.steps, 1) if not step.done]

    def to_markdown(self) -> str:
        return "".join(f"- [{'x' if step.done else ' '}] {step.title}\n" for step in self.steps)


@dataclass(slots=True)
class _Block:
    """A block is a step or a heading, with the lines under it."""

    title: str
    line: int
    end: int
    level: int = 0  # of a heading
    box: re.Match[str] | None = None
    phase: _Block | None = None
    body: list[str] = field(default_factory=list)

    @property
    def mark(self) -> str:
        return self.box["mark"].strip() if self.box else ""

    @property
    def details(self) -> str:
        return textwrap.dedent("\n".join(self.body)).strip()

    def marked(self, mark: str) -> str:
        assert self.box is not None
        return self.box.string[: self.box.start("mark")] + mark + self.box.string[self.box.end("mark") :]

    def holds(self, box: re.Match[str] | None, level: int) -> bool:
        """Tells whether a box or a heading that follows is part of this step's details."""
        if self.box is None:
            return False
        if self.level:
            return not level or level > self.level
        return bool(box and len(box["indent"].expandtabs(4)) > len(self.box["indent"].expandtabs(4)))


def read(text: str) -> Checklist:
    blocks = _steps(text.split("\n"))
    if len(blocks) > MAX_STEPS:
        raise ToolError(f"A plan has {MAX_STEPS} steps at most, and this one has {len(blocks)}.")
    steps = tuple(
        Step(each.title, bool(each.mark), each.phase.title if each.phase else "") for each in blocks
    )
    current = next((block for block in blocks if not block.mark), None)
    parts = [block.details for block in (current.phase, current) if block] if current else []
    return Checklist(steps, "\n\n".join(part[:MAX_DETAILS] for part in parts if part))


def tick(text: str, title: str, occurrence: int) -> str:
    """Ticks a step by its title, because a person may have moved it since the model saw its number."""
    lines = text.split("\n")
    found = [block for block in _steps(lines) if block.title == title]
    if occurrence >= len(found):
        raise ToolError("That step is no longer in the plan.")
    if not (block := found[occurrence]).mark:
        lines[block.line] = block.marked("x")
    return "\n".join(lines)


def revise(text: str, wanted: Sequence[str], afresh: bool) -> str:
    """Returns the text with `wanted` as its open steps. One that is dropped stays, marked `[-]`.

    With `afresh`, a list that is all done is closed, and the new one follows it.
    """
    lines = text.split("\n")
    blocks = _steps(lines)
    if afresh and blocks and all(block.mark for block in blocks):
        return revise(f"{text.rstrip()}\n\n{CLOSED}\n", wanted, False)
    new = [_split(step) for step in wanted]
    done = [block.title for block in blocks if block.mark]
    if [title for title, _ in new[: len(done)]] == done:  # models often send the whole plan again
        new = new[len(done) :]
    if not new and not done:
        raise ToolError("A plan needs at least one step.")
    if not blocks:
        before = [text.rstrip(), ""] if text.strip() else []
        return "\n".join([*before, *(line for step in new for line in _written(*step, None)), ""])
    old = [block for block in blocks if not block.mark]
    matcher = SequenceMatcher(None, [block.title for block in old], [title for title, _ in new], False)
    # From the end, so that the line numbers of what is still to edit hold.
    for change, start, end, new_start, new_end in reversed(matcher.get_opcodes()):
        if change == "equal":
            for block, step in reversed([*zip(old[start:end], new[new_start:new_end], strict=True)]):
                if step[1] not in block.details:
                    lines[block.end : block.end] = _written(*step, block)[1:]
            continue
        for block in old[start:end]:
            lines[block.line] = block.marked("-")
        beside = old[max(end - 1, 0)] if old else blocks[-1]
        at = beside.line if old and not end else beside.end
        moved = {block.title: block.details for block in old}
        lines[at:at] = [
            line
            for title, details in new[new_start:new_end]
            for line in _written(title, details or moved.get(title, ""), beside)
        ]
    return "\n".join(lines)


def _split(step: str) -> tuple[str, str]:
    first, *rest = step.strip().splitlines() or [""]
    title = " ".join(_NUMBERING.sub("", first, count=1).split())
    if not 0 < len(title) <= MAX_TITLE:
        raise ToolError(f"A step needs a title of 1 to {MAX_TITLE} characters; got {shorten(title, 40)!r}.")
    return title, textwrap.dedent("\n".join(rest)).strip()


def _written(title: str, details: str, like: _Block | None) -> list[str]:
    indent = like.box["indent"] if like and like.box else ""
    bullet = "#" * like.level if like and like.level else "-"
    body = textwrap.indent(details, f"{indent}  ").splitlines()
    return [f"{indent}{bullet} [ ] {title}", *body]


def _steps(lines: list[str]) -> list[_Block]:
    steps: list[_Block] = []
    block: _Block | None = None
    phase: _Block | None = None
    for number, (line, is_code) in enumerate(zip(lines, _fenced(lines), strict=True)):
        if not is_code and line.rstrip() == CLOSED:
            steps, block, phase = [], None, None
            continue
        box, heading = (None, None) if is_code else (_BOX.match(line), _HEADING.match(line))
        level = len(box["heading"] or "") if box else len(heading[1]) if heading else 0
        if (box or heading) and not (block and block.holds(box, level)):
            title = shorten(box["title"] if box else line.lstrip("#"), MAX_TITLE)
            block = _Block(title, number, number + 1, level, box, phase)
            if not box:
                phase = block
            elif block.mark != "-":
                steps.append(block)
        elif block:
            block.body.append(line.rstrip())
            block.end = number + 1 if line.strip() else block.end
    return steps


def _fenced(lines: list[str]) -> list[bool]:
    """Tells which lines are code. A fence that is never closed counts for nothing, lest it hide the steps after it."""
    fenced, start, opening = [False] * len(lines), 0, ""
    for number, line in enumerate(lines):
        if opening and not line.strip().strip(opening[-1]) and line.strip().startswith(opening):
            fenced[start : number + 1], opening = [True] * (number + 1 - start), ""
        elif opening and lines[start][0] == " " and _BOX.match(line) and not line[0].isspace():
            opening = ""  # a fence inside a step ends with that step
        elif not opening and (fence := _FENCE.match(line)):
            start, opening = number, fence[1]
    return fenced
