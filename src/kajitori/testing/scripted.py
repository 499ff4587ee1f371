"""A model that answers from a script, in the same process, for tests that need no network."""

from __future__ import annotations

import asyncio
from typing import Any

from kajitori.core.messages import Message, Reasoning, Text, ToolCall, ToolResult
from kajitori.core.model import Listener, Profile, Reply, Request
from kajitori.core.text import dump, estimate_tokens
from kajitori.core.usage import Usage
from kajitori.testing.script import Script, pieces, to_message


class ScriptedModel:
    """Each item of `script` answers one model call.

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

    async def complete(self, request: Request, listener: Listener) -> Reply:
        # The caller may go on appending to its list, and the record must stay as it was sent.
        request = Request(request.epoch, tuple(request.messages), request.tool_choice, request.stream)
        self.requests.append(request)
        item = await self._script.next(request)
        await asyncio.sleep(self._delay)
        if isinstance(item, BaseException):
            raise item
        reply = item if isinstance(item, Reply) else self._reply(item, request)
        for part in reply.message.parts if request.stream else ():
            if isinstance(part, Text | Reasoning):
                for piece in pieces(part.text):
                    (listener.text if isinstance(part, Text) else listener.reasoning)(piece)
        return reply

    def _reply(self, item: Any, request: Request) -> Reply:
        message = to_message(item, len(request.messages))
        epoch = request.epoch
        tools = dump([(tool.name, tool.description, tool.parameters) for tool in epoch.tools]).decode()
        sent = estimate_tokens(epoch.instructions + tools) + sum(map(_tokens, request.messages))
        return Reply(message, Usage(sent, _tokens(message), usd=self._usd), self.name)


def _tokens(message: Message) -> int:
    count: int | None = message.encoded.get(ScriptedModel)
    if count is None:
        texts = [part.text for part in message.parts if isinstance(part, Text | Reasoning | ToolResult)]
        calls = [p.name + dump(p.arguments).decode() for p in message.parts if isinstance(p, ToolCall)]
        count = message.encoded[ScriptedModel] = estimate_tokens("".join(texts + calls))
    return count
