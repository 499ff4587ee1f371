"""This module turns a file's bytes into a document, or into a message that names why they are not one."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from kajitori.core.messages import image_type
from kajitori.core.text import decode, mend
from kajitori.sandbox.paths import Unreadable
from kajitori.search.documents import Block, Document, lines_of
from kajitori.search.markdown import markdown_blocks, text_blocks

MAX_FILE_BYTES = 50_000_000
PICTURE = "is a picture"

_MARKDOWN = {".md", ".markdown", ".mdx", ".mdown", ".qmd", ".rmd"}
_PROSE = {".txt", ".text", ".rst", ".adoc", ".org", ".tex", ""}
_HTML = {".html", ".htm", ".xhtml"}
_TABLES = {".csv", ".tsv"}
_RECORDS = {".jsonl", ".ndjson"}
_OFFICE = {".doc", ".docx", ".xls", ".xlsx", ".ppt", ".pptx", ".odt", ".ods", ".odp", ".rtf"}
_CONTROLS = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_SAMPLE = 8_192
_FIELD_LINES = 20


def extract(path: str, content: bytes) -> Document:
    """Returns a file's document. The name chooses the format, and whatever is not known is read as code.
    Raises `Unreadable`."""
    suffix = PurePosixPath(path).suffix.lower()
    if content.startswith(b"%PDF-") or suffix == ".pdf":
        from kajitori.search.pdf import pdf_document

        return pdf_document(path, content)
    if image_type(content):
        raise Unreadable(path, PICTURE)
    if suffix in _OFFICE:
        raise Unreadable(path, "is an office file; export it as PDF or CSV")
    text = _text(path, content, suffix)
    if suffix in _HTML:
        from kajitori.search.webpage import page_document

        return page_document(text)
    lines = lines_of(text)
    if suffix in _MARKDOWN:
        return Document(lines, markdown_blocks(lines))
    if suffix in _PROSE:
        return Document(lines, text_blocks(lines))
    if suffix in _TABLES:
        return Document(lines, _rows(lines))
    if suffix in _RECORDS:
        return Document(lines, _records(lines))
    return Document(lines, (Block("code", line.rstrip(), at, at) for at, line in enumerate(lines, 1)))


def _text(path: str, content: bytes, suffix: str) -> str:
    try:
        if suffix in _HTML:
            from kajitori.search.webpage import decode_page

            text = decode_page(content)
        else:
            text = decode(content)
    except UnicodeError:
        text = None
    sample = content[:_SAMPLE].decode("latin-1") if text is None else text[:_SAMPLE]
    # A stray NUL, as a crash leaves in a log, does not make a file binary.
    if len(_CONTROLS.findall(sample)) > max(2, len(sample) // 50) or (text is None and 0 in content):
        raise Unreadable(path, "is binary, or UTF-16 without a byte-order mark")
    if text is None:
        raise Unreadable(path, "is not UTF-8, UTF-16 or Shift_JIS text; save it as UTF-8")
    # In a saved terminal log, a colour code would stick to the word after it.
    return _COLOURS.sub("", text).replace("\x00", "\ufffd")


def _rows(lines: list[str]) -> Iterator[Block]:
    """Yields the rows as they are written.
    The first with the usual number of fields names the columns; a title has fewer."""
    top = lines[:50]
    delimiter = max(",\t;|", key=lambda mark: sum(line.count(mark) for line in top))
    filled = [sum(bool(field.strip(' "')) for field in line.split(delimiter)) for line in top]
    usual = max(filled, key=lambda count: (count > 1, filled.count(count), count), default=0)
    header = next((at for at, count in enumerate(filled, 1) if count >= max(usual - 1, min(usual, 2), 1)), 0)
    last = 0
    while last < len(lines):
        first = last = last + 1
        if lines[first - 1].count('"') % 2:  # a quoted field with line breaks in it, if the quote closes
            following = enumerate(lines[first : first + _FIELD_LINES], first + 1)
            last = next((at for at, line in following if line.count('"') % 2), first)
        if (row := " ".join(lines[first - 1 : last]).strip()).replace(delimiter, "").strip():
            yield Block("row" if first >= header else "text", row, first, last, level=int(first == header))


def _records(lines: list[str]) -> Iterator[Block]:
    """Yields each record as a row, with its escapes spelt out. A line that is not JSON stays as written."""
    for number, line in enumerate(lines, 1):
        try:
            # Numbers stay text, so that 1.50 is still found by its own spelling.
            text = _fields(json.loads(line.lstrip("\ufeff"), strict=False, parse_int=str, parse_float=str))
        except (ValueError, RecursionError):
            text = line
        if text := " ".join(_CONTROLS.sub(" ", mend(text)).split()):
            yield Block("row", text, number, number)


def _fields(value: Any, *, nested: bool = False) -> str:
    if isinstance(value, dict):
        text = "; ".join(f"{key}: {_fields(item, nested=True)}" for key, item in value.items())
        return f"({text})" if nested else text
    if isinstance(value, list):
        return ", ".join(_fields(item, nested=True) for item in value)
    return value if isinstance(value, str) else json.dumps(value)
