"""This module turns a response's body into text or chunks, in a process of its own."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import json
from collections.abc import Callable
from email.message import Message
from typing import TYPE_CHECKING

from kajitori.core.errors import ToolError
from kajitori.core.messages import image_type
from kajitori.core.text import mend, shorten
from kajitori.sandbox.parser_process import ParserProcess
from kajitori.sandbox.process import Output

if TYPE_CHECKING:
    from kajitori.search.documents import Document

SECONDS = 30.0
MAX_CHUNK_BYTES = 1_500_000
MAX_MEMORY_BYTES = 2_000_000_000

_HTML = ("text/html", "application/xhtml+xml")
_BOMS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


async def text_of(url: str, content_type: str, body: bytes) -> str:
    """Returns a body as the `fetch` tool shows it. Raises `ToolError` for what is not text, HTML or a PDF."""
    output = Output()
    output.add(await _in_process(_text_bytes, url, content_type, body))
    return output.text()


async def chunk_lines_of(url: str, content_type: str, body: bytes) -> str:
    """Returns the main text without its links, as a line of JSON for each chunk. Raises like `text_of`."""
    return (await _in_process(_chunk_lines, url, content_type, body)).decode()


async def _in_process(convert: Callable[..., bytes], url: str, content_type: str, body: bytes) -> bytes:
    with contextlib.closing(
        ParserProcess(convert, refusal=ToolError, memory_bytes=MAX_MEMORY_BYTES)
    ) as parser:
        try:
            return await parser.parse(body, url, content_type, timeout=SECONDS)
        except TimeoutError:
            raise ToolError(
                f"{url} is too complex to read within {SECONDS:g} s. Try another source."
            ) from None
        except ChildProcessError:
            raise ToolError(f"{url} is too complex or too broken to read. Try another source.") from None


def _text_bytes(body: bytes, url: str, content_type: str) -> bytes:
    return mend(_text(url, content_type, body)).encode()


def _text(url: str, content_type: str, body: bytes) -> str:
    from kajitori.search.extract import extract
    from kajitori.search.webpage import page_document

    if body.startswith(b"%PDF-"):
        pages = extract(url, body).units
        return "\n".join(f"[page {number}]\n{text}" for number, text in enumerate(pages, 1))
    media_type, text = _typed_text(url, content_type, body)
    if media_type in _HTML:
        document = page_document(text, url=url)
        return "\n".join([f"Title: {document.title}", *document.units] if document.title else document.units)
    if media_type.endswith("json") and ("\\u" in text or "\\/" in text):
        # Escapes would hide Japanese from the model, and URLs from the gate.
        with contextlib.suppress(ValueError, RecursionError):
            return mend(json.dumps(json.loads(text), ensure_ascii=False, separators=(",", ":")))
    return text.replace("\r\n", "\n")


def _chunk_lines(body: bytes, url: str, content_type: str) -> bytes:
    from kajitori.search.chunks import chunks

    lines, room = [], MAX_CHUNK_BYTES
    for chunk in chunks(_document(url, content_type, body)):
        titled = dataclasses.replace(chunk, title=shorten(chunk.title, 200))
        line = mend(json.dumps(dataclasses.astuple(titled), ensure_ascii=False)) + "\n"
        if (room := room - len(line.encode())) < 0:
            break
        lines.append(line)
    return "".join(lines).encode()


def _document(url: str, content_type: str, body: bytes) -> Document:
    from kajitori.search.extract import extract
    from kajitori.search.webpage import page_document

    if body.startswith(b"%PDF-") or image_type(body):
        return extract(url, body)
    media_type, text = _typed_text(url, content_type, body)
    if media_type in _HTML:
        return page_document(text)
    is_markdown = media_type == "text/markdown" or url.partition("?")[0].lower().endswith(".md")
    return extract("page.md" if is_markdown else "page.txt", _text(url, content_type, body).encode())


def _typed_text(url: str, content_type: str, body: bytes) -> tuple[str, str]:
    """Returns the media type, and the decoded body."""
    header = Message()
    header["Content-Type"] = content_type[:500]
    text = decode_body(body, header.get_content_charset())
    if text.count("\x00", 0, 8_192) > 2 or text.count("\ufffd", 0, 8_192) > max(8, len(text[:8_192]) // 4):
        raise ToolError(f"{url} is not readable text, a PDF, or a PNG, JPEG, GIF or WebP image.")
    looks_like_html = text[:200].lstrip().lower().startswith(("<!doctype h", "<html"))
    return "text/html" if looks_like_html and not content_type else header.get_content_type(), text


def decode_body(body: bytes, charset: str | None) -> str:
    """Decodes in a browser's order: a byte-order mark, the header, the page's own declaration, a guess."""
    import webencodings

    from kajitori.search.webpage import declared_encoding

    encoding = (charset and webencodings.lookup(charset)) or declared_encoding(body)
    if encoding or body.startswith(_BOMS):
        return str(webencodings.decode(body, encoding or "utf-8")[0])
    # EUC-JP before Shift_JIS, in which most of it would pass for half-width kana.
    for guess in ("iso2022_jp_ext",) if b"\x1b$B" in body else ("utf-8", "euc_jp", "cp932"):
        with contextlib.suppress(UnicodeError):
            # Incremental, because a cut body may end inside a character.
            return codecs.getincrementaldecoder(guess)().decode(body)
    return body.decode("utf-8", "replace")
