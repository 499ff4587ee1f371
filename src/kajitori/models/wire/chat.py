"""This module writes requests in the Chat Completions format, and reads the replies."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kajitori.core.errors import ModelError
from kajitori.core.messages import Image, Message, Part, Reasoning, Text, ToolResult
from kajitori.core.model import Request, Stop, ToolSpec
from kajitori.core.text import dump, mend
from kajitori.models.prices import Bill
from kajitori.models.wire import schemas
from kajitori.models.wire.config import WireConfig, call_id, data_url
from kajitori.models.wire.decoder import Decoder, ProviderError, count, parse, reported_cost, tool_call

_ID = re.compile(r".{1,40}")
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
# Google's documented stand-in for the signature of a call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_BRIDGE = Message("assistant", (Text("OK."),))
_STOPS: dict[str, Stop] = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "content_filter": "refusal",
}
_THOUGHTS = frozenset({"reasoning_content", "reasoning", "reasoning_details", "extra_content"})
_BROKEN = ("error", "abort", "insufficient_system_resource", "network_error")


def head(config: WireConfig, request: Request, notes: list[str]) -> dict[str, Any]:
    epoch, quirks = request.epoch, config.quirks
    settings = config.fit(epoch.settings, notes)
    body: dict[str, Any] = {"model": config.model}
    if epoch.tools:
        body["tools"] = [_tool(config, tool) for tool in epoch.tools]
        softened = request.tool_choice == "required" and "no_required" in quirks
        if request.tool_choice != "auto" and not softened and "no_tool_choice" not in quirks:
            body["tool_choice"] = request.tool_choice
    if settings.temperature is not None:
        body["temperature"] = settings.temperature
    if settings.max_output_tokens:
        name = "max_completion_tokens" if "max_completion_tokens" in quirks else "max_tokens"
        body[name] = settings.max_output_tokens
    effort = settings.reasoning_effort
    if epoch.tools and "no_effort_with_tools" in quirks and effort != "none":
        notes.append("cannot reason and call tools over Chat Completions, so reasoning was turned off")
        effort = "none"
    if effort and config.dialect == "openrouter":
        body["reasoning"] = {"effort": effort}
    elif effort:
        body["reasoning_effort"] = effort
    if request.stream:
        body["stream"] = True
        if "no_stream_options" not in quirks:
            body["stream_options"] = {"include_usage": True}
    body["messages"] = [{"role": "system", "content": epoch.instructions}] if epoch.instructions else []
    return body


def _tool(config: WireConfig, tool: ToolSpec) -> dict[str, Any]:
    parameters = (schemas.plain if "plain_schemas" in config.quirks else schemas.standard)(tool.parameters)
    function: dict[str, Any] = {"name": tool.name, "description": tool.description}
    if "properties" in parameters:  # Gemini rejects an object without any
        function["parameters"] = parameters
    return {"type": "function", "function": function}


def bridged(messages: Sequence[Message]) -> Iterator[Message]:
    """Yields the messages for a server that wants the assistant to speak between a tool result and the user."""
    previous = None
    for message in messages:
        if message.role == "user" and previous and previous.role == "tool" and not _images(previous):
            yield _BRIDGE
        yield (previous := message)


def encode(config: WireConfig, message: Message) -> list[dict[str, Any]]:
    if message.role == "assistant":
        return _assistant(config, message)
    if message.role == "user":
        return _user(message.parts)
    items = [
        {"role": "tool", "tool_call_id": _id(config, part.call_id), "content": part.text or "(no output)"}
        for part in message.parts
        if isinstance(part, ToolResult)
    ]
    if images := _images(message):
        if "no_user_after_tool" in config.quirks:
            items += _assistant(config, _BRIDGE)
        items += _user(images)
    return items


def _images(message: Message) -> list[Part]:
    """Returns a result's images, which follow in a user message, since a tool message can hold only text."""
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, ToolResult) and part.images:
            parts += [Text(f"From the result of {part.name}:"), *part.images]
    return parts


def _user(parts: Sequence[Part]) -> list[dict[str, Any]]:
    if not any(isinstance(part, Image) for part in parts):  # a string is the one form every server takes
        text = "\n\n".join([part.text for part in parts if isinstance(part, Text)])
        return [{"role": "user", "content": text}] if text else []
    content: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, Text):
            content.append({"type": "text", "text": part.text})
        elif isinstance(part, Image):
            content.append({"type": "image_url", "image_url": {"url": data_url(part)}})
    return [{"role": "user", "content": content}]


