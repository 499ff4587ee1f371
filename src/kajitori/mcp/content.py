"""This module turns a server's results into the text and images that a model can be shown."""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from kajitori.core.messages import Image, image_type
from kajitori.core.prompts import prompt
from kajitori.core.text import decode, dump

Content = str | list[str | Image]
"""Text, or where there are images, the parts in their order."""
_SAMPLED = 50


def of_result(result: dict[str, Any]) -> Content:
    parts = [of_block(block) for block in result.get("content", ())]
    text = "\n".join(part for part in parts if isinstance(part, str))
    if (structured := result.get("structuredContent")) is not None and not _repeats(text, structured, parts):
        parts.append(dump(structured).decode())
    return joined(parts)


def joined(parts: list[str | Image]) -> Content:
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def of_block(block: dict[str, Any]) -> str | Image:
    match block.get("type"):
        case "text":
            return str(block["text"])
        case "resource":
            return of_resource(block["resource"])
        case "resource_link":
            about = " ".join(filter(None, (block.get("name"), block.get("description"))))
            return prompt(__file__, "link", uri=block["uri"], about=about)
        case _:
            return _binary(block.get("data", ""), block.get("mimeType", "data"))


def of_resource(resource: dict[str, Any]) -> str | Image:
    if "text" in resource:
        return str(resource["text"])
    return _binary(resource.get("blob", ""), resource.get("mimeType", "data"))


def _binary(encoded: str, media_type: str) -> str | Image:
    content = b""
    with contextlib.suppress(ValueError):  # bad base64, an image that is too large, or bytes that are no text
        content = base64.b64decode(encoded)
        if image_type(content):
            return Image.from_bytes(content)
        if media_type.startswith("text/") or media_type.endswith(("json", "xml")):
            return decode(content)
    return prompt(__file__, "left out", size=len(content), media_type=media_type[:80])


def _repeats(text: str, structured: Any, parts: list[str | Image]) -> bool:
    """Returns whether the text repeats the data. Most servers send a result twice, as text and as data.
    Some keep the facts for the data alone."""
    if not text:
        return bool(parts)  # the data beside an image is the image again
    with contextlib.suppress(ValueError, RecursionError):
        if structured in ((parsed := json.loads(text)), {"result": parsed}):
            return True
    return all(leaf in text for leaf in itertools.islice(_leaves(structured), _SAMPLED))


def _leaves(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _leaves(item)
    elif data is not None:
        yield data if isinstance(data, str) else json.dumps(data)
