"""This module writes a conversation as a ChatML prompt. Each prompt starts with the one before it and its reply."""

from __future__ import annotations

import json
import re
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from kajitori.core.errors import ModelError
from kajitori.core.messages import Image, Message, ToolCall, ToolResult
from kajitori.core.model import Epoch, Request
from kajitori.models.local.signatures import signature

START, END = "<|im_start|>", "<|im_end|>"
OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"
# The runtime tokenises each piece of a prompt alone, so a special token cut in two is plain text. Cutting
# everything shaped like one needs no list of them, which differs by model.
_INSIDE_TAG = re.compile(r"(?<=<)(?=[^\s<>]{1,64}>|\|)")


class _Pieces(list[str]):
    """The pieces are strings that join to the prompt. Only `markup` can yield a special token."""

    def markup(self, text: str) -> None:
        self[-1] += text

    def plain(self, text: str) -> None:
        joined = self[-1] + text
        # A tag can also form across two texts, the first of which ends in its opening part.
        start = len(self[-1]) if self[-1].rfind("<") <= self[-1].rfind(">") else self[-1].rfind("<")
        cuts = [0, *(match.start() for match in _INSIDE_TAG.finditer(joined, start + 1)), len(joined)]
        self[-1:] = [joined[begin:end] for begin, end in pairwise(cuts)]


def system(epoch: Epoch, thinks: bool) -> list[str]:
    """Returns the system turn, less the token that opens it."""
    pieces = _Pieces(["system\n"])
    head = [_text("system.md")] if thinks else []
    pieces.plain("\n\n".join(filter(None, [*head, epoch.instructions.strip()])))
    if epoch.tools:
        before, after = _text("tools.md").split("{signatures}")
        pieces.markup(before if pieces == ["system\n"] else "\n\n" + before)
        pieces.plain("\n".join(map(signature, epoch.tools)))
        pieces.markup(after)
    pieces.markup(END)
    return pieces


def conversation(request: Request, thinks: bool) -> list[str]:
    """Returns what follows the system turn, up to where the model speaks."""
    pieces = _Pieces([""])
    assistant = f"\n{START}assistant\n" + ("<think>\n\n</think>\n" if thinks else "")
    for message in request.messages:
        pieces.markup(assistant if message.role == "assistant" else f"\n{START}user\n")
        if message.role == "tool":
            _results(pieces, message)
        else:
            _speech(pieces, message)
        pieces.markup(END)
    pieces.markup(assistant)
    return pieces


def _speech(pieces: _Pieces, message: Message) -> None:
    if any(isinstance(part, Image) for part in message.parts):
        raise ModelError("The local model cannot see images. Leave them out, or choose another with --model.")
    pieces.plain(message.text)
    for index, call in enumerate(message.calls):
        pieces.markup(f"\n{OPEN_CALL}\n" if index else f"{OPEN_CALL}\n")
        pieces.plain(_call(call))
        pieces.markup(f"\n{CLOSE_CALL}")


def _call(call: ToolCall) -> str:
    data: dict[str, Any] = {"name": call.name, "arguments": call.arguments}
    return json.dumps(data, ensure_ascii=False)


def _results(pieces: _Pieces, message: Message) -> None:
    """Adds tool results, each of which is a user turn to this model.

    Without a heading it reads one as a new question.
    """
    for index, result in enumerate(part for part in message.parts if isinstance(part, ToolResult)):
        heading = "Error from" if result.is_error else "Result of"
        pieces.plain(("\n\n" if index else "") + f"{heading} {result.name}:\n{result.text}")
        if result.images:
            pieces.plain(f"\n[{len(result.images)} image(s) left out: you cannot see images.]")


@cache
def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8").strip()