def _assistant(config: WireConfig, message: Message) -> list[dict[str, Any]]:
    text = message.text
    calls: list[dict[str, Any]] = [
        {
            "id": _id(config, call.id),
            "type": "function",
            "function": {"name": call.name, "arguments": dump(call.arguments).decode()},
        }
        for call in message.calls
    ]
    if not text and not calls:
        return []
    item: dict[str, Any] = {"role": "assistant", "content": text or None}
    for reasoning in config.own_reasoning(message):
        data = reasoning.data
        if data.get("field") == "content":
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning.text}]}
            item["content"] = [thinking, {"type": "text", "text": text}] if text else [thinking]
        elif "field" in data:
            item[data["field"]] = reasoning.text
        item |= data.get("message", {})
        for call, extra in zip(calls, data.get("calls", ()), strict=False):
            if extra:
                call["extra_content"] = extra
    if calls:
        item["tool_calls"] = calls
        if "needs_signature" in config.quirks and not any("extra_content" in x for x in (item, *calls)):
            calls[0]["extra_content"] = _UNSIGNED
    if "needs_reasoning_content" in config.quirks:
        item.setdefault("reasoning_content", "")
    return [item]


def _id(config: WireConfig, given: str) -> str:
    return call_id(given, _SHORT_ID, 9) if "short_ids" in config.quirks else call_id(given, _ID)


