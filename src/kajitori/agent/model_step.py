"""A model call as a step. It has no effect, so one that did not finish is simply made again."""

from __future__ import annotations

from typing import Any

from pydantic_core import from_json

from kajitori.agent.conversation import Conversation
from kajitori.context.caching import cache_points
from kajitori.context.recorder import Recorder, billed
from kajitori.core.errors import ModelError
from kajitori.core.events import Decision, EventKind
from kajitori.core.model import Reply, Request
from kajitori.core.text import dump, shorten
from kajitori.core.tools import Effect
from kajitori.journal.execution import Outcome, Plan
from kajitori.models import ask


class ModelStep(Recorder):
    effect: Effect = "read"
    repeatable = True

    def __init__(self, run: Conversation, key: str) -> None:
        super().__init__(run.log, key, run.runner.noticed)
        self.run = run
        self.request: Request
        self._has_streamed = False

    async def begin(self) -> Plan:
        await self.run.fit(self.key)
        return Plan("model.started", self._prepare(), self._work)

    def settle(self, decision: Decision) -> Outcome:
        raise AssertionError("a model call has no unknown outcome")

    def _prepare(self) -> dict[str, Any]:
        """The request is not copied: it is the projection of every event before this one."""
        run = self.run
        data: dict[str, Any] = {"epoch": run.projection.epoch_number}
        if run.agent._output:
            data["tool_choice"] = "required"
        if run.runner.streams:
            data["stream"] = True
        # With no tool to call and no turn to come, nothing would ever read what this call wrote to the cache.
        is_single = not run.thread and len(run.toolset.specs) <= (1 if run.agent._output else 0)
        if not is_single and (points := cache_points(run.projection, run.profile)):
            data["cache"] = points
        self.request = run.projection.request(data)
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
            "usage": billed(spent),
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
                if error.fault != "too_long" or not await run.fitter.shrink(
                    run.fit_recorder(self.key), error
                ):
                    raise
        run.refresh()
        await run.fit(self.key)
        run.log.append("model.started", self.key, self._prepare())
        return await ask(run.models, self.request, self)

    def text(self, delta: str) -> None:
        for hook in self.run.hooks.on_text:
            delta = delta if (changed := hook(self.run, delta)) is None else changed
        self._delta("text.delta", delta)

    def reasoning(self, delta: str) -> None:
        self._delta("reasoning.delta", delta)

    def _delta(self, kind: EventKind, text: str) -> None:
        if text:
            self._has_streamed = True
            self.run.log.announce(kind, self.key, {"text": text, "attempt": self.attempt})

    def failed(self, model: str, error: ModelError, then: str | None) -> None:
        if self._has_streamed:
            self.run.log.announce("reset", self.key, {"attempt": self.attempt})
        self._has_streamed = False
        super().failed(model, error, then)
