"""This module decodes the lines of a Claude Code log, and the few fields of each that are needed.

The others are never decoded.
"""

from __future__ import annotations

import codecs
import io
import json
from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

MAX_LINE_BYTES = 32_000_000

Tokens = Annotated[int, Meta(ge=0, le=10**12)] | None
Name = Annotated[str, Meta(max_length=500)] | None


class Writes(Struct, gc=False):
    ephemeral_1h_input_tokens: Tokens = 0


class Usage(Struct, gc=False):
    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    cache_creation_input_tokens: Tokens = 0
    cache_read_input_tokens: Tokens = 0
    cache_creation: Writes | None = None
    service_tier: Name = None
    speed: Name = None


class Block(Struct, gc=False):
    type: str = ""
    text: str = ""
    id: Name = None
    name: Name = None
    tool_use_id: Name = None
    is_error: bool | None = False
    content: str | list[Block] | Block | None = None


class Message(Struct, gc=False):
    id: Name = None
    model: Name = None
    content: str | list[Block] | None = None
    usage: Usage | None = None


class CompactMetadata(Struct, gc=False, rename="camel"):
    trigger: Name = None
    pre_tokens: Tokens = None
    post_tokens: Tokens = None


class Attachment(Struct, gc=False):
    type: str = ""


class Row(Struct, gc=False, rename="camel"):
    parent_uuid: Name = None
    is_sidechain: bool | None = False
    session_id: Name = None
    agent_id: Name = None
    type: str = ""
    subtype: Name = None
    message: Message | str | None = None
    request_id: Name = None
    uuid: Name = None
    timestamp: Name = None
    is_meta: bool | None = False
    is_compact_summary: bool | None = False
    compact_metadata: CompactMetadata | None = None
    attachment: Attachment | None = None


decode = msgspec.json.Decoder(Row, strict=False).decode
UNDECODABLE = (ValueError, RecursionError, msgspec.DecodeError)


def line_reader(file: io.BufferedReader[io.FileIO]) -> Callable[[int], bytes]:
    """Returns a `readline` that gives UTF-8. Only LF ends a line, since a JSON string may hold U+2028."""
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's `>` writes it
        text = io.TextIOWrapper(file, "utf-16", errors="replace", newline="\n")
        return lambda limit: text.readline(limit).encode()
    return file.readline


def salvage(line: bytes) -> tuple[Row | None, bool]:
    """Returns what can be had of a line that `decode` refused, and whether that is all of it.

    Claude Code writes half a surrogate pair where it cuts a result inside an emoji. That is no damage, and
    neither is a byte-order mark. Content of an unknown shape is, but the usage beside it still counts.
    """
    try:
        data = json.loads(_text(line))
        try:
            return decode(_encoded(data)), True
        except msgspec.ValidationError:
            del data["message"]["content"]
            return decode(_encoded(data)), False
    except (*UNDECODABLE, TypeError, KeyError):
        return None, False


def _text(line: bytes) -> str:
    from kajitori.text import decode as decode_text

    try:
        return decode_text(line)
    except UnicodeError:
        return line.decode(errors="replace")


def _encoded(data: object) -> bytes:
    return json.dumps(data, ensure_ascii=False).encode(errors="replace")