@dataclass(slots=True)
class _Call:
    index: Any
    id: str
    name: str
    pieces: list[str] = field(default_factory=list)
    extra: Any = None

    def is_open_at(self, index: Any) -> bool:
        return index is not None and index == self.index and bool(self.pieces) and not self.is_whole()

    def is_whole(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        try:
            parse("".join(self.pieces))
        except ValueError:
            return False
        return True


class ChatDecoder(Decoder):
    def __init__(self, origin: str, request: Request) -> None:
        super().__init__(origin, request)
        self._text: list[str] = []
        self._thought: list[str] = []
        self._field = ""
        self._details: list[dict[str, Any]] = []
        self._extra: Any = None
        self._calls: list[_Call] = []
        self._refused = False
        self._model = self._tier = ""

    def whole(self, data: Any) -> None:
        self.event(data)
        if not data["choices"]:
            raise ModelError("The reply has no choices.", fault="transient")
        self.stop = self.stop or "end"

    def event(self, data: Any) -> None:
        self._model = data.get("model") or self._model
        self._tier = data.get("service_tier") or self._tier
        if usage := data.get("usage"):  # cumulative where it is repeated, so the last one counts
            self.bill = _bill(usage, self._model, self._tier)
        if data.get("error") or data.get("object") == "error":
            raise ProviderError(data)
        for choice in data.get("choices") or ():
            if choice.get("error"):
                raise ProviderError(choice)
            if choice.get("index"):  # a further choice, asked for through `extra_body`
                continue
            if delta := choice.get("delta"):
                self._read(delta, streamed=True)
            elif (message := choice.get("message")) and not (self._text or self._calls):
                self._read(message, streamed=False)
            if reason := choice.get("finish_reason"):
                if reason in _BROKEN:
                    raise ModelError(f"The provider gave up on the reply ({reason}).", fault="transient")
                if self.stop in (None, "end"):
                    self.stop = "refusal" if self._refused else _STOPS.get(reason.lower(), "end")

    def done(self) -> None:
        self.ended = True
        # Some servers never give a finish reason, but a gateway also says [DONE] when its upstream broke off.
        if self.stop is None and self.bill and all(call.is_whole() for call in self._calls):
            self.stop = "end"

    def _read(self, delta: dict[str, Any], streamed: bool) -> None:
        if not _THOUGHTS.isdisjoint(delta):
            self._read_thoughts(delta, streamed)
        if content := delta.get("content"):
            self._read_content(content)
        if refusal := delta.get("refusal"):
            self._refused = True
            self._say(refusal)
        for item in delta.get("tool_calls") or ():
            self._read_call(item, streamed)

    def _read_thoughts(self, delta: dict[str, Any], streamed: bool) -> None:
        for name in ("reasoning_content", "reasoning"):
            if (thought := delta.get(name)) and isinstance(thought, str):
                self._think(name, thought)
                break
        for detail in delta.get("reasoning_details") or ():
            self._detail(detail, streamed)
        self._extra = delta.get("extra_content") or self._extra

    def _read_content(self, content: Any) -> None:
        if not isinstance(content, list):
            self._say(content)
            return
        for chunk in content:
            if chunk.get("type") == "thinking":
                self._think("content", "".join(piece.get("text", "") for piece in chunk["thinking"]))
            elif text := chunk.get("text"):
                self._say(text)

    def _read_call(self, item: dict[str, Any], streamed: bool) -> None:
        function = item.get("function") or {}
        piece = function.get("arguments")
        if not isinstance(piece, str):
            piece = "" if piece is None else dump(piece).decode()
        index, id, name = item.get("index"), item.get("id") or "", function.get("name") or ""
        call = self._calls[-1] if streamed and self._calls else None
        # Nearly every fragment is just more of the last call's arguments.
        if call is None or id or name or index != call.index or "{" in piece:
            new = _Call(index, id, name)
            if not (call := call and self._continued(new, piece)):
                self._calls.append(call := new)
        if piece:
            call.pieces.append(piece)
        call.extra = item.get("extra_content") or call.extra

    def _continued(self, new: _Call, piece: str) -> _Call | None:
        """Returns the call that a fragment belongs to, or None if it opens one. No single field can be relied on."""
        same = [call for call in self._calls if new.index in (None, call.index) or call.index is None]
        if not same:
            last = self._calls[-1] if self._calls else None
            return last if last and not new.name and new.id in ("", last.id) and not last.is_whole() else None
        call = next((call for call in reversed(same) if new.id and call.id == new.id), same[-1])
        other_id = bool(new.id and call.id and new.id != call.id)
        if new.name and call.name and new.name != call.name:
            if other_id or call.pieces or not self._is_cut_name(call.name, new.name):
                return None
            call.name += new.name
        elif other_id and new.name and call.name and not call.is_open_at(new.index):
            return None
        elif piece.lstrip().startswith("{") and call.is_whole():
            # A second object is the next call, unless it only restates this one or fills in its `{}`.
            restates = not other_id and (new.id or not new.name) and call.id
            if not restates or "".join(call.pieces) not in ("{}", piece):
                new.name = new.name or call.name
                return None
            call.pieces.clear()
        call.id, call.name = call.id or new.id, call.name or new.name
        return call

    def _is_cut_name(self, start: str, more: str) -> bool:
        names = [tool.name for tool in self.request.epoch.tools]
        return start not in names and any(name.startswith(start + more) for name in names)

    def _say(self, text: str) -> None:
        self._text.append(text)
        self.deltas.append((True, mend(text)))

    def _think(self, name: str, text: str) -> None:
        self._field = name
        self._thought.append(text)
        self.deltas.append((False, mend(text)))

    def _detail(self, detail: dict[str, Any], streamed: bool) -> None:
        """Joins a reasoning block, whose text OpenRouter streams in fragments, and its signature in one more."""
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        last = self._details[-1] if self._details and streamed else {}
        if key and not last.get("signature") and all(last.get(k) == detail.get(k) for k in ("type", "index")):
            text = (last.get(key) or "") + (detail.get(key) or "")
            last |= {name: value for name, value in detail.items() if value} | {key: text}
        else:
            self._details.append(dict(detail))

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        thought = mend("".join(self._thought))
        if self._details:
            signed = any(detail.get("signature") or detail.get("data") for detail in self._details)
            parts.append(
                Reasoning(thought, self.origin, {"message": {"reasoning_details": self._details}}, signed)
            )
        elif thought:
            parts.append(Reasoning(thought, self.origin, {"field": self._field}))
        signatures: dict[str, Any] = {"message": {"extra_content": self._extra}} if self._extra else {}
        if any(call.extra for call in self._calls):
            signatures["calls"] = [call.extra for call in self._calls]  # by position: ids may be changed
        if signatures:
            parts.append(Reasoning("", self.origin, signatures, signed=True))
        if self._text:
            parts.append(Text(mend("".join(self._text))))
        calls = [call for call in self._calls if call.name or call.pieces or self.stop == "length"]
        return parts + [tool_call(call.id, call.name, "".join(call.pieces)) for call in calls]


def _bill(usage: dict[str, Any], model: str, tier: str) -> Bill:
    sent, written = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
    # Gemini and xAI bill thinking that only the total reveals.
    unlisted = max(0, count(usage, "total_tokens") - sent - written)
    return Bill(
        model,
        sent,
        written,
        cache_read=count(usage, "prompt_tokens_details", "cached_tokens")
        or count(usage, "prompt_cache_hit_tokens"),
        cache_write=count(usage, "prompt_tokens_details", "cache_write_tokens"),
        reasoning=count(usage, "completion_tokens_details", "reasoning_tokens") or unlisted,
        unlisted_output=unlisted,
        tier=tier,
        usd=reported_cost(usage),
    )
