"""This module holds one message of the context with what is known about it, and makes its smaller forms.

Sizes here are in characters or bytes, never in estimated tokens, so that a later release with a better
estimate still rebuilds an old request exactly.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from kajitori.core.json_strings import strings_in
from kajitori.core.messages import Image, Message, Reasoning, Text, ToolCall, ToolResult
from kajitori.core.prompts import prompt
from kajitori.core.text import dump, estimate_tokens

if TYPE_CHECKING:
    from kajitori.events import LabelJson

Kind = Literal["input", "message", "reply", "results", "summary", "log"]
READ_RESULT = "read_result"
IMAGE_TOKENS = 1_600  # what providers charge for a picture at the size to which they scale a large one
_FRAMING_TOKENS = 4
_STUB_TOKENS = 14
_BULKY_BYTES = 200
_KEEPS_IMAGES_ABOVE = 400
_STUB = re.compile(r"\[pruned: [\d,]+ chars, id \S+\]")


@dataclass(slots=True)
class Part:
    message: Message
    kind: Kind
    reason: str
    labels: list[LabelJson]
    handle: str
    pin: str = ""
    said: Sequence[str] = ()  # the user's own words in it
    state: Literal["whole", "pruned", "clipped"] = "whole"
    run: str = ""  # the turn that it is from or, of a summary, the last that it covers
    tokens: int = 0
    spare: int = 0  # what pruning would free
    left_out: int = 0
    is_signed: bool = False  # it has reasoning that is bound to what comes before it

    def __post_init__(self) -> None:
        self.show(self.message)

    def to_data(self) -> list[Any]:
        known = [self.kind, self.reason, self.labels, self.handle, self.pin, self.said, self.state, self.run]
        return [self.message.to_data(), self.left_out, *known]

    @classmethod
    def from_data(cls, data: list[Any]) -> Part:
        part = cls(Message.from_data(data[0]), *data[2:])
        part.left_out = data[1]
        return part

    def show(self, message: Message) -> None:
        before, self.message = self.tokens, message
        tokens = spare = 0
        self.is_signed = False
        for piece in message.parts:
            tokens += _FRAMING_TOKENS
            if isinstance(piece, ToolResult):
                size = estimate_tokens(piece.text) + IMAGE_TOKENS * len(piece.images)
                spare += size - _STUB_TOKENS if piece.images or _is_bulky(piece.text) else 0
            elif isinstance(piece, ToolCall):
                size = (len(piece.name) + len(piece.id)) // 2
                for name, value in piece.arguments.items():
                    text = as_text(value)
                    size += len(name) // 3 + (cost := estimate_tokens(text)) + 1
                    spare += cost - _STUB_TOKENS if _is_bulky(text) else 0
            else:
                size = IMAGE_TOKENS if isinstance(piece, Image) else estimate_tokens(piece.text)
                self.is_signed |= isinstance(piece, Reasoning) and piece.signed
            tokens += size
        self.tokens, self.spare = tokens, spare
        self.left_out += max(0, before - tokens)

    def prune(self, result_sizes: dict[str, int]) -> None:
        pieces = list(self.message.parts)
        for index, piece in enumerate(pieces):
            if isinstance(piece, ToolResult) and (piece.images or _is_bulky(piece.text)):
                stub = _stub(result_sizes.get(piece.call_id, len(piece.text)), piece.call_id)
                pieces[index] = ToolResult(piece.call_id, piece.name, stub, (), piece.is_error)
            elif isinstance(piece, ToolCall):
                pieces[index] = _with_stubs(piece, _is_bulky)
        self.state = "pruned"
        self.show(Message(self.message.role, tuple(pieces)))

    def clipped(self, characters: int, rules: Sequence[str] = ()) -> Message:
        """Returns the message with only the start and the end of each text, where its point tends to be."""
        sees = characters > _KEEPS_IMAGES_ABOVE
        pieces: list[Any] = []
        for piece in self.message.parts:
            if isinstance(piece, Text):
                pieces.append(Text(_ends(piece.text, characters, self.handle)))
            elif isinstance(piece, ToolResult):
                text = _ends(piece.text, characters, piece.call_id)
                pieces.append(replace(piece, text=text, images=piece.images if sees else ()))
            elif isinstance(piece, ToolCall):
                pieces.append(_with_stubs(piece, lambda text: len(text) > characters))
            elif isinstance(piece, Image):
                pieces.append(piece if sees else Text(prompt(__file__, "image left out")))
        if rules:
            pieces.append(Text("\n\n" + prompt(__file__, "rules of the middle", rules="\n".join(rules))))
        return Message(self.message.role, tuple(pieces))

    @property
    def trust(self) -> str:
        return "untrusted" if any(label["trust"] == "untrusted" for label in self.labels) else "trusted"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dump(value).decode()


def holds_a_stub(value: Any) -> bool:
    """Tells whether a value holds a stub, which a model may copy from its old arguments in place of the real text."""
    return any(_STUB.fullmatch(text.strip()) for text in strings_in(value))


def excerpt(handle: str, text: str, start: int, end: int) -> str:
    if end >= len(text):
        return text[start:]
    note = prompt(__file__, "clipped", rest=len(text) - end, tool=READ_RESULT, id=handle, offset=end)
    return f"{text[start:end]}\n{note}"


def _is_bulky(text: str) -> bool:
    return len(text) > _BULKY_BYTES or (not text.isascii() and len(text.encode()) > _BULKY_BYTES)


def _stub(size: int, handle: str) -> str:
    return f"[pruned: {size:,} chars, id {handle}]"


def _with_stubs(call: ToolCall, is_large: Callable[[str], bool]) -> ToolCall:
    texts = {name: as_text(value) for name, value in call.arguments.items()}
    stubs = {name: _stub(len(text), f"{call.id}.{name}") for name, text in texts.items() if is_large(text)}
    return replace(call, arguments={**call.arguments, **stubs})


def _ends(text: str, characters: int, handle: str) -> str:
    head, tail = characters * 2 // 3, characters // 3
    note = prompt(__file__, "middle left out", tool=READ_RESULT, id=handle, offset=head)
    return (
        text if len(text) <= characters + len(note) else f"{text[:head]}\n{note}\n{text[len(text) - tail :]}"
    )
