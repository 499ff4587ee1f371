"""This module holds what capabilities add to a guarded run, since `RunContext.add` cannot wait for a guard."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from kajitori.core.capability import FLAGGED
from kajitori.core.errors import Blocked, ToolError
from kajitori.core.events import Event
from kajitori.core.labels import Label
from kajitori.core.messages import Message, Text
from kajitori.core.text import dump
from kajitori.core.tools import Labelled
from kajitori.durable.steps import step
from kajitori.runtime.guarding import masked

if TYPE_CHECKING:
    from kajitori.agent.context import AgentContext
    from kajitori.events import MessageData


class Additions:
    def __init__(self, run: AgentContext) -> None:
        self._run = run
        self._held: list[tuple[str, MessageData]] = []

    def hold(self, key: str, data: MessageData) -> None:
        self._held.append((key, data))

    def after(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the hook, with what it has added journalled before the next one runs, and its refusal masked."""

        @functools.wraps(hook)
        async def guarded(*arguments: Any) -> Any:
            try:
                result = await hook(*arguments)
            except ToolError as refusal:
                await self.flush()
                if (why := await masked(self._run.guards, str(refusal), self._run.user)) != str(refusal):
                    raise ToolError(why) from None
                raise
            if self._held:
                await self.flush()
            return result

        return guarded

    async def flush(self) -> None:
        held, self._held = self._held, []
        for key, data in held:
            if kept := self._recorded(key, data) if self._run.is_replay else await self._screened(key, data):
                self._run.log.append("message", key, kept)

    async def screened_data(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Screens a `Prompt`'s data in a step, since a guard may ask a model, which a replay must not do."""
        run, plain = self._run, to_jsonable_python(data)

        async def screen_data() -> Labelled:
            screened, label = plain, Label("guard")
            for guards in run.guards:
                screened, is_flagged = await guards.screen_addition(run, screened, "data", is_trusted=False)
                label = FLAGGED if is_flagged else label
            return Labelled(screened, label)

        found: Any = await step(screen_data, effect="read", key=dump(plain).decode(), returns=dict[str, Any])
        return dict(found)

    async def _screened(self, key: str, data: MessageData) -> MessageData | None:
        text, labels = Message.from_data(data["message"]).text, list(data["labels"])
        is_trusted = all(label["trust"] == "trusted" for label in labels)
        for guards in self._run.guards:
            try:
                text, is_flagged = await guards.screen_addition(
                    self._run, text, data["reason"], is_trusted=is_trusted
                )
            except Blocked as blocked:
                self._run.log.append("notice", key, {"text": str(blocked), "warning": True})
                return None
            labels += [FLAGGED.to_data()] * is_flagged
        return {**data, "message": Message("user", (Text(text),)).to_data(), "labels": labels}

    def _recorded(self, key: str, data: MessageData) -> MessageData | None:
        """A guard may ask a model, which a replay must not do. Text that is new stays as it is, and so differs."""
        if (event := self._recording.get(key)) is None:
            return data
        return event.data if event.kind == "message" else None

    @functools.cached_property
    def _recording(self) -> dict[str, Event]:
        return {event.step: event for event in getattr(self._run.attempt, "recording", ())}
