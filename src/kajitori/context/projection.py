"""Folds events into the request that a model is sent.

Within an epoch the messages only grow at their end. They are always a history that a provider accepts: what
needs repair is repaired here, in the outgoing copy, and never in the journal.
"""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from kajitori.core.events import Event
from kajitori.core.messages import Message, Reasoning, Text, ToolCall, ToolResult, result_from_data
from kajitori.core.model import Epoch, ModelSettings, Request, ToolChoice, ToolSpec
from kajitori.core.prompts import prompt

VERSION = 1
READ_RESULT = "read_result"


class Projection:
    def __init__(self) -> None:
        self.epoch = Epoch()
        self.epoch_number = 0
        self.messages: list[Message] = []
        self.results: dict[str, str] = {}  # the whole text of every call that was answered, by its id
        self.has_clipped = False
        self.notes: dict[str, Any] = {}
        self.unsettled: list[ToolCall] = []  # effects of earlier turns whose outcome nobody knows
        self._calls: list[ToolCall] = []  # of the last reply, until all have their results
        self._answers: dict[str, ToolResult] = {}
        self._began: set[str] = set()
        self._held: list[Message] = []  # nothing may come between a call and its result

    def request(self, tool_choice: ToolChoice = "auto", stream: bool = False) -> Request:
        return Request(self.epoch, tuple(self.messages), tool_choice, stream)

    def apply(self, event: Event) -> None:
        kind, data = event.kind, event.data
        if kind == "tool.finished":
            self._answer(data)
        elif kind in ("model.finished", "message"):
            self._add(Message.from_data(data["message"]))
        elif kind == "tool.started" and data.get("once"):
            self._began.add(data["id"])
        elif kind == "run.created" and "message" in data:
            self._close_calls()
            self._add(Message.from_data(data["message"]))
        elif kind == "note":
            self.notes[data["name"]] = data["value"]
        elif kind == "epoch":
            self._enter(epoch_from_data(data))
        elif kind == "compaction":
            self._compact(data["summary"], data["keep_last"])

    def _add(self, message: Message) -> None:
        parts = tuple([part for part in message.parts if not isinstance(part, Text) or part.text.strip()])
        if all(isinstance(part, Reasoning) for part in parts):
            return
        if len(parts) < len(message.parts):
            message = Message(message.role, parts)
        if message.role == "assistant":
            self._close_calls()
            self._calls = message.calls
        elif self._calls:
            self._held.append(message)
            return
        self.messages.append(message)

    def _answer(self, data: dict[str, Any]) -> None:
        result = result_from_data(data)
        if not any(call.id == result.call_id for call in self._calls):
            return
        self.results[result.call_id] = result.text
        if (shown := data.get("shown")) is not None:
            self.has_clipped = True
            result = replace(result, text=excerpt(result.call_id, result.text, 0, shown))
        elif not result.text.strip():
            result = replace(result, text=prompt(__file__, "empty result"))
        self._answers[result.call_id] = result
        if len(self._answers) == len(self._calls):
            self._close_calls()

    def _close_calls(self) -> None:
        if self._calls:
            results = [self._answers.get(call.id) or self._interrupted(call) for call in self._calls]
            self.messages += [Message("tool", tuple(results)), *self._held]
            self._calls, self._answers, self._began, self._held = [], {}, set(), []

    def _interrupted(self, call: ToolCall) -> ToolResult:
        if began := call.id in self._began:
            self.unsettled.append(call)
        text = self.results[call.id] = prompt(__file__, "outcome unknown" if began else "not run")
        return ToolResult(call.id, call.name, text, is_error=True)

    def _enter(self, epoch: Epoch) -> None:
        changed = (epoch.instructions, epoch.tools) != (self.epoch.instructions, self.epoch.tools)
        self.epoch = epoch
        if changed or not self.epoch_number:
            self._next_epoch()

    def _compact(self, summary: str, keep_last: int) -> None:
        cut = max(0, len(self.messages) - max(keep_last, 1 if self._calls else 0))
        if cut < len(self.messages) and self.messages[cut].role == "tool":
            cut -= 1  # a result stays with its call
        self.messages[:cut] = [Message("user", (Text(prompt(__file__, "summary", summary=summary)),))]
        self._next_epoch()

    def _next_epoch(self) -> None:
        """The prefix has changed, so a provider may reject the reasoning that it signed over the old one."""
        self.epoch_number += 1
        for index, message in enumerate(self.messages):
            parts = tuple(part for part in message.parts if not (isinstance(part, Reasoning) and part.signed))
            if len(parts) < len(message.parts):
                self.messages[index] = Message(message.role, parts)


def excerpt(call_id: str, text: str, start: int, end: int) -> str:
    if end >= len(text):
        return text[start:]
    note = prompt(__file__, "clipped", rest=len(text) - end, tool=READ_RESULT, id=call_id, offset=end)
    return f"{text[start:end]}\n{note}"


def epoch_to_data(epoch: Epoch) -> dict[str, Any]:
    return {
        "projection": VERSION,
        "instructions": epoch.instructions,
        "tools": [asdict(spec) for spec in epoch.tools],
        "settings": epoch.settings.to_data(),
    }


def epoch_from_data(data: dict[str, Any]) -> Epoch:
    tools = tuple(ToolSpec(**spec) for spec in data["tools"])
    return Epoch(data["instructions"], tools, ModelSettings(**data["settings"]))
