"""The formats' readers share this module: lenient JSON, token counts, and the rule that half a call never runs."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic_core import from_json

from kajitori.core.errors import ModelError
from kajitori.core.messages import Message, Part, ToolCall
from kajitori.core.model import Request, Stop
from kajitori.core.text import dump, mend
from kajitori.models.prices import Bill


@dataclass(eq=False)
class ProviderError(Exception):
    """This is a provider's error object, which may arrive with any status. Its text may still hold the key."""

    body: Any
    status: int | None = None
    retry_after: float | None = None


class Decoder(ABC):
    """A decoder builds one reply, from the events of a stream or from a whole body.

    Deltas wait in `deltas`, as (is it visible text, the text), so that a listener's own exceptions are never
    mistaken for a malformed reply.
    """

    def __init__(self, origin: str, request: Request) -> None:
        self.origin = origin
        self.request = request
        self.deltas: list[tuple[bool, str]] = []
        self.bill: Bill | None = None
        self.stop: Stop | None = None
        self.ended = False  # the last frame has come

    @abstractmethod
    def event(self, data: Any) -> None: ...

    @abstractmethod
    def whole(self, data: Any) -> None: ...

    @abstractmethod
    def parts(self) -> list[Part]: ...

    def done(self) -> None:
        """Takes the `[DONE]` frame."""
        self.ended = True

    def finish(self) -> tuple[Message, Stop]:
        if self.stop is None:
            raise ModelError("The reply ended before it was complete.", fault="transient")
        message = Message("assistant", tuple(self.parts()))
        if self.stop == "length" and message.calls:
            raise ModelError(
                f"The reply reached the output limit in a call to {message.calls[-1].name or 'a tool'}, "
                "so no call was run. Raise max_output_tokens.",
                fault="cut",
            )
        if self.stop == "refusal" and message.calls:
            raise ModelError("The provider's content filter stopped the reply in a tool call.")
        return message, self.stop


def parse(text: bytes | str) -> Any:
    """Parses JSON as servers write it, even with half a surrogate pair or a raw newline. Raises `ValueError`."""
    try:
        return from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        source = text.decode("utf-8-sig", "replace") if isinstance(text, bytes) else text
        try:
            return json.loads(source, strict=False, parse_constant=_refuse)
        except RecursionError:
            raise ValueError("nested too deeply") from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def tool_call(id: Any, name: Any, arguments: Any) -> ToolCall:
    """Makes a call. `arguments` may be an object, JSON text, that text quoted once more, or nothing at all."""
    id, name, value = str(id or ""), mend(str(name or "")), arguments
    try:
        for _ in range(2):
            if isinstance(value, str):
                value = parse(value) if value.strip() else None
        if value is None or isinstance(value, dict):
            # Through JSON once more, so that it holds nothing that cannot be stored and sent back.
            return ToolCall(id, name, from_json(dump(value or {}), allow_inf_nan=False))
    except ValueError:
        pass
    return ToolCall(id, name, {}, mend(arguments) if isinstance(arguments, str) else dump(arguments).decode())


def count(usage: Any, *path: str) -> int:
    """Returns a token count. Servers leave out or null whatever they do not track."""
    for key in path:
        if not isinstance(usage, dict) or not (usage := usage.get(key)):
            return 0
    return int(usage) if isinstance(usage, (int, float)) and usage > 0 else 0


def reported_cost(usage: dict[str, Any]) -> float | None:
    """Returns OpenRouter's own figure. On the user's own upstream key, that is only its fee."""
    cost = usage.get("cost")
    if not isinstance(cost, int | float) or cost < 0:
        return None
    upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost") if usage.get("is_byok") else 0
    return float(cost + (upstream or 0))
