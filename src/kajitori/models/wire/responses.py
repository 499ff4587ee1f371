"""This module speaks OpenAI's Responses format: nothing is stored there, and reasoning travels encrypted."""

from __future__ import annotations

import re
from typing import Any

from kajitori.core.errors import ModelError
from kajitori.core.messages import Image, Message, Part, Reasoning, Text, ToolCall, ToolResult
from kajitori.core.model import Request
from kajitori.core.text import dump, mend
from kajitori.models.prices import Bill
from kajitori.models.wire import schemas
from kajitori.models.wire.config import WireConfig, call_id, data_url
from kajitori.models.wire.decoder import Decoder, ProviderError, count, reported_cost, tool_call

_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_LEAST_OUTPUT = 16
_DELTAS = {
    "response.output_text.delta": True,
    "response.refusal.delta": True,
    "response.reasoning_text.delta": False,
    "response.reasoning_summary_text.delta": False,
}


def head(config: WireConfig, request: Request, notes: list[str]) -> dict[str, Any]:
    epoch, quirks = request.epoch, config.quirks
    settings = config.fit(epoch.settings, notes)
    body: dict[str, Any] = {"model": config.model, "store": False}
    if epoch.instructions:
        body["instructions"] = epoch.instructions
    if epoch.tools:
        # Strict is the default here, and would make every optional parameter a required one.
        body["tools"] = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": schemas.standard(tool.parameters),
                "strict": False,
            }
            for tool in epoch.tools
        ]
        softened = request.tool_choice == "required" and "no_required" in quirks
        if request.tool_choice != "auto" and not softened and "no_tool_choice" not in quirks:
            body["tool_choice"] = request.tool_choice
    if settings.temperature is not None:
        body["temperature"] = settings.temperature
    if limit := settings.max_output_tokens:
        if limit < _LEAST_OUTPUT:
            notes.append(f"needs max_output_tokens of {_LEAST_OUTPUT} or more, so it was raised to that")
        body["max_output_tokens"] = max(limit, _LEAST_OUTPUT)
    if effort := settings.reasoning_effort:
        body["reasoning"] = {"effort": effort}
        if effort != "none" and "no_summary" not in quirks:
            body["reasoning"]["summary"] = "auto"
    if (effort or "reasons" in quirks) and "no_include" not in quirks:
        body["include"] = ["reasoning.encrypted_content"]
    if request.stream:
        body["stream"] = True
    body["input"] = []
    return body


def encode(config: WireConfig, message: Message) -> list[dict[str, Any]]:
    if message.role == "assistant":
        return _assistant(config, message)
    if message.role == "user":
        content = _content(message.parts)
        return [{"role": "user", "content": content}] if content else []
    return [
        {
            "type": "function_call_output",
            "call_id": call_id(part.call_id, _ID),
            "output": _content((Text(part.text), *part.images)) if part.images else part.text,
        }
        for part in message.parts
        if isinstance(part, ToolResult)
    ]


