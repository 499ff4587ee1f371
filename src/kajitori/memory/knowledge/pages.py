"""This module chunks a fetched page in a process of its own: hostile HTML can keep a parser busy for minutes."""

from __future__ import annotations

import dataclasses
import json
from email.message import Message
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from kajitori.core.errors import ToolError
from kajitori.core.messages import image_type
from kajitori.core.threads import in_thread
from kajitori.sandbox.parser_process import ParserProcess
from kajitori.sandbox.paths import Unreadable
from kajitori.search.chunks import Chunk, chunks
from kajitori.search.documents import Document
from kajitori.search.extract import extract
from kajitori.tools import web_text

SECONDS = 120.0

_SUFFIXES = {
    "text/html": ".html",
    "application/xhtml+xml": ".html",
    "text/markdown": ".md",
    "text/csv": ".csv",
    "text/tab-separated-values": ".tsv",
    "application/jsonl": ".jsonl",
    "application/x-ndjson": ".jsonl",
}


async def page_chunks(url: str, content_type: str, body: bytes) -> list[Chunk]:
    """Returns the chunks of a page, or raises `Unreadable`."""
    parser = ParserProcess(_chunks_json, refusal=ToolError, memory_bytes=web_text.MAX_MEMORY_BYTES)
    try:
        answer = await in_thread(json.loads, await parser.parse(body, url, content_type, timeout=SECONDS))
    except ToolError as error:
        raise Unreadable(url, str(error)) from None
    except TimeoutError:
        raise Unreadable(url, f"is too complex to read within {SECONDS:g} s") from None
    except ChildProcessError:
        raise Unreadable(url, "is too complex or too broken to read") from None
    finally:
        parser.close()
    return [Chunk(text, title, tuple(headings), *rest) for text, title, headings, *rest in answer]


def _document(url: str, content_type: str, body: bytes) -> Document:
    """Reads a page. The server's word for the format counts before the URL's, unless it says only `text/plain`."""
    header = Message()
    header["Content-Type"] = content_type[:500]
    suffix = _SUFFIXES.get(header.get_content_type()) or PurePosixPath(urlsplit(url).path).suffix.lower()
    if not content_type and body[:200].lstrip().lower().startswith((b"<!doctype h", b"<html")):
        suffix = ".html"
    if not (body.startswith(b"%PDF-") or image_type(body)):
        # The mark outranks any charset that the page declares, and that no longer holds.
        body = web_text.decode_body(body, header.get_content_charset()).encode("utf-8-sig", "replace")
    return extract(f"page{suffix}", body)


def _chunks_json(body: bytes, url: str, content_type: str) -> bytes:
    try:
        rows = list(map(dataclasses.astuple, chunks(_document(url, content_type, body))))
    except Unreadable as error:
        raise ToolError(error.cause) from None
    return json.dumps(rows, ensure_ascii=False).encode("utf-8", "replace")
