"""This module cuts a document into passages that never cross a heading or a page, each knowing where it is from."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from kajitori.core.secrets import of_environment
from kajitori.core.text import estimate_tokens, shorten
from kajitori.search.documents import BULLET, Block, Document, Kind, Unit
from kajitori.search.passages import split

CHUNK_TOKENS = 400
_LONGEST_HEADING = 120
_LONGEST_HEADER_ROW = 400
_LETTERS: dict[Kind, str] = {"heading": "T", "text": "T", "code": "C", "row": "R"}


@dataclass(frozen=True, slots=True)
class Chunk:
    """`Chunk` is a piece of a source, as it is indexed and found.

    `kinds` has a letter for each line of `text`: Text, Code, a table's Header or a Row.

    `place` is `lines 3-9`, `page 2`, or `line 1+4000` for a chunk that starts 4,000 characters into a line.
    """

    text: str
    title: str = ""
    headings: tuple[str, ...] = ()
    place: str = ""
    kinds: str = ""


def place(unit: Unit, first: int, last: int, offset: int = 0) -> str:
    start = f"{first}+{offset}" if offset else str(first)
    return f"{unit} {start}" if first == last else f"{unit}s {start}-{last}"


def chunks(document: Document) -> Iterator[Chunk]:
    mask = of_environment().mask  # before the text is cut, which could leave a key in two halves
    title = mask(document.title)
    trail: list[Block] = []
    section: list[Block] = []

    def finish(next_level: int) -> Iterator[Chunk]:
        # A heading with nothing under it is a line of text: it may be all that a note says.
        if trail and not section and next_level <= trail[-1].level:
            section.append(dataclasses.replace(trail[-1], kind="text"))
        headings = tuple(shorten(heading.text, _LONGEST_HEADING) for heading in trail)
        below_title = headings[1:] if headings[:1] == (title,) else headings
        return _packed(section, document.unit, title, below_title)

    for given in document.blocks:
        block = given if (text := mask(given.text)) == given.text else dataclasses.replace(given, text=text)
        if block.kind == "heading" and len(block.text) <= _LONGEST_HEADING:
            yield from finish(block.level)
            section = []
            trail = [*(above for above in trail if above.level < block.level), block]
            title = title or (block.text if block.level == 1 else "")
        elif block.text.strip():
            if document.unit == "page" and section and section[-1].last != block.first:
                yield from finish(0)
                section = []
            section.append(block)
    yield from finish(0)


def _packed(section: list[Block], unit: Unit, title: str, headings: tuple[str, ...]) -> Iterator[Chunk]:
    held: list[Block] = []
    header: Block | None = None  # of the table that the blocks are in
    repeated: list[Block] = []
    size = offset = 0

    def chunk(blocks: list[Block]) -> Chunk:
        shown = [*repeated, *blocks]
        where = place(unit, blocks[0].first, blocks[-1].last, offset)
        return Chunk("\n".join(b.text for b in shown), title, headings, where, "".join(map(_letter, shown)))

    for block, start in _pieces(section):
        tokens = estimate_tokens(block.text) + 1
        if held and size + tokens > CHUNK_TOKENS * (1.5 if _belongs_to(held[-1], block) else 1):
            yield chunk(held)
            held, size = [], 0
        if block.kind != "row" or block.level:
            header = block if block.kind == "row" and len(block.text) <= _LONGEST_HEADER_ROW else None
        if not held:
            # Only where the text is the line as the file has it does an offset into it mean anything.
            offset = start if block.kind == "code" else 0
            repeated = [header] if header and header is not block else []
        held.append(block)
        size += tokens
    if held:
        yield chunk(held)


def _pieces(section: list[Block]) -> Iterator[tuple[Block, int]]:
    for block in section:
        if len(block.text) * 2 < CHUNK_TOKENS or estimate_tokens(block.text) <= CHUNK_TOKENS:
            yield block, 0
        else:
            for start, end in split(block.text, CHUNK_TOKENS):
                yield dataclasses.replace(block, text=block.text[start:end]), start


def _belongs_to(before: Block, block: Block) -> bool:
    """Returns whether a block stays with the one before. Code, tables and lists are worth a longer chunk to stay
    with the sentence that introduces them."""
    if block.kind == "code":
        return before.kind != "code" or block.first == before.last + 1
    return block.kind == "row" or bool(BULLET.match(block.text)) or before.text.endswith((":", "："))


def _letter(block: Block) -> str:
    return "H" if block.kind == "row" and block.level else _LETTERS[block.kind]
