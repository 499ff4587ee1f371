"""This module reads one Claude Code log, and decodes only the few fields of each line that are needed.

A reply is spread over several rows, each with the usage as it stood by then.
"""

from __future__ import annotations

import codecs
import io
import json
import os
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from kajitori.apps.logs.records import Boundary, Call, Chain, Fault, ParsedLog, Skipped, ToolUse
from kajitori.text import decode, opener

_REMINDER, _REMINDER_END = "<system-reminder>", "</system-reminder>"
_MAY_LEAK = re.compile("invoke |<function=|<tool_call>")
_BUFFER = 1 << 18
_LAST_TIME = 2**35  # about the year 3000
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


_decode_row = msgspec.json.Decoder(Row, strict=False).decode
_UNDECODABLE = (ValueError, RecursionError, msgspec.DecodeError)


def _line_reader(file: io.BufferedReader[io.FileIO]) -> Callable[[int], bytes]:
    """Returns a `readline` that gives UTF-8. Only LF ends a line, since a JSON string may hold U+2028."""
    if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's `>` writes it
        text = io.TextIOWrapper(file, "utf-16", errors="replace", newline="\n")
        return lambda limit: text.readline(limit).encode()
    return file.readline


def _salvaged(line: bytes) -> tuple[Row | None, bool]:
    """Returns what can be had of a line that `_decode_row` refused, and whether that is all of it.

    Claude Code writes half a surrogate pair where it cuts a result inside an emoji. That is no damage, and
    neither is a byte-order mark. Content of an unknown shape is, but the usage beside it still counts.
    """
    try:
        data = json.loads(_text(line))
        try:
            return _decode_row(_encoded(data)), True
        except msgspec.ValidationError:
            del data["message"]["content"]
            return _decode_row(_encoded(data)), False
    except (*_UNDECODABLE, TypeError, KeyError):
        return None, False


def _text(line: bytes) -> str:
    try:
        return decode(line)
    except UnicodeError:
        return line.decode(errors="replace")


def _encoded(data: object) -> bytes:
    return json.dumps(data, ensure_ascii=False).encode(errors="replace")


def read(path: str) -> ParsedLog:
    log = _Log(path)
    try:
        with io.BufferedReader(io.FileIO(path, opener=opener), _BUFFER) as file:
            if b'"kajitori-runs"' in file.peek(1)[:99].replace(b"\0", b""):
                return ParsedLog(is_export=True)
            log.take(_line_reader(file))
    except OSError:
        log.skipped["unreadable"] = Skipped(log.path, "unreadable")
    return log.finish()


