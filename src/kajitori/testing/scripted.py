"""This module provides a model that answers from a script, in the same process, for tests that need no network."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Any

from kajitori.core.messages import Reasoning, Text
from kajitori.core.model import Listener, Profile, Reply, Request
from kajitori.core.usage import Usage
from kajitori.models import tokens
from kajitori.testing.script import Script, is_error, pieces, settled, to_message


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
