"""This module turns whatever a tool returns or raises into a result that can be stored and shown to a model."""

from __future__ import annotations

import base64
import re
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from kajitori.core.error_reports import summary
from kajitori.core.errors import ToolError, UsageError
from kajitori.core.messages import Image, ToolCall, ToolResult, image_type
from kajitori.core.secrets import mask
from kajitori.core.text import decode, dump, mend

MAX_CHARACTERS = 50_000_000
MAX_IMAGES = 8
_BASE64_IMAGE = r"(?:data:image/\w+;base64,)?((?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/]{20,}={0,2})"
_WHOLE_IMAGE, _QUOTED_IMAGE = re.compile(_BASE64_IMAGE + r"\s*"), re.compile(f'"{_BASE64_IMAGE}"')
# The last bytes of a whole image. A provider would refuse a cut one, in this request and in every later one.
_ENDINGS = (b"IEND\xaeB`\x82", b"\xff\xd9", b"\x00;")


def to_result(call: ToolCall, value: Any) -> ToolResult:
    images: list[Image] = []
    text = mask(mend(_text(value, images)))
    if len(text) > MAX_CHARACTERS:
        text = (
            f"{text[:MAX_CHARACTERS]}\n[Cut here: a result may have {MAX_CHARACTERS:,} characters at most.]"
        )
    return ToolResult(call.id, call.name, text, tuple(images))


def to_error(call: ToolCall, error: BaseException | str) -> ToolResult:
    text = (str(error) or "The call was refused.") if isinstance(error, str | ToolError) else summary(error)
    return ToolResult(call.id, call.name, mask(mend(text)), is_error=True)


def _text(value: Any, images: list[Image]) -> str:
    if isinstance(value, str):
        match = _WHOLE_IMAGE.fullmatch(value)
        return (match and _attach_base64(match[1], images)) or value
    if value is None:
        return ""
    if isinstance(value, Image | bytes | bytearray):
        return _leaf(value, images)
    try:
        plain = _without_binary(value, images)
        try:
            text = to_json(plain, bytes_mode="base64", fallback=str).decode()
        except (PydanticSerializationError, UnicodeError):
            text = dump(plain).decode()
    except (TypeError, ValueError, RecursionError):
        return repr(value)  # the tool has run, so the model must hear something
    return _QUOTED_IMAGE.sub(lambda m: f'"{name}"' if (name := _attach_base64(m[1], images)) else m[0], text)


def _without_binary(value: Any, images: list[Image]) -> Any:
    if isinstance(value, dict):
        return {key: _without_binary(item, images) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_binary(item, images) for item in value]
    return _leaf(value, images) if isinstance(value, Image | bytes | bytearray) else value


def _leaf(value: Image | bytes | bytearray, images: list[Image]) -> str:
    if isinstance(value, Image):
        return _attach(value, images)
    content = bytes(value)
    try:
        return _attach(Image.from_bytes(content), images) if image_type(content) else decode(content)
    except (UnicodeError, UsageError):
        return f"[{len(content):,} bytes that are neither text nor an image that fits, in base64] " + (
            base64.b64encode(content).decode()
        )


def _attach_base64(encoded: str, images: list[Image]) -> str | None:
    try:
        content = base64.b64decode(encoded, validate=True)
        whole = content.endswith(_ENDINGS) or int.from_bytes(content[4:8], "little") + 8 == len(content)
        return _attach(Image.from_bytes(content), images) if whole and len(images) < MAX_IMAGES else None
    except ValueError:
        return None


def _attach(image: Image, images: list[Image]) -> str:
    if len(images) == MAX_IMAGES:
        return f"[an image, left out: a result may have {MAX_IMAGES} at most]"
    images.append(image)
    return f"[image {len(images)}]"
