"""This module keeps the images of a reply from carrying data out, once the run has read untrusted text."""

from __future__ import annotations

from dataclasses import replace
from urllib.parse import unquote

from kajitori.agent.context import AgentContext
from kajitori.agent.output import FINAL_ANSWER
from kajitori.control.gate import Permissive
from kajitori.control.images import ImageFilter
from kajitori.control.provenance import was_seen
from kajitori.control.rules import is_within
from kajitori.core.json_strings import map_strings
from kajitori.core.messages import Message, Text, ToolCall
from kajitori.core.text import dump
from kajitori.journal.folds import wait_beside


class Defuser:
    """This screens the images of one model call's reply."""

    def __init__(self, run: AgentContext) -> None:
        self._run = run
        self._verdicts: dict[str, bool] = {}

    def filter(self) -> ImageFilter:
        return ImageFilter(self._may_load, self._earlier)

    def message(self, message: Message) -> Message:
        parts = list(message.parts)
        if (text := self._text(message.text)) != message.text:
            first = next(at for at, part in enumerate(parts) if isinstance(part, Text))
            parts = [
                *parts[:first],
                Text(text),
                *(part for part in parts[first:] if not isinstance(part, Text)),
            ]
        for at, part in enumerate(parts):
            if isinstance(part, ToolCall) and part.name == FINAL_ANSWER and self._run.answers:
                parts[at] = replace(part, arguments=map_strings(part.arguments, self._text))
        if tuple(parts) == tuple(message.parts):
            return message
        self._run.notice("An image in the reply was made plain text: its address could carry data out.")
        return Message(message.role, tuple(parts))

    def _text(self, text: str) -> str:
        if "![" not in text and "<" not in text and "]:" not in text:
            return text
        images = self.filter()
        return images.feed(text) + images.close()

    def _earlier(self) -> list[str]:
        replies = (event.data["message"] for event in self._run.events if event.kind == "model.finished")
        return [text for reply in replies if (text := Message.from_data(reply).text)]

    def _may_load(self, address: str) -> bool:
        if address not in self._verdicts:
            line = [above.provenance for above in self._run.attempt.line]
            self._verdicts[address] = (
                self._is_allowed(address)
                or wait_beside(was_seen(address, line))
                or self._is_from_own_code(address)
            )
        return self._verdicts[address]

    def _is_allowed(self, address: str) -> bool:
        return all(
            any(
                rule.destination and rule.names("image", "read") and is_within(rule.destination, address)
                for rule in gate.allow_rules
            )
            for gate in self._run.attempt.gates
            if not isinstance(gate, Permissive)
        )

    def _is_from_own_code(self, address: str) -> bool:
        """A trusted tool that writes, as one that draws a chart does, is believed if no model named the host."""
        run = self._run
        if address in run.projection.epoch.instructions:
            return True
        host = address.partition("//")[2].partition("/")[0].lower()
        for event in (*run.earlier, *run.events):
            if (
                event.kind == "tool.started"
                and host in unquote(dump(event.data["arguments"]).decode()).lower()
            ):
                return False
            if event.kind == "tool.finished" and address in event.data["text"]:
                trusts = {label["trust"] for label in event.data.get("labels", ())}
                if trusts == {"trusted"} and not event.data.get("is_error"):
                    return True
        return False
