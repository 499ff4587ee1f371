"""This module reads one Claude Code log.

A reply is spread over several rows, each with the usage as it stood by then.
"""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from kajitori.apps.logs import rows
from kajitori.apps.logs.records import Boundary, Call, Chain, Fault, ParsedLog, Skipped, ToolUse
from kajitori.apps.logs.rows import Block, Message, Row, Usage
from kajitori.text import opener

_REMINDER, _REMINDER_END = "<system-reminder>", "</system-reminder>"
_MAY_LEAK = re.compile("invoke |<function=|<tool_call>")
_BUFFER = 1 << 18
_LAST_TIME = 2**35  # about the year 3000


def read(path: str) -> ParsedLog:
    log = _Log(path)
    try:
        with io.BufferedReader(io.FileIO(path, opener=opener), _BUFFER) as file:
            if b'"kajitori-runs"' in file.peek(1)[:99].replace(b"\0", b""):
                return ParsedLog(is_export=True)
            log.take(rows.line_reader(file))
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
        while line := readline(rows.MAX_LINE_BYTES):
            number += 1
            if len(line) >= rows.MAX_LINE_BYTES:
                self._skip("too_long", number)
                while line and not line.endswith(b"\n"):
                    line = readline(_BUFFER)
                continue
            try:
                row = rows.decode(line)
            except rows.UNDECODABLE:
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
        facts = row.compact_metadata or rows.CompactMetadata()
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
        """Names the sub-agent that a row belongs to.

        Older logs do not name their sub-agents, and mix the rows of those that run at once.
        """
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
        except (OSError, LookupError, TypeError, *rows.UNDECODABLE):
            return ""

    def _set_time(self, row: Row) -> bool:
        """Sets the current time from a row.

        A row with no time has that of the call before it. False if there is none that could be true.
        """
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
        row, is_whole = rows.salvage(line)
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
