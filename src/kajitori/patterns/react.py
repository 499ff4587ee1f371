"""In ReAct, the model writes a thought and an action as plain text, and is shown an observation.

The text becomes an ordinary tool call before the loop sees it. So the gate, approvals, labels, budgets and loop
detection are those of any agent, and the model needs no native tool calls.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from kajitori import (
    Event,
    Image,
    Listener,
    Message,
    Model,
    ModelWrapper,
    Reasoning,
    Reply,
    Request,
    RunContext,
    Text,
    ToolCall,
    ToolError,
    ToolResult,
    ToolSpec,
)
from kajitori.patterns.parts import as_text, say

_ORIGIN = "react"
_THOUGHT = "Thought: "
_KEYWORD = re.compile(
    r"^[ \t*#]{0,8}(thought|action input|action|observation|final answer)\*{0,2} ?[:：](?:\*\*)?",
    re.IGNORECASE | re.MULTILINE,
)
_NAME = re.compile(r"[\w.-]+")


class ReAct(ModelWrapper):
    """This capability has a model think and call tools in plain text.

    `Agent(tools=[...], use=[ReAct()])`. The agent's budget bounds the loop.
    """

    def wrap(self, model: Model) -> Model:
        return model if isinstance(model, _InText) else _InText(model)

    async def before_tool(self, ctx: RunContext, call: ToolCall) -> None:
        if thought := next((each.text for each in reversed(ctx.messages) if each.role == "assistant"), ""):
            ctx.notice(thought)

    async def before_finish(self, ctx: RunContext, output: Any) -> None:
        if isinstance(output, str) and output.startswith(_THOUGHT):
            raise ToolError(say("react only a thought"))

    @staticmethod
    def trace(events: Iterable[Event]) -> list[str]:
        """Returns the thoughts, actions and observations among a run's events."""
        lines = []
        for event in events:
            if event.kind == "model.finished":
                lines += _lines(Message.from_data(event.data["message"]))
            elif event.kind == "tool.finished":
                lines.append(f"Observation: {event.data['text']}")
        return lines


class _InText:
    """This is a model that is sent no tools, and only text."""

    def __init__(self, model: Model) -> None:
        self._model, self.name, self.profile = model, model.name, model.profile
        self.is_priced, self.served_window = model.is_priced, getattr(model, "served_window", None)

    async def complete(self, request: Request, listener: Listener) -> Reply:
        tools = request.epoch.tools
        if not tools:
            return await self._model.complete(request, listener)
        listed = "\n".join(f"- {each.name}: {each.description} {_arguments(each)}" for each in tools)
        instructions = f"{request.epoch.instructions}\n\n{say('react', tools=listed)}".strip()
        epoch = replace(request.epoch, instructions=instructions, tools=())
        # Not streamed: until it has been parsed, nobody knows which part is the answer.
        plain = Request(epoch, [_in_text(each) for each in request.messages], cache=request.cache)
        reply = await self._model.complete(plain, listener)
        message = _parse(reply.message.text, tools)
        # An action that was cut off may be half of one, unless the model had gone on to make up its result.
        if reply.stop == "length" and not (message.calls and "\nObservation:" in reply.message.text):
            message = Message("assistant", (Text(reply.message.text),))
        elif request.stream and not message.calls and not message.text.startswith(_THOUGHT):
            listener.text(message.text)
        return Reply(message, reply.usage, reply.model, "end" if message.calls else reply.stop)


def _parse(text: str, tools: Sequence[ToolSpec]) -> Message:
    """Parses a text up to the first action or answer.

    An observation that the model makes up, and all after it, is dropped.
    """
    marks = list(_KEYWORD.finditer(text))
    if not marks:
        return Message("assistant", (Text(text.strip()),))
    ends = [mark.start() for mark in marks[1:]] + [len(text)]
    fields = [
        (mark[1].lower(), text[mark.end() : end].strip()) for mark, end in zip(marks, ends, strict=True)
    ]
    thought = text[: marks[0].start()].strip()
    for at, (keyword, value) in enumerate(fields):
        if keyword == "thought":
            thought = f"{thought} {value}".strip()
        elif keyword == "final answer":
            reasoning = (Reasoning(thought, _ORIGIN),) if thought else ()
            return Message("assistant", (*reasoning, Text(text[marks[at].end() :].strip())))
        elif keyword == "action" and (name := _NAME.search(value)):
            if name[0].lower() in ("none", "n") and all(each.name != name[0] for each in tools):
                continue  # "None" or "N/A", before an answer
            given = [then for word, then in fields[at + 1 : at + 2] if word == "action input"]
            if given and value.lower().strip("*` ") == "final answer":
                return _parse(f"{_THOUGHT}{thought}\nFinal Answer: {given[0]}", tools)
            call = _call(name[0], given[0] if given else value[name.end() :], tools)
            return Message("assistant", (Text(_THOUGHT + thought), call) if thought else (call,))
        elif keyword == "observation":
            break
    return Message("assistant", (Text(_THOUGHT + (thought or "…")),))


def _call(name: str, given: str, tools: Sequence[ToolSpec]) -> ToolCall:
    if (start := given.find("{")) >= 0:
        try:
            return ToolCall("", name, json.JSONDecoder(strict=False).raw_decode(given, start)[0])
        except (ValueError, RecursionError):
            return ToolCall("", name, {}, malformed=given)
    names = [key for each in tools if each.name == name for key in each.parameters.get("properties", ())]
    bare = given.strip("`*()[]\"' \n")
    if not (bare and names):
        return ToolCall("", name, {})
    return (
        ToolCall("", name, {names[0]: bare}) if len(names) == 1 else ToolCall("", name, {}, malformed=given)
    )


def _in_text(message: Message) -> Message:
    if message.role == "assistant":
        return Message("assistant", (Text("\n".join(_lines(message))),))
    if message.role == "user":
        return message
    results = [part for part in message.parts if isinstance(part, ToolResult)]
    text = "\n".join(f"Observation: {'Error: ' * each.is_error}{each.text}" for each in results)
    images: list[Image] = [image for each in results for image in each.images]
    return Message("user", (Text(text), *images))


def _lines(reply: Message) -> list[str]:
    lines = [_THOUGHT + p.text for p in reply.parts if isinstance(p, Reasoning) and p.origin == _ORIGIN]
    if reply.text:
        is_answer = not (reply.calls or reply.text.startswith(_THOUGHT))
        lines.append(f"Final Answer: {reply.text}" if is_answer else reply.text)
    for call in reply.calls:
        lines += [f"Action: {call.name}", f"Action Input: {call.malformed or as_text(call.arguments)}"]
    return lines


def _arguments(tool: ToolSpec) -> str:
    return say("arguments", schema=as_text(tool.parameters))
