"""This module writes and reads Anthropic's Messages format."""

from __future__ import annotations

import re
from typing import Any

from kajitori.core.errors import ModelError
from kajitori.core.messages import Image, Message, Part, Reasoning, Text, ToolCall, ToolResult
from kajitori.core.model import Effort, Request, Stop
from kajitori.core.text import mend
from kajitori.models.prices import Bill
from kajitori.models.wire import schemas
from kajitori.models.wire.config import WireConfig, call_id
from kajitori.models.wire.decoder import Decoder, ProviderError, count, tool_call

# The format demands a limit. Every model since Claude 4 allows this one, and an older one says its own.
DEFAULT_OUTPUT_TOKENS = 32_000
_LEAST_BUDGET = 1_024
_BUDGETS: dict[Effort, int] = {"low": 2_048, "medium": 8_192, "high": 16_384}
_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_NO_TOOL = {"name": "none", "description": "Not available.", "input_schema": schemas.standard({})}
_STOPS: dict[str, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}


def variant(config: WireConfig, request: Request) -> tuple[bool, bool]:
    """Returns the two facts about the history that `head` depends on."""
    return _has_orphan_calls(request), _lost_thinking(config, request)


def _has_orphan_calls(request: Request) -> bool:
    return not request.epoch.tools and any(message.role == "tool" for message in request.messages)


def _lost_thinking(config: WireConfig, request: Request) -> bool:
    """Tells whether a turn that is still calling tools lacks the thinking that, with a budget, it must open with."""
    if "thinking_budget" not in config.quirks or request.epoch.settings.reasoning_effort in (None, "none"):
        return False
    opening, answered = None, False
    for message in reversed(request.messages):
        if message.role == "assistant":
            if not answered:
                break
            opening = message
        answered = message.role == "tool"
    return opening is not None and not any(config.own_reasoning(opening))


def head(config: WireConfig, request: Request, notes: list[str]) -> dict[str, Any]:
    epoch = request.epoch
    settings = config.fit(epoch.settings, notes)
    limit = settings.max_output_tokens or min(
        DEFAULT_OUTPUT_TOKENS, config.output_limit or DEFAULT_OUTPUT_TOKENS
    )
    body: dict[str, Any] = {"model": config.model, "max_tokens": limit}
    body |= _thinking(config, request, settings.reasoning_effort, limit, notes)
    thinks = body.get("thinking", {}).get("type") in ("enabled", "adaptive")
    if settings.temperature is not None and thinks:
        notes.append("takes no temperature while it thinks, so it was left out")
    elif settings.temperature is not None:
        if settings.temperature > 1:
            notes.append("takes a temperature of 1 at most, so 1 was sent")
        body["temperature"] = min(settings.temperature, 1.0)
    if epoch.instructions.strip():
        body["system"] = [{"type": "text", "text": epoch.instructions}]
    if epoch.tools:
        body["tools"] = [
            {
                "name": tool.name,
                "description": tool.description,
                "input_schema": schemas.standard(tool.parameters),
            }
            for tool in epoch.tools
        ]
        if request.tool_choice == "none" and "no_tool_choice" not in config.quirks:
            body["tool_choice"] = {"type": "none"}
        elif request.tool_choice == "required" and not thinks and "no_required" not in config.quirks:
            body["tool_choice"] = {"type": "any"}
    elif _has_orphan_calls(request):  # some hosts reject tool blocks in a request that defines no tool
        body |= {"tools": [_NO_TOOL], "tool_choice": {"type": "none"}}
    if request.stream:
        body["stream"] = True
    body["messages"] = []
    return body


