"""This module asks a guard's optional model about a text, for a typed answer."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from html import escape
from typing import Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from kajitori.control.guards.guard import GuardError, Passage
from kajitori.core.errors import ModelError, UsageError
from kajitori.core.messages import Message, Text
from kajitori.core.model import Epoch, Listener, Model, ModelSettings, Request, ToolSpec
from kajitori.core.prompts import prompt
from kajitori.models import ask, resolve
from kajitori.tools.define import CompactSchema

A = TypeVar("A", bound=BaseModel)
TOOL = "report"
TRIES = 2
MAX_PIECES = 50
TIMEOUT = 300.0
_PIECE, _OVERLAP = 20_000, 200


class Names(BaseModel):
    names: list[str]


class Numbers(BaseModel):
    personal: list[str]


class Attack(BaseModel):
    kind: Literal["none", "injection", "jailbreak", "system-override"]
    quote: str
    confidence: float = Field(ge=0, le=1)


class _Billing(Listener):
    def __init__(self, passage: Passage) -> None:
        self.passage = passage

    def failed(self, model: str, error: ModelError, then: str | None) -> None:
        if error.usage:
            self.passage.charge(error.usage)


class Judge:
    def __init__(self, model: str | Model | Sequence[str | Model]) -> None:
        given = model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
        if not given or not all(isinstance(each, str) or hasattr(each, "complete") for each in given):
            raise UsageError(f"model= takes a model string, a model or a list of those; got {model!r:.80}.")
        self.models = [resolve(each) if isinstance(each, str) else each for each in given]

    def pieces(self, text: str) -> Iterator[tuple[int, str]]:
        """Yields the pieces of a text with their offsets. They overlap, so nothing short is seen only in halves."""
        size = min(_PIECE, self.models[0].profile.read_tokens)  # a character of Japanese is about a token
        if len(text) > size * MAX_PIECES:
            raise GuardError(f"its model reads {size * MAX_PIECES:,} characters at most")
        for start in range(0, len(text), size):
            if (piece := text[start : start + size + _OVERLAP]).strip():
                yield start, piece

    async def ask(self, task: str, answer: type[A], text: str, passage: Passage, also: str = "") -> A:
        schema = answer.model_json_schema(schema_generator=CompactSchema)
        spec = ToolSpec(TOOL, prompt(__file__, "report tool"), schema)
        limit = self.models[0].profile.write_tokens
        settings = ModelSettings(0, limit // 2) if limit else ModelSettings()
        fenced = prompt(__file__, "text", text=re.sub("(?i)</?text>", lambda tag: escape(tag[0]), text))
        message = Message("user", (Text(f"{fenced}\n{also}".strip()),))
        request = Request(Epoch(prompt(__file__, task, tool=TOOL), (spec,), settings), [message], "required")
        for _ in range(TRIES):
            try:
                reply = await ask(self.models, request, _Billing(passage))
            except ModelError as error:  # a provider's words may quote the request
                status = f", status {error.status}" if error.status else ""
                raise GuardError(f"its model {self.models[0].name} failed: {error.fault}{status}") from None
            passage.charge(reply.usage)
            for call in reply.message.calls[:1]:
                try:
                    return answer.model_validate(call.arguments)
                except ValidationError:
                    continue
        raise GuardError(f"its model {self.models[0].name} gave no valid answer")
