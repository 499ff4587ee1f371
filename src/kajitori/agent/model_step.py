"""A model call is a step with no effect, so one that did not finish is simply made again."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import unquote

from pydantic_core import from_json

from kajitori.agent.context import AgentContext
from kajitori.agent.output import FINAL_ANSWER
from kajitori.context.budget import cache_points
from kajitori.context.recorder import Recorder, billed
from kajitori.control.gate import Permissive
from kajitori.control.images import ImageFilter
from kajitori.control.provenance import was_seen
from kajitori.control.rules import is_within
from kajitori.core.capability import TextFilter
from kajitori.core.errors import ModelError
from kajitori.core.events import Decision, EventKind
from kajitori.core.json_strings import map_strings
from kajitori.core.messages import Message, Text, ToolCall
from kajitori.core.model import Reply, Request
from kajitori.core.text import dump, shorten
from kajitori.core.tools import Effect
from kajitori.durable.execution import Outcome, Plan
from kajitori.durable.recovery import Reconciler
from kajitori.journal.folds import wait_beside

if TYPE_CHECKING:
    from kajitori.events import ModelFinishedData, ModelStartedData


class ModelStep(Recorder):
    effect: Effect = "read"
    repeatable = True
    reconciler: Reconciler | None = None

    def __init__(self, run: AgentContext, key: str) -> None:
        super().__init__(run.log, key, run.attempt.noticed)
        self.run = run
        self.request: Request
        self._has_streamed = False
        self._filtered: _Filtered | None = None
        self._context: contextvars.Context | None = None
        self._defuser: Defuser | None = None
        self._images: dict[EventKind, ImageFilter] = {}

    async def begin(self) -> Plan:
        await self.run.fit(self.key)
        started = self._prepare()
        await self.run.attempt.meter.reserve_call(self.key, self.run.models, self.request)
        return Plan("model.started", started, self._work)

    def settle(self, decision: Decision) -> Outcome:
        raise AssertionError("a model call has no unknown outcome")

    def _prepare(self) -> ModelStartedData:
        """The request is not copied: it is the projection of every event before this one."""
        run = self.run
        data: ModelStartedData = {"epoch": run.projection.epoch_number}
        if run.agent.typed_output or (run.must_call_in == run.turns.replies and run.toolset.specs):
            data["tool_choice"] = "required"
        if run.attempt.streams:
            data["stream"] = True
        # With no tool to call and no turn to come, nothing would ever read what this call wrote to the cache.
        is_single = not run.thread and len(run.toolset.specs) <= (1 if run.agent.typed_output else 0)
        if not is_single and (points := cache_points(run.projection, run.profile)):
            data["cache"] = points
        self.request = run.projection.request(data)
        return data

    async def _work(self) -> Outcome:
        run = self.run
        if run.hooks.text_filter:
            self._context = contextvars.copy_context()
        if any(label.trust == "untrusted" for label in run.attempt.state.labels):
            self._defuser = Defuser(run)
        try:
            reply = await self._ask()
        except BaseException:
            self._drop_filters()
            raise
        spent = reply.usage
        try:
            if self._filtered:
                await self._filtered.close()
            for kind, images in self._images.items():
                self._show(kind, images.close())
            for hook in run.hooks.after_model:
                reply = await hook(run, reply) or reply
        except BaseException as error:  # a reply that is not kept has still been paid for
            why = f"The reply did not get past a hook: {shorten(repr(error), 300)}"
            self.failed(reply.model, ModelError(why, usage=spent), None)
            raise
        message = self._defuser.message(reply.message) if self._defuser else reply.message
        data: ModelFinishedData = {
            "model": reply.model,
            # Through JSON, so that this execution goes on from exactly what a resumed one would read.
            "message": from_json(dump(run.with_unique_ids(message).to_data())),
            "usage": billed(spent),
            "sent_bytes": reply.sent_bytes,
        }
        if reply.stop != "end":
            data["stop"] = reply.stop
        if reply.recipe != run.turns.recipe:
            data["recipe"] = reply.recipe
        return Outcome("model.finished", data)

    async def _ask(self) -> Reply:
        run, meter = self.run, self.run.attempt.meter
        try:
            return await meter.ask(run.models, self.request, self)
        except ModelError as error:
            for hook in run.hooks.on_model_error:
                if await hook(run, error):
                    break
            else:
                if error.fault != "too_long" or not await run.context_budget.shrink(
                    run.fit_recorder(self.key), error
                ):
                    raise
        run.refresh()
        await run.fit(self.key)
        run.log.append("model.started", self.key, self._prepare())
        return await meter.reserve_and_ask(run.models, self.request, self)

    def text(self, delta: str) -> None:
        for hook in self.run.hooks.on_text:
            delta = delta if (changed := hook(self.run, delta)) is None else changed
        self._delta("text.delta", delta)

    def reasoning(self, delta: str) -> None:
        self._delta("reasoning.delta", delta)

    def _delta(self, kind: EventKind, text: str) -> None:
        if self._context is None:
            self._announce(kind, text)
        elif text:
            self._filtered = self._filtered or _Filtered(self.run, self._announce, self._context)
            self._filtered.put(kind, text)

    def _drop_filters(self) -> None:
        self._images.clear()
        if self._filtered:
            self._filtered.abandon()
            self._filtered = None

    def _announce(self, kind: EventKind, text: str) -> None:
        if self._defuser and text:
            if kind not in self._images:
                if kind == "text.delta" and (thought := self._images.pop("reasoning.delta", None)):
                    self._show("reasoning.delta", thought.close())
                self._images[kind] = self._defuser.filter()
            text = self._images[kind].feed(text)
        self._show(kind, text)

    def _show(self, kind: EventKind, text: str) -> None:
        if text:
            self._has_streamed = True
            self.run.log.announce(kind, self.key, {"text": text, "attempt": self.attempt})

    def failed(self, model: str, error: ModelError, then: str | None) -> None:
        self._drop_filters()
        if self._has_streamed:
            self.run.log.announce("reset", self.key, {"attempt": self.attempt})
        self._has_streamed = False
        super().failed(model, error, then)


class _Filtered:
    """This takes the deltas of one try through the capabilities' filters, in order. A listener cannot await them."""

    def __init__(
        self, run: AgentContext, announce: Callable[[EventKind, str], None], context: contextvars.Context
    ) -> None:
        self._run, self._announce = run, announce
        self._deltas: asyncio.Queue[tuple[EventKind, str] | None] = asyncio.Queue()
        self._open: dict[EventKind, list[TextFilter]] = {}
        self._task = asyncio.create_task(self._pump(), context=context.copy())

    def put(self, kind: EventKind, text: str) -> None:
        self._deltas.put_nowait((kind, text))

    async def close(self) -> None:
        """Raises what a filter raised. Nothing has been shown since then."""
        self._deltas.put_nowait(None)
        await self._task

    def abandon(self) -> None:
        """What the filters hold back is never shown: it may be half of a value."""
        if not self._task.cancel() and not self._task.cancelled():
            self._task.exception()  # the try is void, and so is a filter's complaint about it

    async def _pump(self) -> None:
        while delta := await self._deltas.get():
            kind, text = delta
            if kind == "text.delta":
                await self._flush("reasoning.delta")  # a thought is shown before the answer that it led to
            if kind not in self._open:
                made = [hook(self._run) for hook in self._run.hooks.text_filter]
                self._open[kind] = [each for each in made if each is not None]
            for each in self._open[kind]:
                text = text and await each.feed(text)
            self._announce(kind, text)
        await self._flush("reasoning.delta")
        await self._flush("text.delta")

    async def _flush(self, kind: EventKind) -> None:
        text = ""
        for each in self._open.pop(kind, ()):
            text = (text and await each.feed(text)) + await each.close()
        self._announce(kind, text)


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
