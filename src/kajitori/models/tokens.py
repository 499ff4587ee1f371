"""This module estimates token counts for a model that reports none."""

from __future__ import annotations

from kajitori.core.messages import Image, Message, ToolCall
from kajitori.core.model import Request
from kajitori.core.text import dump, estimate_tokens

_KEY = "estimated tokens"


def in_request(request: Request) -> int:
    epoch = request.epoch
    count: int | None = epoch.encoded.get(_KEY)
    if count is None:
        tools = [tool.name + tool.description + dump(tool.parameters).decode() for tool in epoch.tools]
        count = epoch.encoded[_KEY] = estimate_tokens("".join([epoch.instructions, *tools]))
    return count + sum(map(in_message, request.messages))


def in_message(message: Message) -> int:
    count: int | None = message.encoded.get(_KEY)
    if count is None:
        texts = [
            part.name + dump(part.arguments).decode() if isinstance(part, ToolCall) else part.text
            for part in message.parts
            if not isinstance(part, Image)
        ]
        count = message.encoded[_KEY] = estimate_tokens("".join(texts))
    return count
