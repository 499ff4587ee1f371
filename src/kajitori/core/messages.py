"""This module holds a conversation in one provider-neutral form, and that form as JSON."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, overload

from kajitori.core import own_files
from kajitori.core.errors import UsageError

if TYPE_CHECKING:
    from kajitori.events import ImageJson, MessageJson, PartJson, ResultJson, ToolFinishedData

MAX_IMAGE_BYTES = 20_000_000
_SIGNATURES = {b"\x89PNG\r\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}


@dataclass(frozen=True, slots=True)
class Text:
    """`Text` holds words, as a part of a message."""

    text: str


@dataclass(frozen=True, slots=True)
class Image:
    """`Image` is a picture, held as base64 so that the journal has exactly what the model saw."""

    media_type: str
    data: str = field(repr=False)

    @classmethod
    def from_bytes(cls, content: bytes) -> Image:
        media_type = image_type(content)
        if media_type is None:
            raise UsageError("That is not a PNG, JPEG, GIF or WebP image. Convert it to one of these.")
        if len(content) > MAX_IMAGE_BYTES:
            raise UsageError(f"An image may be {MAX_IMAGE_BYTES // 10**6} MB at most. Scale it down.")
        return cls(media_type, base64.b64encode(content).decode("ascii"))

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Image:
        try:
            with open(path, "rb", opener=own_files.opener) as file:
                return cls.from_bytes(file.read(MAX_IMAGE_BYTES + 1))
        except OSError as error:
            raise UsageError(f"Cannot read the image {path}: {error.strerror}.") from error


def image_type(content: bytes) -> str | None:
    """Returns the media type that the first bytes announce, if it is one that models accept."""
    if content[:4] == b"RIFF" and content[8:12] == b"WEBP":
        return "image/webp"
    return next((f"image/{name}" for start, name in _SIGNATURES.items() if content.startswith(start)), None)


@dataclass(frozen=True, slots=True)
class Reasoning:
    """`Reasoning` holds a model's thinking. `data` is whatever its provider wants back, and goes only to `origin`.

    `signed` reasoning is bound to the prefix that it followed, so a new epoch drops it.
    """

    text: str
    origin: str
    data: Any = None
    signed: bool = False


@dataclass(frozen=True, slots=True)
class ToolCall:
    """`malformed` holds the model's own text when that was no JSON object; `arguments` is then empty."""

    id: str
    name: str
    arguments: dict[str, Any]
    malformed: str | None = None


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A `ToolResult` holds what a tool call gave, as a part of a message."""

    call_id: str
    name: str
    text: str
    images: tuple[Image, ...] = ()
    is_error: bool = False


Part = Text | Image | Reasoning | ToolCall | ToolResult
Role = Literal["user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class Message:
    """A message is one turn. A `tool` message holds the results of every call in the message before it, in order."""

    role: Role
    parts: tuple[Part, ...]
    # An adapter keeps its wire form here, so that a history is encoded once and then only joined.
    encoded: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text | ToolResult)])

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    def to_data(self) -> MessageJson:
        return {"role": self.role, "parts": [part_to_data(part) for part in self.parts]}

    @classmethod
    def from_data(cls, data: MessageJson) -> Message:
        return cls(data["role"], tuple([part_from_data(part) for part in data["parts"]]))


def part_to_data(part: Part) -> PartJson:
    data: PartJson
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, ToolCall):
        data = {"type": "call", "id": part.id, "name": part.name, "arguments": part.arguments}
        if part.malformed is not None:
            data["malformed"] = part.malformed
        return data
    if isinstance(part, ToolResult):
        data = {"type": "result", "id": part.call_id, "name": part.name, "text": part.text}
        if part.images:
            data["images"] = [_image_to_data(image) for image in part.images]
        if part.is_error:
            data["is_error"] = True
        return data
    if isinstance(part, Image):
        return _image_to_data(part)
    return {
        "type": "reasoning",
        "text": part.text,
        "origin": part.origin,
        "data": part.data,
        "signed": part.signed,
    }


def _image_to_data(image: Image) -> ImageJson:
    return {"type": "image", "media_type": image.media_type, "data": image.data}


def part_from_data(data: PartJson) -> Part:
    match data["type"]:
        case "text":
            return Text(data["text"])
        case "call":
            return ToolCall(data["id"], data["name"], data["arguments"], data.get("malformed"))
        case "result":
            return result_from_data(data)
        case "image":
            return Image(data["media_type"], data["data"])
        case "reasoning":
            return Reasoning(data["text"], data["origin"], data["data"], data["signed"])
    raise UsageError(f"A message has a part of unknown type {data['type']!r}. Upgrade kajitori to read it.")


def result_from_data(data: ResultJson | ToolFinishedData) -> ToolResult:
    images = tuple([Image(image["media_type"], image["data"]) for image in data.get("images", ())])
    return ToolResult(data["id"], data["name"], data["text"], images, data.get("is_error", False))


class Prefix(Sequence[Message]):
    """A `Prefix` is a view of a list as it is now. The list may grow at its end, and must not change otherwise.

    All views of one list share `encoded`, where an adapter keeps what it has made of the messages so far.
    """

    __slots__ = ("_length", "_messages", "encoded")

    def __init__(self, messages: list[Message], encoded: dict[str, list[bytes]]) -> None:
        self._messages, self._length, self.encoded = messages, len(messages), encoded

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Message]:
        return islice(self._messages, self._length)

    @overload
    def __getitem__(self, index: int) -> Message: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[Message, ...]: ...

    def __getitem__(self, index: int | slice) -> Message | tuple[Message, ...]:
        places = range(self._length)[index]
        if isinstance(places, range):
            return tuple(map(self._messages.__getitem__, places))
        return self._messages[places]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prefix | tuple) and tuple(self) == tuple(other)

    def __repr__(self) -> str:
        return repr(tuple(self))
