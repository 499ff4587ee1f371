"""This module reads what the model writes, as it writes it: text to pass on, then calls."""

from __future__ import annotations

import json
import re

from kajitori.core.messages import Part, Text, ToolCall
from kajitori.models.local.prompt import CLOSE_CALL, OPEN_CALL

_OPENING = re.compile(rf"\s*{OPEN_CALL}\s*")
_CLOSING = re.compile(rf"\s*{CLOSE_CALL}\s*")
_LOOP_CHARACTERS = 600
_LOOP_TURNS = 6


class Transcript:
    def __init__(self, has_tools: bool) -> None:
        self.written = ""
        self._has_tools = has_tools
        self._passed = 0

    def add(self, delta: str, last: bool = False) -> str:
        """Returns the text that is now known not to be the start of a call."""
        self.written += delta
        end = self._text_end()
        if self._has_tools and not last and end == len(self.written):
            tag = self.written.rfind("<", self._passed)
            if tag >= 0 and OPEN_CALL.startswith(self.written[tag:]):
                end = tag
        text, self._passed = self.written[self._passed : end], end
        return text

    def is_looping(self) -> bool:
        """Tells whether the text repeats itself, which greedy decoding can do for ever.

        A standing penalty would also spoil repeats that are meant.
        """
        recent = self.written[-64:]
        previous = self.written.rfind(recent, 0, len(self.written) - 1)
        period = len(self.written) - len(recent) - previous
        span = max(_LOOP_CHARACTERS, period * _LOOP_TURNS)
        tail = self.written[-span:]
        return previous >= 0 and len(tail) == span and tail[period:] == tail[:-period]

    def parts(self, finished: bool = True, must_call: bool = False) -> tuple[Part, ...]:
        """Raises `ValueError` unless the calls are whole, and all that the model meant to make."""
        position = self._text_end()
        if not finished and self._has_tools and (must_call or position < len(self.written)):
            raise ValueError("the reply was cut among its calls")
        text = self.written[:position]
        parts: list[Part] = [Text(text)] if text.strip() else []
        while position < len(self.written):
            if not (opening := _OPENING.match(self.written, position)):
                raise ValueError("text follows a call")
            data, position = json.JSONDecoder(strict=False).raw_decode(self.written, opening.end())
            closing = _CLOSING.match(self.written, position)
            match data:
                case {"name": str(name), "arguments": dict(arguments)} if closing:
                    parts.append(ToolCall("", name, arguments))
                    position = closing.end()
                case _:
                    raise ValueError("a call is incomplete")
        return tuple(parts)

    def _text_end(self) -> int:
        start = self.written.find(OPEN_CALL, self._passed) if self._has_tools else -1
        return len(self.written) if start < 0 else start
