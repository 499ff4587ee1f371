"""This module writes one scripted reply in each wire format, as a whole body and as the frames of a stream."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kajitori.core.messages import Reasoning, Text, ToolCall
from kajitori.core.model import Reply
from kajitori.core.text import dump
from kajitori.testing.faults import Order
from kajitori.testing.script import pieces

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Frames:
    """`opening` carries the content and `closing` says that it is complete. `error` can stand in for that."""

    whole: Json
    opening: Iterator[Json]
    closing: list[Json | str]
    error: Json


def _arguments(call: ToolCall, reply: Reply, order: Order) -> str:
    text = dump(call.arguments).decode() if call.malformed is None else call.malformed
    return text[: len(text) // 2] if order.is_cut and call is reply.message.calls[-1] else text


def _sign(thought: str) -> str:
    return hashlib.sha256(thought.encode()).hexdigest()


def _error(order: Order) -> Json:
    code, message = order.error
    return {"type": code, "code": code, "message": message}


def chat(reply: Reply, order: Order) -> Frames:
    quirks, spent = order.quirks, reply.usage
    thought = "".join(part.text for part in reply.message.parts if isinstance(part, Reasoning))
    calls = []
    for index, call in enumerate(reply.message.calls):
        arguments: Any = _arguments(call, reply, order)
        if "object_arguments" in quirks:
            arguments = call.arguments
        elif "empty_arguments" in quirks and not call.arguments:
            arguments = ""
        id = "" if "blank_ids" in quirks else f"call_{index}" if "reused_ids" in quirks else call.id
        calls.append({"id": id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
    ordinary = "tool_calls" if calls and "stop_with_calls" not in quirks else "stop"
    reason = {"length": "length", "refusal": "content_filter"}.get(reply.stop, ordinary)
    usage: Json = {
        "usage": {
            "prompt_tokens": spent.input_tokens,
            "completion_tokens": spent.output_tokens,
            "total_tokens": spent.tokens,
            "prompt_tokens_details": {
                "cached_tokens": spent.cache_read_tokens,
                "cache_write_tokens": spent.cache_write_tokens,
            },
            "completion_tokens_details": {"reasoning_tokens": spent.reasoning_tokens},
        }
    }
    if "no_usage" in quirks:
        usage = {}
    envelope = {
        "id": "chatcmpl-scripted",
        "object": "chat.completion.chunk",
        "created": 0,
        "model": reply.model,
    }

    def chunk(delta: Json, finish: str | None = None) -> Json:
        return envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    def opening() -> Iterator[Json]:
        yield chunk({"role": "assistant"})
        yield from (chunk({"reasoning_content": piece}) for piece in pieces(thought))
        yield from (chunk({"content": piece}) for piece in pieces(reply.message.text))
        for index, call in enumerate(calls):
            yield from (chunk({"tool_calls": [piece]}) for piece in _call_fragments(call, index, order))

    message: Json = {"role": "assistant", "content": reply.message.text or None}
    message |= {
        name: value for name, value in (("reasoning_content", thought), ("tool_calls", calls)) if value
    }
    choice = {"index": 0, "message": message, "finish_reason": reason}
    closing: list[Json | str] = [chunk({}, reason), envelope | {"choices": []} | usage, "[DONE]"]
    whole = envelope | {"object": "chat.completion", "choices": [choice]} | usage
    return Frames(whole, opening(), closing, {"error": _error(order)})


def _call_fragments(call: Json, index: int, order: Order) -> Iterator[Json]:
    quirks, function = order.quirks, call["function"]
    index = 0 if "index_always_0" in quirks else index + ("index_from_1" in quirks)
    place = {} if "no_index" in quirks else {"index": index}
    if not isinstance(function["arguments"], str):
        yield place | call
        return
    yield place | call | {"function": function | {"arguments": ""}}
    for piece in pieces(function["arguments"]):
        if "repeats_id_and_name" in quirks:
            yield place | call | {"function": function | {"arguments": piece}}
        elif "blanks_id_and_name" in quirks:
            yield place | {"id": "", "function": {"name": "", "arguments": piece}}
        else:
            yield place | {"function": {"arguments": piece}}


def responses(reply: Reply, order: Order) -> Frames:
    items: list[Json] = []
    for part in reply.message.parts:
        id = _sign(f"{reply.usage.input_tokens} {len(items)} {part}")[:24]
        if isinstance(part, Reasoning):
            summary = [{"type": "summary_text", "text": part.text}]
            items.append(
                {
                    "type": "reasoning",
                    "id": f"rs_{id}",
                    "summary": summary,
                    "encrypted_content": _sign(part.text),
                }
            )
        elif isinstance(part, Text):
            content = [{"type": "output_text", "text": part.text, "annotations": []}]
            items.append(
                {
                    "type": "message",
                    "id": f"msg_{id}",
                    "role": "assistant",
                    "status": "completed",
                    "content": content,
                }
            )
        elif isinstance(part, ToolCall):
            call = {"type": "function_call", "id": f"fc_{id}", "call_id": part.id, "name": part.name}
            items.append(call | {"arguments": _arguments(part, reply, order), "status": "completed"})
    spent = reply.usage
    begun: Json = {"id": "resp_scripted", "object": "response", "created_at": 0, "model": reply.model}
    begun |= {
        "status": "in_progress",
        "output": [],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }
    usage = {
        "input_tokens": spent.input_tokens,
        "output_tokens": spent.output_tokens,
        "total_tokens": spent.tokens,
        "input_tokens_details": {
            "cached_tokens": spent.cache_read_tokens,
            "cache_write_tokens": spent.cache_write_tokens,
        },
        "output_tokens_details": {"reasoning_tokens": spent.reasoning_tokens},
    }
    whole = begun | {"status": "completed", "output": items, "usage": usage}
    if reply.stop != "end":
        reason = "max_output_tokens" if reply.stop == "length" else "content_filter"
        whole |= {"status": "incomplete", "incomplete_details": {"reason": reason}}

    def opening() -> Iterator[Json]:
        yield {"type": "response.created", "response": begun}
        for index, item in enumerate(items):
            for kind, event in _item_events(item):
                place = {"output_index": index} | ({} if "item" in event else {"item_id": item["id"]})
                yield {"type": f"response.{kind}"} | place | event

    closing: list[Json | str] = [{"type": f"response.{whole['status']}", "response": whole}]
    return Frames(whole, opening(), closing, {"type": "error", "error": _error(order)})


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] == "message":
        part, place = item["content"][0], {"content_index": 0}
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield from (("output_text.delta", place | {"delta": p, "logprobs": []}) for p in pieces(part["text"]))
        yield "output_text.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    elif item["type"] == "reasoning":
        yield "output_item.added", {"item": item | {"summary": [], "encrypted_content": None}}
        for piece in pieces(item["summary"][0]["text"]):
            yield "reasoning_summary_text.delta", {"summary_index": 0, "delta": piece}
    else:
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield from (("function_call_arguments.delta", {"delta": p}) for p in pieces(item["arguments"]))
        yield "function_call_arguments.done", {"name": item["name"], "arguments": item["arguments"]}
    yield "output_item.done", {"item": item}


def anthropic(reply: Reply, order: Order) -> Frames:
    blocks: list[Json] = []
    streams: list[tuple[Json, list[Json]]] = []
    for part in reply.message.parts:
        if isinstance(part, Reasoning):
            blocks.append({"type": "thinking", "thinking": part.text, "signature": _sign(part.text)})
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(part.text)]
            deltas.append({"type": "signature_delta", "signature": _sign(part.text)})
            streams.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        elif isinstance(part, Text):
            blocks.append({"type": "text", "text": part.text})
            deltas = [{"type": "text_delta", "text": piece} for piece in pieces(part.text)]
            streams.append(({"type": "text", "text": ""}, deltas))
        elif isinstance(part, ToolCall):
            blocks.append(
                {
                    "type": "tool_use",
                    "id": part.id,
                    "name": part.name,
                    "input": part.malformed or part.arguments,
                }
            )
            deltas = [
                {"type": "input_json_delta", "partial_json": p}
                for p in pieces(_arguments(part, reply, order))
            ]
            streams.append((blocks[-1] | {"input": {}}, deltas))
    spent = reply.usage
    usage = {
        "input_tokens": spent.input_tokens - spent.cache_read_tokens - spent.cache_write_tokens,
        "cache_read_input_tokens": spent.cache_read_tokens,
        "cache_creation_input_tokens": spent.cache_write_tokens,
        "output_tokens": spent.output_tokens,
        "output_tokens_details": {"thinking_tokens": spent.reasoning_tokens},
    }
    ordinary = "tool_use" if reply.message.calls else "end_turn"
    ending = {"stop_reason": {"length": "max_tokens", "refusal": "refusal"}.get(reply.stop, ordinary)}
    begun: Json = {"id": "msg_scripted", "type": "message", "role": "assistant", "model": reply.model}

    def opening() -> Iterator[Json]:
        so_far = usage | {"output_tokens": min(1, spent.output_tokens), "output_tokens_details": None}
        yield {"type": "message_start", "message": begun | {"content": [], "usage": so_far}}
        for index, (start, deltas) in enumerate(streams):
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}

    closing: list[Json | str] = [
        {"type": "message_delta", "delta": ending, "usage": usage},
        {"type": "message_stop"},
    ]
    whole = begun | ending | {"content": blocks, "usage": usage}
    return Frames(whole, opening(), closing, {"type": "error", "error": _error(order)})
