"""This module holds a file's text in the one form that every format is read into."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from kajitori.search.words import UNSPACED

Kind = Literal["heading", "text", "row", "code"]
Unit = Literal["line", "page"]

BULLET = re.compile(r"\s*(?:[-*+•●▪◦‣]\s+|\d{1,3}[.)]\s+|・)")
_NO_SPACE = re.compile(f"[{UNSPACED}、。，．（）「」]")
_SPACED_WIDE = re.compile("[\uac00-\ud7a3]")


@dataclass(frozen=True, slots=True)
class Block:
    """`Block` is a heading, a paragraph or list item, a table row or a line of code, without markup and on one line.

    `first` and `last` count the document's units from 1. `level` is a heading's depth, or 1 for the row
    that names a table's columns.
    """

    kind: Kind
    text: str
    first: int
    last: int
    level: int = 0


@dataclass(frozen=True, slots=True)
class Document:
    """`units` are the lines, or the pages, as a reader is shown them. `blocks` can be gone through once."""

    units: list[str]
    blocks: Iterable[Block]
    unit: Unit = "line"
    title: str = ""


def lines_of(text: str) -> list[str]:
    """Returns lines as an editor numbers them: `splitlines` would also break at a form feed or U+2028."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return lines if lines[-1] else lines[:-1]


def unwrap(lines: Iterable[str]) -> str:
    """Joins wrapped lines as one. Japanese wraps in mid-word, so there the break is no space."""
    parts: list[str] = []
    for line in filter(None, map(str.strip, lines)):
        if parts:
            seam = parts[-1][-1] + line[0]
            if _SPACED_WIDE.search(seam) or not (_NO_SPACE.match(seam[0]) and _NO_SPACE.match(seam[1])):
                parts.append(" ")
        parts.append(line)
    return "".join(parts)