def _thinking(
    config: WireConfig, request: Request, effort: Effort | None, limit: int, notes: list[str]
) -> dict[str, Any]:
    if effort is None:
        return {}
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    if "thinking_budget" not in config.quirks:
        return {
            "thinking": {"type": "adaptive", "display": "summarized"},
            "output_config": {"effort": effort},
        }
    if limit <= _LEAST_BUDGET:
        notes.append(
            f"needs max_output_tokens above {_LEAST_BUDGET} to think, so reasoning_effort was left out"
        )
        return {}
    if _lost_thinking(config, request):
        notes.append(
            "cannot start to think among tool calls that it has no thinking for, so this turn has none"
        )
        return {}
    budget = max(_LEAST_BUDGET, min(_BUDGETS[effort], limit * 3 // 4))
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def encode(config: WireConfig, message: Message) -> list[dict[str, Any]]:
    """Encodes a message alone, since the API joins consecutive messages of one role itself."""
    blocks = _blocks(config, message.parts)
    if all(block["type"] in ("thinking", "redacted_thinking") for block in blocks):
        return []
    return [{"role": "assistant" if message.role == "assistant" else "user", "content": blocks}]


def _blocks(config: WireConfig, parts: tuple[Part, ...]) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, Text):
            if part.text.strip():
                blocks.append({"type": "text", "text": part.text})
        elif isinstance(part, ToolCall):
            blocks.append(
                {"type": "tool_use", "id": call_id(part.id, _ID), "name": part.name, "input": part.arguments}
            )
        elif isinstance(part, ToolResult):
            content = _blocks(config, (Text(part.text), *part.images)) or [
                {"type": "text", "text": "(no output)"}
            ]
            blocks.append(
                {"type": "tool_result", "tool_use_id": call_id(part.call_id, _ID), "content": content}
            )
            if part.is_error:
                blocks[-1]["is_error"] = True
        elif isinstance(part, Image):
            source = {"type": "base64", "media_type": part.media_type, "data": part.data}
            blocks.append({"type": "image", "source": source})
        elif config.returns(part) and "redacted" in part.data:
            blocks.append({"type": "redacted_thinking", "data": part.data["redacted"]})
        elif config.returns(part) and "signature" in part.data:
            blocks.append({"type": "thinking", "thinking": part.text, "signature": part.data["signature"]})
    return blocks


class AnthropicDecoder(Decoder):
    def __init__(self, origin: str, request: Request) -> None:
        super().__init__(origin, request)
        self._blocks: list[tuple[dict[str, Any], list[str]]] = []
        self._open: dict[Any, tuple[dict[str, Any], list[str]]] = {}
        self._usage: dict[str, Any] = {}
        self._model = ""

    def whole(self, data: Any) -> None:
        if data.get("error"):
            raise ProviderError(data)
        self._model = data.get("model") or ""
        self._count(data.get("usage"))
        for block in data["content"]:
            self._start(None, block)
        self._end(data.get("stop_reason") or "end_turn")

    def event(self, data: Any) -> None:
        kind = data.get("type")
        if kind == "content_block_delta":
            block, pieces = self._open[data.get("index")]
            delta = data["delta"]
            if "signature" in delta:
                block["signature"] = (block.get("signature") or "") + delta["signature"]
            elif piece := delta.get("partial_json"):
                pieces.append(piece)
            elif piece := delta.get("text") or delta.get("thinking"):
                pieces.append(piece)
                self.deltas.append(("text" in delta, mend(piece)))
        elif kind == "content_block_start":
            self._start(data.get("index"), data["content_block"])
        elif kind == "message_start":
            self._model = data["message"].get("model") or ""
            self._count(data["message"].get("usage"))
        elif kind == "message_delta":
            self._count(data.get("usage"))
            if reason := data["delta"].get("stop_reason"):
                self._end(reason)
        elif kind == "message_stop":
            self.ended = True
        elif data.get("error"):
            raise ProviderError(data)

    def _start(self, index: Any, block: dict[str, Any]) -> None:
        text = block.get("text") or block.get("thinking")
        if text:
            self.deltas.append((block["type"] == "text", mend(text)))
        self._open[index] = block, [text] if text else []
        self._blocks.append(self._open[index])

    def _end(self, reason: str) -> None:
        if reason == "schema_enforcement_failed":
            raise ModelError(f"The provider gave up on the reply ({reason}).", fault="transient")
        self.stop = _STOPS.get(reason, "end")

    def _count(self, latest: dict[str, Any] | None) -> None:
        """Notes the counts, which in a stream are running totals. `input_tokens` leaves out the cache's share."""
        if not latest:
            return
        usage = self._usage = self._usage | {key: value for key, value in latest.items() if value}
        read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
        self.bill = Bill(
            self._model,
            count(usage, "input_tokens") + read + written,
            count(usage, "output_tokens"),
            cache_read=read,
            cache_write=written,
            cache_write_1h=count(usage, "cache_creation", "ephemeral_1h_input_tokens"),
            reasoning=count(usage, "output_tokens_details", "thinking_tokens"),
            tier=usage.get("speed") or "",
        )

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        for block, pieces in self._blocks:
            text = mend("".join(pieces))
            if block["type"] == "text" and text:
                parts.append(Text(text))
            elif block["type"] == "tool_use":
                parts.append(tool_call(block.get("id"), block.get("name"), text or block.get("input")))
            elif block["type"] == "thinking":
                signature = block.get("signature") or ""
                parts.append(Reasoning(text, self.origin, {"signature": signature}, signed=bool(signature)))
            elif block["type"] == "redacted_thinking":
                parts.append(Reasoning("", self.origin, {"redacted": block["data"]}, signed=True))
        return parts