def _content(parts: tuple[Part, ...]) -> list[dict[str, Any]]:
    return [
        {"type": "input_text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
        for part in parts
        if isinstance(part, Image) or (isinstance(part, Text) and part.text)
    ]


def _assistant(config: WireConfig, message: Message) -> list[dict[str, Any]]:
    """Encodes a reply. A reasoning item needs the items that followed it, and an item with an id needs its reasoning.

    So ids are kept with the reasoning, and go back with it or not at all.
    """
    items: list[dict[str, Any]] = []
    ids: dict[str, list[str]] = {}
    for part in message.parts:
        if isinstance(part, Reasoning) and config.returns(part) and "item" in part.data:
            items.append(part.data["item"])
            ids = {kind: list(known) for kind, known in part.data["followers"].items()}
        elif isinstance(part, Text) and part.text:
            item: dict[str, Any] = {"role": "assistant", "content": part.text}
            if ids.get("message"):
                content = [{"type": "output_text", "text": part.text, "annotations": []}]
                item |= {
                    "type": "message",
                    "id": ids["message"].pop(0),
                    "status": "completed",
                    "content": content,
                }
            if "phases" in config.quirks:
                item["phase"] = "commentary" if message.calls else "final_answer"
            items.append(item)
        elif isinstance(part, ToolCall):
            item = {"type": "function_call", "call_id": call_id(part.id, _ID), "name": part.name}
            if ids.get("function_call"):
                item["id"] = ids["function_call"].pop(0)
            items.append(item | {"arguments": dump(part.arguments).decode()})
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    return items


class ResponsesDecoder(Decoder):
    """This decoder only passes deltas on and never assembles them, since the last frame repeats the whole reply."""

    def __init__(self, origin: str, request: Request) -> None:
        super().__init__(origin, request)
        self._items: list[dict[str, Any]] = []
        self._spoke = False

    def event(self, data: Any) -> None:
        kind = data.get("type")
        if kind in _DELTAS:
            self._spoke = self._spoke or _DELTAS[kind]
            self.deltas.append((_DELTAS[kind], mend(data["delta"])))
        elif kind == "response.output_item.done":
            self._items.append(data["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed", "response.done"):
            self.whole({"status": kind.removeprefix("response.")} | data["response"])
        elif kind in ("error", "response.error") or data.get("error"):
            raise ProviderError(data)

    def whole(self, data: Any) -> None:
        if usage := data.get("usage"):
            self.bill = Bill(
                data.get("model") or "",
                count(usage, "input_tokens"),
                count(usage, "output_tokens"),
                cache_read=count(usage, "input_tokens_details", "cached_tokens"),
                cache_write=count(usage, "input_tokens_details", "cache_write_tokens"),
                reasoning=count(usage, "output_tokens_details", "reasoning_tokens"),
                tier=data.get("service_tier") or "",
                usd=reported_cost(usage),
            )
        if data.get("error"):
            raise ProviderError(data)
        status = data.get("status")
        if status in ("failed", "cancelled", "queued", "in_progress"):
            raise ModelError(f"The reply came with the status {status}.", fault="transient")
        self._items = data.get("output") or self._items or data["output"]  # a gateway may leave it empty
        contents = [c for item in self._items if item["type"] == "message" for c in item["content"]]
        if status == "incomplete" or any(item.get("status") == "incomplete" for item in self._items):
            filtered = (data.get("incomplete_details") or {}).get("reason") == "content_filter"
            self.stop = "refusal" if filtered else "length"
        else:
            self.stop = "refusal" if any(content["type"] == "refusal" for content in contents) else "end"
        if not self._spoke:
            self.deltas += [(True, _words(content)) for content in contents]
        self.ended = True

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        followers: dict[str, list[str]] = {}
        for item in self._items:
            kind = item["type"]
            if kind == "reasoning":
                followers = {}
                parts.append(self._reasoning(item, followers))
            elif kind == "function_call":
                parts.append(tool_call(item.get("call_id"), item.get("name"), item.get("arguments")))
            elif kind == "message" and (text := "".join(map(_words, item["content"]))):
                parts.append(Text(text))
            else:
                continue
            if kind != "reasoning" and item.get("id"):
                followers.setdefault(kind, []).append(item["id"])
        return parts

    def _reasoning(self, item: dict[str, Any], followers: dict[str, list[str]]) -> Reasoning:
        text = "\n\n".join(map(_words, item.get("content") or item.get("summary") or ()))
        kept = {key: item[key] for key in ("id", "content", "encrypted_content") if item.get(key)}
        if kept.keys() <= {"id"}:  # a bare id refers to storage, which we turned off
            return Reasoning(text, self.origin)
        kept |= {"type": "reasoning", "summary": item.get("summary") or []}
        return Reasoning(
            text, self.origin, {"item": kept, "followers": followers}, "encrypted_content" in kept
        )


def _words(content: dict[str, Any]) -> str:
    return mend(content.get("text") or content.get("refusal") or "")
