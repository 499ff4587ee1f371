"""This module finds the one place that an edit means, or says how to name it."""

from __future__ import annotations

import difflib
import heapq
import re

from kajitori.core.errors import ToolError
from kajitori.core.prompts import prompt
from kajitori.core.text import mend
from kajitori.tools.workspace.textfile import TextFile

_NUMBERED = re.compile(r"^ {0,8}L?[0-9]{1,7}(?:\t|→| ?[:|] ?|\.? )", re.MULTILINE)
_CAPTION = re.compile(r"\A\[[^\n]{1,4200}, lines? [0-9][^\n]{0,40}\]\n")
_SHOWN_LINES = 8
_COMPARED_CHARACTERS = 200
_COMPARED_LINES = 100_000
_PLACES = 5
_SPACES = " \t\u3000"


def edited(file: TextFile, old: str, new: str) -> tuple[bytes, int]:
    """Returns the new content, and the line at which `old` was."""
    text, old = file.text, file.as_read(old)
    if not old:
        raise ToolError(prompt(__file__, "old is empty"))
    if old not in text:
        old, new = _with_trailing_spaces(text, old, file.as_read(new))
    if (start := text.find(old)) < 0:
        raise ToolError(_why_no_match(text, old, file.as_read(new)))
    starts = [start]
    while len(starts) < _PLACES and (following := text.find(old, starts[-1] + 1)) >= 0:
        starts.append(following)
    lines = [text.count("\n", 0, at) + 1 for at in starts]
    if len(starts) > 1:
        raise ToolError(prompt(__file__, "ambiguous", lines=", ".join(map(str, dict.fromkeys(lines)))))
    if old == file.as_read(new):
        raise ToolError(prompt(__file__, "no change"))
    return file.spliced(start, start + len(old), new), lines[0]


def _with_trailing_spaces(text: str, old: str, new: str) -> tuple[str, str]:
    """Matches `old` despite trailing spaces. A model does not see spaces at the end of a line.
    Lines that it leaves as they are keep theirs."""
    lines = text.split("\n")
    bare = "\n".join(line.rstrip(_SPACES) for line in lines)
    *whole, last = old.split("\n")
    wanted = "\n".join([*(line.rstrip(_SPACES) for line in whole), last])
    if not whole or (start := bare.find(wanted)) < 0 or bare.find(wanted, start + 1) >= 0:
        return old, new
    first = bare.count("\n", 0, start)
    real = lines[first : first + len(whole)]
    real[0] = real[0][start - bare.rfind("\n", 0, start) - 1 :]
    spelled = {line: found for line, found in zip(whole, real, strict=True) if line}
    *changed, end = new.split("\n")
    return "\n".join([*real, last]), "\n".join([*(spelled.get(line, line) for line in changed), end])


def _why_no_match(text: str, old: str, new: str) -> str:
    for section, mended in (
        ("caption", _CAPTION.sub("", old)),
        ("line numbers", _NUMBERED.sub("", old)),
        ("escaped", old.replace("\\n", "\n").replace("\\t", "\t")),
    ):
        if mended.strip() and mended in text:
            return prompt(__file__, section)
    if not (near := _nearest(text, old)):
        return prompt(__file__, "not found")
    section = "perhaps done" if new.strip() and new.strip() in near and new.strip() not in old else "nearest"
    return prompt(__file__, section, lines=mend(near))


def _nearest(text: str, old: str) -> str:
    """Returns the stretch of lines most like `old`, found through its longest line."""
    lines = text.split("\n", _COMPARED_LINES)[:_COMPARED_LINES]
    wanted = old.strip("\n").split("\n", _SHOWN_LINES)[:_SHOWN_LINES]
    anchor = max(range(len(wanted)), key=lambda at: len(wanted[at].strip()))
    pairs = _letter_pairs(wanted[anchor])

    def overlap(at: int) -> float:
        other = _letter_pairs(lines[at])
        return len(pairs & other) / (len(pairs | other) or 1)

    def likeness(stretch: list[str]) -> float:
        one, other = ("\n".join(line.strip()[:_COMPARED_CHARACTERS] for line in s) for s in (wanted, stretch))
        return difflib.SequenceMatcher(None, one, other).ratio()

    starts = [max(at - anchor, 0) for at in heapq.nlargest(10, range(len(lines)), key=overlap)]
    best = max((lines[at : at + len(wanted)] for at in starts), key=likeness)
    return "\n".join(line[:_COMPARED_CHARACTERS] for line in best) if likeness(best) >= 0.4 else ""


def _letter_pairs(line: str) -> set[str]:
    line = line.strip()[:_COMPARED_CHARACTERS]
    return {line[at : at + 2] for at in range(len(line))}
