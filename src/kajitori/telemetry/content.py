"""This module gives messages, arguments, results and errors to those who ask, cut to size and without keys.

They are as the journal has them, so a guard's placeholders stay placeholders.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from kajitori.control.guards.secrets import find_secrets
from kajitori.control.guards.spans import replaced
from kajitori.core.events import Event
from kajitori.core.messages import Role, part_to_data, result_from_data
from kajitori.core.secrets import mask
from kajitori.core.text import dump, mend
from kajitori.telemetry.conventions import finish_reason
from kajitori.telemetry.spans import RUNS, Span

if TYPE_CHECKING:
    from kajitori.events import MessageJson, PartJson

MAX_TEXT = 4_000
MAX_MESSAGES_BYTES = 48_000
_MAX_DEPTH = 16
_MAX_ITEMS = 100


class Content:
    def of_span(self, span: Span) -> dict[str, str]:
        began, ended = span.began.data, span.end_data
        found: dict[str, Any] = {"user.id": mend(span.created.data["user"])}
        if span.thread:
            found["gen_ai.conversation.id"] = found["session.id"] = span.thread.name
        if span.operation in RUNS:
            given = span.created.data
            if "message" in given or "arguments" in given:  # a fork has neither
                asked = given.get("message") or self._said("user", given["arguments"])
                found["gen_ai.input.messages"] = self._messages([asked])
            if "output" in ended:
                found["gen_ai.output.messages"] = self._messages(
                    [self._said("assistant", ended["output"])], "stop"
                )
        elif span.operation == "chat":
            if inputs := [message for event in span.inputs if (message := _message_of(event))]:
                found["gen_ai.input.messages"] = self._messages(inputs)
            if span.epoch and (instructions := span.epoch["instructions"]):
                parts = [{"type": "text", "content": self.text(instructions)}]
                found["gen_ai.system_instructions"] = dump(parts).decode()
            if span.ended and span.ended.kind == "model.finished":
                reply = span.ended.data
                found["gen_ai.output.messages"] = self._messages([reply["message"]], finish_reason(reply))
        else:
            prefix = "gen_ai.tool.call" if span.operation == "execute_tool" else "kajitori.step"
            if "arguments" in began:
                found[f"{prefix}.arguments"] = self.text(began["arguments"])
            if "text" in ended or "result" in ended:
                found[f"{prefix}.result"] = self.text(ended.get("text", ended.get("result")))
        return found

    def of_event(self, event: Event) -> dict[str, str]:
        found = {name: event.data.get(name) for name in ("reason", "destination", "text", "error")}
        if event.kind == "step.failed":
            found["error"] = event.data["error"]["message"]
        elif event.kind == "pause.decided":
            found = {name: event.data["decision"][name] for name in ("by", "note")}
        return {name: self.text(value) for name, value in found.items() if value}

    def text(self, value: Any) -> str:
        """Returns a text as it is, and anything else as JSON."""
        # Strings are searched one by one, where no escape hides a key, and then with the names beside them.
        whole = value if isinstance(value, str) else dump(self._inside(value, [_MAX_ITEMS], 0)).decode()
        text = mend(whole[: MAX_TEXT * 2])  # more than is kept, so that the cut leaves no half of a key
        text = mask(text)  # for runs that an earlier release recorded, or a process with other variables
        text = replaced(text, find_secrets(text), lambda _: "[SECRET]")
        return text if max(len(text), len(whole) // 2) <= MAX_TEXT else text[: MAX_TEXT - 1] + "…"

    def _inside(self, value: Any, room: list[int], depth: int) -> Any:
        """`room` holds how many more strings may be searched."""
        if isinstance(value, str):
            room[0] -= 1
            return self.text(value) if room[0] >= 0 else "…"
        if isinstance(value, dict | list | tuple) and (depth == _MAX_DEPTH or room[0] < 0):
            return "…"
        if isinstance(value, dict):
            return {name: self._inside(each, room, depth + 1) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._inside(each, room, depth + 1) for each in value[:MAX_TEXT]]
        return value

    def _said(self, role: Role, value: Any) -> MessageJson:
        return {"role": role, "parts": [{"type": "text", "text": value}]}

    def _messages(self, messages: list[MessageJson], finish: str | None = None) -> str:
        """Returns whole JSON. Parts past the limit are left out."""
        shown, room = [], MAX_MESSAGES_BYTES
        for message in messages:
            parts = []
            for part in map(self._part, message["parts"]):
                if (room := room - len(dump(part)) - 64) < 0:  # with the JSON around it
                    break
                parts.append(part)
            shown.append(
                {"role": message["role"], "parts": parts} | ({"finish_reason": finish} if finish else {})
            )
            if room < 0:
                break
        return dump(shown).decode()

    def _part(self, part: PartJson) -> dict[str, Any]:
        match part["type"]:
            case "call":
                arguments: Any = self.text(part["arguments"])
                with contextlib.suppress(ValueError):  # if it was cut, it stays a text
                    arguments = from_json(arguments)
                return {"type": "tool_call", "id": part["id"], "name": part["name"], "arguments": arguments}
            case "result":
                return {"type": "tool_call_response", "id": part["id"], "response": self.text(part["text"])}
            case "image":
                return {"type": "text", "content": f"[{part['media_type']}]"}
        return {"type": part["type"], "content": self.text(part["text"])}


def _message_of(event: Event) -> MessageJson | None:
    if event.kind == "tool.finished":
        return {"role": "tool", "parts": [part_to_data(result_from_data(event.data))]}
    return event.data.get("message")