class _Speaker:
    """A speaker is a chain, and what has been put to its model since that last replied."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.was_prompted = False
        self.reminders = self.reminder_characters = 0

    def hear(self, text: str) -> None:
        start = text.find(_REMINDER)
        while start >= 0 and (end := text.find(_REMINDER_END, start)) >= 0:
            self.reminders += 1
            self.reminder_characters += end + len(_REMINDER_END) - start
            start = text.find(_REMINDER, end)

    def hand_over(self, call: Call) -> None:
        call.reminders += self.reminders
        call.reminder_characters += self.reminder_characters
        self.reminders = self.reminder_characters = 0


class _Log:
    def __init__(self, path: str) -> None:
        self.path = path.encode(errors="replace").decode()
        *folders, name = self.path.split(os.sep)
        self.stem = name.removesuffix(".jsonl")
        # Sub-agents' files lie in <project>/<session>/subagents, or in a folder under that.
        self.project = folders[-1]
        if "subagents" in folders[2:][-3:]:
            self.project = folders[-3 - folders[::-1].index("subagents")]
        self.skipped: dict[Fault, Skipped] = {}
        self.speakers: dict[tuple[str | None, str | None], _Speaker] = {}
        self.calls: dict[str, Call] = {}
        self.requests: dict[str, str] = {}  # the latest request that each reply's id came with
        self.tools: dict[str | None, ToolUse] = {}
        self.sidechains: dict[str | None, str] = {}  # the first row of each row's sidechain
        self.time = 0.0
        self.is_a_log = self.has_other_json = False

    def take(self, readline: Callable[[int], bytes]) -> None:
        row: Row | None
        number = 0
        while line := readline(MAX_LINE_BYTES):
            number += 1
            if len(line) >= MAX_LINE_BYTES:
                self._skip("too_long", number)
                while line and not line.endswith(b"\n"):
                    line = readline(_BUFFER)
                continue
            try:
                row = _decode_row(line)
            except _UNDECODABLE:
                if (row := self._salvage(line, number)) is None:
                    continue
            kind = row.type
            if kind == "progress" and not row.is_sidechain:
                self.is_a_log = True  # it may hold copies of a sub-agent's replies, which do not count again
            elif kind == "assistant":
                self._reply(row, number)
            elif kind == "user":
                self._input(row)
            elif row.subtype == "compact_boundary":
                self._boundary(row, number)
            elif row.attachment and row.attachment.type.endswith("reminder"):
                self._speaker(row).reminders += 1  # its wording is not logged
            elif row.is_sidechain and not row.agent_id:
                self._sidechain(row)
            elif row.session_id or row.type in ("summary", "file-history-snapshot"):
                self.is_a_log = True
            else:
                self.has_other_json = True

    def finish(self) -> ParsedLog:
        has_lines = self.has_other_json or "damaged" in self.skipped
        if has_lines and not (self.is_a_log or self.speakers):
            return ParsedLog(skipped=[Skipped(self.path, "not_a_log")])
        for speaker in self.speakers.values():
            if speaker.chain.calls:
                speaker.hand_over(speaker.chain.calls[-1])
        return ParsedLog([each.chain for each in self.speakers.values()], list(self.skipped.values()))

    def _reply(self, row: Row, number: int) -> None:
        message = row.message
        if not isinstance(message, Message):
            return self._skip("damaged", number)
        if message.model == "<synthetic>":  # Claude Code's own words, such as an error
            return None
        if row.is_sidechain and not row.agent_id:
            self._sidechain(row)  # the next row may name this one as its parent
        key = message.id or row.request_id or row.uuid or f"{self.path}:{number}"
        if row.request_id and self.requests.setdefault(key, row.request_id) != row.request_id:
            self.requests[key] = row.request_id
            self.calls.pop(key, None)  # a gateway may have used the id again. If not, the ledger joins them
        if (call := self.calls.get(key)) is None:
            if not self._set_time(row):
                return self._skip("damaged", number)
            speaker = self._speaker(row)
            call = self.calls[key] = Call(key, self.time, message.model or "unknown")
            call.opens_turn, speaker.was_prompted = speaker.was_prompted, False
            speaker.chain.calls.append(call)
            if speaker.reminders:
                speaker.hand_over(call)
        if message.usage and (not call.prompt or (message.usage.output_tokens or 0) > call.output):
            _set_usage(call, message.usage)
        for block in _blocks(message.content):
            if block.type == "tool_use" and not (block.id and block.id in self.tools):
                use = self.tools[block.id] = ToolUse(block.name or "unknown")
                call.tools += (use,)
            elif "<" in block.text and _MAY_LEAK.search(block.text):
                from kajitori.models import leaked_calls

                call.leaked += tuple(name for name in leaked_calls(block.text) if name not in call.leaked)
        return None

    def _input(self, row: Row) -> None:
        speaker = self._speaker(row)
        if not isinstance(row.message, Message):
            return
        is_prompt = not (row.is_meta or row.is_compact_summary)
        for block in _blocks(row.message.content):
            if block.type == "tool_result":
                is_prompt = False
                content = block.content
                text = content if isinstance(content, str) else "".join([b.text for b in _blocks(content)])
                if use := self.tools.get(block.tool_use_id):
                    use.characters, use.failed = len(text), bool(block.is_error)
            else:
                text = block.text
                is_prompt = is_prompt and not text.startswith("[Request interrupted")
            if "<" in text:
                speaker.hear(text)
        speaker.was_prompted |= is_prompt

    def _boundary(self, row: Row, number: int) -> None:
        if not self._set_time(row):
            return self._skip("damaged", number)
        facts = row.compact_metadata or CompactMetadata()
        key, trigger = row.uuid or f"{self.path}:{number}", facts.trigger or "unknown"
        boundary = Boundary(key, self.time, trigger, facts.pre_tokens, facts.post_tokens)
        return self._speaker(row).chain.boundaries.append(boundary)

    def _speaker(self, row: Row) -> _Speaker:
        agent = (row.agent_id or self._sidechain(row)) if row.is_sidechain else None
        if (speaker := self.speakers.get((row.session_id, agent))) is None:
            chain = Chain(self.project, row.session_id or self.stem)
            if agent:
                chain.agent, chain.agent_type = agent, self._agent_type(agent)
            speaker = self.speakers[row.session_id, agent] = _Speaker(chain)
        return speaker

    def _sidechain(self, row: Row) -> str:
        """Names a row's sub-agent. Older logs do not, and mix the rows of those that run at once."""
        if self.stem.startswith("agent-"):
            return self.stem.removeprefix("agent-")
        first = self.sidechains.get(row.parent_uuid or "") or row.uuid or "sidechain"
        self.sidechains[row.uuid] = first
        return first

    def _agent_type(self, agent: str) -> str:
        if agent.startswith("acompact-"):
            return "compaction"
        try:
            with open(self.path.removesuffix(".jsonl") + ".meta.json", "rb", opener=opener) as file:
                return str(msgspec.json.decode(file.read(20_000))["agentType"])[:100]
        except (OSError, LookupError, TypeError, *_UNDECODABLE):
            return ""

    def _set_time(self, row: Row) -> bool:
        """Takes a row's time, or keeps the last call's if it has none. Returns False if no time could be true."""
        if row.timestamp:
            try:
                moment = datetime.fromisoformat(row.timestamp)
            except ValueError:
                return False
            time = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
            if not 86_400 < time < _LAST_TIME:
                return False
            self.time = time
        return self.time > 0

    def _salvage(self, line: bytes, number: int) -> Row | None:
        if not line.strip(b" \t\r\n\xef\xbb\xbf"):
            return None
        row, is_whole = _salvaged(line)
        if not is_whole:
            self.is_a_log |= line.startswith(b"{") and b'"sessionId"' in line
            is_cut = row is None and line.startswith(b"{") and not line.endswith(b"\n")
            self._skip("cut" if is_cut else "damaged", number)
        return row

    def _skip(self, fault: Fault, number: int) -> None:
        self.skipped.setdefault(fault, Skipped(self.path, fault, number)).lines += 1


def _blocks(content: str | list[Block] | Block | None) -> list[Block]:
    if isinstance(content, list):
        return content
    return [content] if isinstance(content, Block) else [Block("text", content or "")]


def _set_usage(call: Call, usage: Usage) -> None:
    call.input, call.output = usage.input_tokens or 0, max(call.output, usage.output_tokens or 0)
    call.cache_write = usage.cache_creation_input_tokens or 0
    call.cache_read = usage.cache_read_input_tokens or 0
    call.prompt = call.input + call.cache_write + call.cache_read
    if usage.cache_creation and (for_an_hour := usage.cache_creation.ephemeral_1h_input_tokens):
        call.cache_write_1h = min(for_an_hour, call.cache_write)
    tier = "fast" if usage.speed == "fast" else usage.service_tier
    call.tier = "" if tier is None or tier == "standard" else tier
