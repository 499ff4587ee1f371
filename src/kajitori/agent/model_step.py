"""A model call as a step. It has no effect, so one that did not finish is simply made again."""

from __future__ import annotations

from typing import Any

from pydantic_core import from_json

from kajitori.agent.conversation import Conversation
from kajitori.core.errors import ModelError
from kajitori.core.events import Decision, EventKind
from kajitori.core.model import Listener, Reply, Request
from kajitori.core.text import dump, shorten
from kajitori.core.tools import Effect
from kajitori.core.usage import Usage
from kajitori.journal.execution import Outcome, Plan
from kajitori.models import ask


class ModelStep(Listener):
    effect: Effect = "read"
    repeatable = True

    def __init__(self, run: Conversation, key: str) -> None:
        self.run, self.key = run, key
        self.attempt = 1
        self.request: Request
        self._has_streamed = False

    async def begin(self) -> Plan:
        return Plan("model.started", self._prepare(), self._work)

    def settle(self, decision: Decision) -> Outcome:
        raise AssertionError("a model call has no unknown outcome")

    def _prepare(self) -> dict[str, Any]:
        """The request is not copied: it is the projection of every event before this one."""
        run = self.run
        self.request = run.projection.request("required" if run.agent._output else "auto", run.runner.streams)
        data: dict[str, Any] = {"epoch": run.projection.epoch_number}
        if self.request.tool_choice != "auto":
            data["tool_choice"] = self.request.tool_choice
        if self.request.stream:
            data["stream"] = True
        return data

    async def _work(self) -> Outcome:
        run = self.run
        reply = await self._ask()
        spent = reply.usage
        try:
            for hook in run.hooks.after_model:
                reply = await hook(run, reply) or reply
        except BaseException as error:  # a reply that is not kept has still been paid for
            why = f"The reply did not get past a hook: {shorten(repr(error), 300)}"
            self.failed(reply.model, ModelError(why, usage=spent), None)
            raise
        data: dict[str, Any] = {
            "model": reply.model,
            # Through JSON, so that this execution goes on from exactly what a resumed one would read.
            "message": from_json(dump(run.with_unique_ids(reply.message).to_data())),
            "usage": _billed(spent),
            "sent_bytes": reply.sent_bytes,
        }
        if reply.stop != "end":
            data["stop"] = reply.stop
        if reply.recipe != run.turns.recipe:
            data["recipe"] = reply.recipe
        return Outcome("model.finished", data)

    async def _ask(self) -> Reply:
        run = self.run
        try:
            return await ask(run.models, self.request, self)
        except ModelError as error:
            for hook in run.hooks.on_model_error:
                if await hook(run, error):
                    break
            else:
                raise
        run.refresh()
        run.log.append("model.started", self.key, self._prepare())
        return await ask(run.models, self.request, self)

    def text(self, delta: str) -> None:
        for hook in self.run.hooks.on_text:
            delta = delta if (changed := hook(self.run, delta)) is None else changed
        self._delta("text.delta", delta)

    def reasoning(self, delta: str) -> None:
        self._delta("reasoning.delta", delta)

    def notice(self, text: str) -> None:
        if text not in self.run.runner.noticed:
            self.run.runner.noticed.add(text)
            self.run.log.append("notice", self.key, {"text": text})

    def progress(self, what: str, done: int, total: int, unit: str) -> None:
        self.run.log.announce(
            "progress", self.key, {"what": what, "done": done, "total": total, "unit": unit}
        )

    def _delta(self, kind: EventKind, text: str) -> None:
        if text:
            self._has_streamed = True
            self.run.log.announce(kind, self.key, {"text": text, "attempt": self.attempt})

    def failed(self, model: str, error: ModelError, then: str | None) -> None:
        if self._has_streamed:
            self.run.log.announce("reset", self.key, {"attempt": self.attempt})
        data: dict[str, Any] = {"model": model, "attempt": self.attempt, "error": str(error), "then": then}
        if error.usage:
            data["usage"] = _billed(error.usage)
        if error.sent:
            data["recipe"], data["sent_bytes"] = error.sent
        self.run.log.append("model.failed", self.key, data)
        self.attempt += 1
        self._has_streamed = False


def _billed(usage: Usage) -> dict[str, Any]:
    data = usage.to_data()
    for counted_by_the_run in ("steps", "tool_calls", "seconds"):
        data.pop(counted_by_the_run, None)
    return data
