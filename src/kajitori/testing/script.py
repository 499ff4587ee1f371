"""This module plays scripts, the replies that a stand-in for a model gives, and has the stand-in for one process."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from kajitori.core.errors import ModelError, UsageError
from kajitori.core.messages import Message, Part, Reasoning, Text, ToolCall
from kajitori.core.model import Listener, Profile, Reply, Request
from kajitori.core.usage import Usage
from kajitori.models import tokens


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """Returns a script item in which the model calls `tool`."""
    return ToolCall("", tool, to_jsonable_python(arguments))


class Script:
    """`Script` hands out its items in order. One that is a single function answers every request."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items
        self._used = 0
        self._lock = threading.Lock()
        self._endless = len(items) == 1 and _is_function(items[0])

    def next(self, request: Any) -> Any:
        """Returns the next item, or what it makes of `request` if it is a function. That may be an awaitable."""
        with self._lock:
            if not self._endless and self._used == len(self._items):
                raise ModelError(
                    f"The script has run out after {self._used} item{'' if self._used == 1 else 's'}, "
                    "and the model was asked again. Add an item for this call."
                )
            item = self._items[0 if self._endless else self._used]
            self._used += 1
        return item(request) if _is_function(item) else item


async def settled(item: Any) -> Any:
    return await item if inspect.isawaitable(item) else item


def is_error(item: Any) -> bool:
    return isinstance(item, BaseException) or (isinstance(item, type) and issubclass(item, BaseException))


def _is_function(item: Any) -> bool:
    return callable(item) and not isinstance(item, type)


def to_message(item: Any, turn: int) -> Message:
    """Returns the assistant message that a text, a call or a list of them stands for."""
    parts: list[Part] = []
    for index, piece in enumerate(item if isinstance(item, list | tuple) else [item]):
        if isinstance(piece, str):
            if piece:
                parts.append(Text(piece))
        elif isinstance(piece, ToolCall):
            parts.append(
                ToolCall(piece.id or f"call_{turn}_{index}", piece.name, piece.arguments, piece.malformed)
            )
        elif isinstance(piece, Text | Reasoning):
            parts.append(piece)
        else:
            raise UsageError(
                f"A script cannot hold {piece!r}. An item is a string, call(...), a list of those, "
                "an exception, or a function that returns one of them."
            )
    return Message("assistant", tuple(parts))


def pieces(text: str, size: int = 8) -> list[str]:
    """Returns text as a stream delivers it, cut with no regard for words."""
    return [text[start : start + size] for start in range(0, len(text), size)]


class ScriptedModel:
    """`ScriptedModel` is a model that gives the replies that you write for it. Each item of `script` answers one model
    call.

    An item is a string, `call("tool", **arguments)`, a list of those, a `Reply`, an exception to raise, or a
    function from the `Request` to any of these. A script of one function answers every call.
    """

    def __init__(
        self,
        *script: Any,
        name: str = "scripted",
        usd_per_call: float | None = 0.0,
        profile: Profile = Profile(),  # noqa: B008 (it is frozen)
        delay: float = 0.0,
    ) -> None:
        self.name = name
        self.profile = profile
        self.requests: list[Request] = []
        self._script = Script(script)
        self._usd = usd_per_call
        self._delay = delay

    def is_priced(self) -> bool:
        return self._usd is not None

    async def quote(self, input_tokens: int) -> tuple[float, float] | None:
        """Returns the price of a call. With no `usd_per_call`, a `Reply` in the script may still have a price."""
        return (self._usd, 0.0) if self._usd else None

    async def complete(self, request: Request, listener: Listener) -> Reply:
        # The caller may go on appending to its list, and the record must stay as it was sent.
        request = replace(request, messages=tuple(request.messages))
        self.requests.append(request)
        item = await settled(self._script.next(request))
        await asyncio.sleep(self._delay)
        if is_error(item):
            raise item
        reply = item if isinstance(item, Reply) else self._reply(item, request)
        for part in reply.message.parts if request.stream else ():
            if isinstance(part, Text | Reasoning):
                for piece in pieces(part.text):
                    (listener.text if isinstance(part, Text) else listener.reasoning)(piece)
        return reply

    def _reply(self, item: Any, request: Request) -> Reply:
        message = to_message(item, len(request.messages))
        usage = Usage(tokens.in_request(request), tokens.in_message(message), usd=self._usd)
        return Reply(message, usage, self.name)
