"""This module folds events into the request that a model is sent.

Within an epoch the messages only grow at their end. They are always a history that a provider accepts: what
needs repair is repaired here, in the outgoing copy, and never in the journal.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from kajitori.context.parts import READ_RESULT, Part, as_text, excerpt
from kajitori.core.events import Event
from kajitori.core.labels import kind_of
from kajitori.core.messages import (
    Image,
    Message,
    Prefix,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    part_from_data,
    part_to_data,
    result_from_data,
)
from kajitori.core.model import Cache, Epoch, ModelSettings, Request, ToolSpec
from kajitori.core.prompts import prompt
from kajitori.core.secrets import mask_data
from kajitori.core.text import dump, estimate_tokens
from kajitori.durable.keys import outermost
from kajitori.journal.folds import EarlierTurns

if TYPE_CHECKING:
    from kajitori.events import (
        ClippingData,
        CompactionData,
        EpochData,
        LabelJson,
        MessageData,
        ModelFinishedData,
        ModelStartedData,
        PruningData,
        RunCreatedData,
        ToolFinishedData,
    )

VERSION = 1
OWN_PIN = "said "  # the pins of what this run's user has said, which end with the run
_NOT_SAVED = ("messages", "results", "calls", "earlier", "_encoded", "_lacks_originals")
_GROWTH = 200
_DAMPING = 1_000  # a provider's fixed overhead would otherwise look like a large error on a short request
_TELLING_SIZE = 2_000


class Gauge:
    """A gauge estimates the tokens that the provider will count, from our estimate and what it reported last."""

    def __init__(self) -> None:
        # Signs that a server cuts the prompt in silence, with what was last sent and reported.
        self.shortfall: tuple[int, int] | None = None
        self.is_stalled = False  # the request grew and the count did not, so the count is the window
        self._last = (0, 0)
        self._estimated = self._reported = 0
        self._scale = 1.0
        self._is_prefix = False

    def observe(self, estimated: int, reported: int) -> None:
        (before, counted), self._last = self._last, (estimated, reported)
        self.is_stalled = (
            estimated > max(before + _GROWTH, reported * 1.2)
            and _TELLING_SIZE <= reported <= counted < reported * 1.02
        )
        # Some tokenizers need half of our estimate for Japanese, so half is suspect only at a round figure.
        is_round = reported >= _TELLING_SIZE and abs(math.log2(reported) - round(math.log2(reported))) < 0.02
        is_short = self.is_stalled or reported < estimated / (2 if is_round else 3)
        self.shortfall = (
            (estimated, reported) if is_short and reported and estimated > _TELLING_SIZE else None
        )
        if not is_short:  # believing what was left of a cut prompt would hide the overflow
            self._estimated, self._reported, self._is_prefix = estimated, reported, True
            self._scale = max(1.0, (reported + _DAMPING) / (estimated + _DAMPING))

    def prefix_changed(self) -> None:
        self._is_prefix, self._last, self.is_stalled = False, (0, 0), False

    def corrected(self, estimated: int) -> int:
        """Corrects an estimate by what has been counted. What is new may be of another kind, so is not scaled down."""
        grown = self._reported + int(max(0, estimated - self._estimated) * self._scale)
        afresh = int(estimated * self._scale + max(0.0, self._reported - self._estimated * self._scale))
        if not self._reported:
            return afresh
        return grown if self._is_prefix and estimated >= self._estimated else min(grown, afresh)

    def allowance(self, tokens: int) -> int:
        """Returns the estimate that stands for this many real tokens."""
        return int(tokens / self._scale)


class _Exchange(NamedTuple):
    """An exchange is a reply's calls with their results."""

    start: int  # among the parts
    spare_before: int  # what pruning the parts before it frees
    results_before: int


class Projection:
    """A projection is the context that some events add up to.

    `keep_results` is needed only to decide on pruning, not to carry out what was decided.
    """

    def __init__(self, events: Iterable[Event] = (), keep_results: int | None = None) -> None:
        self.epoch = Epoch()
        self.epoch_number = 0
        self.parts: list[Part] = []
        self.messages: list[Message] = []  # of the parts
        self.instruction_tokens = self.tool_tokens = self.part_tokens = self.pinned_tokens = 0
        self.gauge = Gauge()
        self.window: int | None = None  # if this run has had to find it out
        self.notes: dict[str, Any] = {}
        self.summary: dict[str, Any] = {}  # the latest compaction
        self.turns: list[str] = []  # the runs, with this one
        self.result_sizes: dict[str, int] = {}  # by the id of every call that has had a result
        # What the model has been shown or has said, whole, by its handle. A saved fold lacks it until `recover`.
        self.results: dict[str, str] = {}
        self.calls: dict[str, ToolCall] = {}
        self.texts: dict[str, str] = {}
        self.images: dict[str, tuple[Image, ...]] = {}
        self.earlier: EarlierTurns | None = None
        self._lacks_originals = False
        self._handles = 0
        self.has_hidden = False
        # Effects that the model must not simply repeat, each with the reason that a person is given.
        self.unsettled: list[tuple[ToolCall, str]] = []
        self._holders: dict[str, str] | None = None  # by step: the calls that could have effects inside them
        self.settled = self.settled_tokens = 0  # the leading parts that no pruning will change
        self.carried = 0  # prunable tokens, summed over the requests that have carried them
        self.sent = 0  # how many of the parts the last request had, if it was of this epoch
        self.sent_at = 0.0
        self._keep_results = keep_results
        self._spare = self._sent_estimate = 0
        self._kept: deque[_Exchange] = deque()  # the fewest that hold the latest results
        self._results_seen = 0
        self._encoded: dict[str, list[bytes]] = {}  # of `messages`
        self._cache_key = self._run = ""
        self._calls: list[ToolCall] = []  # of the last reply, until all have their results
        self._answers: dict[str, ToolResult] = {}
        self._labels: list[LabelJson] = []
        self._clipped_off = 0
        self._began: set[str] = set()
        self._held: list[Part] = []  # nothing may come between a call and its result
        for event in events:
            self.apply(event)

    @property
    def estimate(self) -> int:
        return self.instruction_tokens + self.tool_tokens + self.part_tokens

    @property
    def earlier_turns(self) -> list[str]:
        return self.turns[:-1]

    @property
    def tokens(self) -> int:
        return self.gauge.corrected(self.estimate)

    def request(self, started: ModelStartedData) -> Request:
        """Returns the request of the call whose `model.started` event has the data `started`."""
        cache = Cache(self._cache_key, tuple(started["cache"])) if "cache" in started else None
        messages, stream = Prefix(self.messages, self._encoded), started.get("stream", False)
        return Request(self.epoch, messages, started.get("tool_choice") or "auto", stream, cache)

    def prunable(self) -> tuple[int, int]:
        """Returns how many parts at the end hold the latest results and their calls, and what pruning others frees."""
        if not self._kept or not self._can_keep_from(first := self._kept[0]):
            return 0, 0
        return len(self.parts) - first.start, first.spare_before

    def _can_keep_from(self, exchange: _Exchange) -> bool:
        return self._results_seen - exchange.results_before >= (self._keep_results or 0)

    def _keep(self, results: Part) -> None:
        start, spare = len(self.parts), self._spare
        if start and self.parts[-1].kind == "reply":
            start, spare = start - 1, spare - self.parts[-1].spare
        self._kept.append(_Exchange(start, spare, self._results_seen))
        self._results_seen += len(results.message.parts)
        while len(self._kept) > 1 and self._can_keep_from(self._kept[1]):
            self._kept.popleft()

    def to_data(self) -> dict[str, Any]:
        """Returns all but the originals of what the model no longer sees whole."""
        state = {name: value for name, value in vars(self).items() if name not in _NOT_SAVED}
        parts = (*self.parts, *self._held)
        texts = {part.handle: self.texts[part.handle] for part in parts if part.kind != "results"}
        return state | {
            "epoch": epoch_to_data(self.epoch),
            "gauge": vars(self.gauge),
            "parts": [part.to_data() for part in self.parts],
            "texts": texts,
            "images": {
                handle: [*map(part_to_data, self.images[handle])] for handle in texts if handle in self.images
            },
            "unsettled": [(part_to_data(call), why) for call, why in self.unsettled],
            "_held": [part.to_data() for part in self._held],
            "_kept": [list(exchange) for exchange in self._kept],
            "_calls": [part_to_data(call) for call in self._calls],
            "_answers": [part_to_data(result) for result in self._answers.values()],
            "_began": sorted(self._began),
        }

    def restore(self, data: dict[str, Any]) -> None:
        gauge = self.gauge
        vars(gauge).update(data["gauge"])
        vars(self).update({name: data[name] for name in vars(self) if name not in _NOT_SAVED})
        self.epoch, self.gauge, self._lacks_originals = epoch_from_data(data["epoch"]), gauge, True
        self.parts, self._held = ([*map(Part.from_data, data[name])] for name in ("parts", "_held"))
        self.messages = [part.message for part in self.parts]
        self.unsettled = [(cast(ToolCall, part_from_data(call)), why) for call, why in data["unsettled"]]
        self._kept = deque(map(_Exchange._make, data["_kept"]))
        self._calls = [cast(ToolCall, part_from_data(call)) for call in data["_calls"]]
        self._answers = {result["id"]: result_from_data(result) for result in data["_answers"]}
        self.images = {
            handle: tuple(cast(Image, part_from_data(image)) for image in images)
            for handle, images in data["images"].items()
        }
        self._began = set(data["_began"])
        self.calls = {call.id: call for call in self._calls}

    async def recover(self, *, everything: bool = False) -> None:
        """Reads the originals that a saved fold lacks: of the calls and results in view, or of `everything`."""
        if not (self._lacks_originals and self.earlier):
            return
        if everything:
            older = Projection(await self.earlier.events())
            self.texts, self.images = older.texts | self.texts, older.images | self.images
            self._lacks_originals = False
        elif lacking := next((part for part in self.parts if self._lacks_original_of(part)), None):
            older = Projection(await self.earlier.since(lacking.run))
            self.images = {id: older.images[id] for id in older.results if id in older.images} | self.images
        else:
            return
        self.calls, self.results = older.calls | self.calls, older.results | self.results

    def _lacks_original_of(self, part: Part) -> bool:
        calls = part.message.calls if part.run != self._run else ()
        return any(call.id not in self.calls or call.id not in self.results for call in calls)

    async def whole(self, handle: str) -> str | None:
        """Returns the original of a message, a result or an argument, for which older turns may have to be read."""
        if self._original(handle) is None:
            await self.recover()
        if self._original(handle) is None:
            await self.recover(everything=True)
        return self._original(handle)

    def _original(self, handle: str) -> str | None:
        call_id, _, name = handle.rpartition(".")
        if (call := self.calls.get(call_id)) and name in call.arguments:
            return as_text(call.arguments[name])
        return self.results.get(handle, self.texts.get(handle))

    def apply(self, event: Event) -> None:
        match event.kind:
            case "tool.finished":
                self._answer(event.data)
            case "model.started":
                self.sent, self.sent_at, self._sent_estimate = len(self.parts), event.time, self.estimate
            case "model.finished":
                usage = event.data.get("usage")
                self.gauge.observe(self._sent_estimate, usage.get("input_tokens", 0) if usage else 0)
                self.carried += self.prunable()[1]
                self._add(event.data, "the model's reply")
            case "tool.started" if event.data.get("once"):
                self._began.add(event.data["id"])
            case "tool.started" if "effect" in event.data and self._holders is not None:
                self._holders[event.step] = event.data["id"]
            case "step.started" | "child.started" if "effect" in event.data and self._holders:
                if call_id := self._holders.get(outermost(event.step)):
                    self._began.add(call_id)
            case "message":
                pin = f"{OWN_PIN}{event.seq}" if "command" in event.data else event.data.get("pin", "")
                self._add(
                    event.data, event.data["reason"], f"pinned {self._handles}" if pin is True else pin or ""
                )
            case "run.created" if "fork" not in event.data:
                self._next_turn(event.run_id, event.data)
            case "epoch":
                self._enter(epoch_from_data(event.data))
            case "note":
                self.notes[event.data["name"]] = event.data["value"]
            case "window":
                self.window = event.data["tokens"]
            case "pruning":
                self._prune(event.data)
            case "compaction":
                self._compact(event.data)
            case "clipping":
                self._clip(event.data)
            case "run.started" if event.data["overrides"].get("model"):
                self.window = None

    def _next_turn(self, run_id: str, data: RunCreatedData) -> None:
        self.close_calls()
        self.window, self._run = None, run_id
        self.turns.append(run_id)
        self._holders = {} if "keys" in data else None  # a turn of key version 1 is shown as it was
        self._cache_key = self._cache_key or blake2b(data["seed"].encode(), digest_size=12).hexdigest()
        self._unpin(lambda pin: pin.startswith(OWN_PIN))
        if "message" in data:
            self._add(data, "the user's input", f"{OWN_PIN}first")

    def _add(
        self, data: RunCreatedData | MessageData | ModelFinishedData, reason: str, pin: str = ""
    ) -> None:
        message = Message.from_data(data["message"])
        pieces = tuple(
            [piece for piece in message.parts if not isinstance(piece, Text) or piece.text.strip()]
        )
        if all(isinstance(piece, Reasoning) for piece in pieces):
            return None
        if len(pieces) < len(message.parts):
            message = Message(message.role, pieces)
        handle = self._keep_text(message.text)
        if message.role == "assistant":
            self.close_calls()
            self._calls = message.calls
            self.calls.update({call.id: call for call in self._calls})
            return self._append(Part(message, "reply", reason, [], handle))
        if images := tuple(piece for piece in pieces if isinstance(piece, Image)):
            self.images[handle] = images
        if pin:
            self._unpin(pin.__eq__)
        part = Part(message, "message", reason, data.get("labels", []), handle, pin)
        if pin.startswith(OWN_PIN):
            part.kind, part.said = "input", data.get("said", [message.text])
        return self._held.append(part) if self._calls else self._append(part)

    def _keep_text(self, text: str) -> str:
        """Returns the handle by which the model can read the text again."""
        self._handles += 1
        self.texts[handle := f"msg{self._handles}"] = text
        return handle

    def _unpin(self, is_over: Callable[[str], bool]) -> None:
        for part in (*self.parts, *self._held):
            if part.pin and is_over(part.pin):
                part.pin = ""
        self.pinned_tokens = sum([part.tokens for part in self.parts if part.pin])

    def _append(self, part: Part) -> None:
        part.run = part.run or self._run
        if self.settled == len(self.parts) and not part.spare and not part.is_signed:
            self.settled, self.settled_tokens = self.settled + 1, self.settled_tokens + part.tokens
        if part.kind == "results" and self._keep_results is not None:
            self._keep(part)
        self.parts.append(part)
        self.messages.append(part.message)
        self.part_tokens += part.tokens
        self.pinned_tokens += part.tokens if part.pin else 0
        self._spare += part.spare

    def _answer(self, data: ToolFinishedData) -> None:
        result = result_from_data(data)
        if not any(call.id == result.call_id for call in self._calls):
            return
        self.results[result.call_id], self.result_sizes[result.call_id] = result.text, len(result.text)
        if self.unsettled and not result.is_error:  # a person has let its repeat through
            done = self.calls[result.call_id]
            self.unsettled = [
                (call, why)
                for call, why in self.unsettled
                if (call.name, call.arguments) != (done.name, done.arguments)
            ]
        for each in data.get("unsettled", ()):
            self.unsettled.append((ToolCall("", each["name"], each["arguments"]), each["why"]))
        if result.images:
            self.images[result.call_id] = result.images
        self._labels += data.get("labels", ())
        if (condensed := data.get("condensed")) is not None:
            self.has_hidden = True
            self._clipped_off += max(0, estimate_tokens(result.text) - estimate_tokens(condensed))
            note = prompt(__file__, "condensed", size=len(result.text), tool=READ_RESULT, id=result.call_id)
            result = replace(result, text=f"{condensed}\n{note}")
        elif (shown := data.get("shown")) is not None:
            self.has_hidden = True
            self._clipped_off += estimate_tokens(result.text[shown:])
            result = replace(result, text=excerpt(result.call_id, result.text, 0, shown))
        elif not result.text.strip():
            result = replace(result, text=prompt(__file__, "empty result"))
        self._answers[result.call_id] = result
        if len(self._answers) == len(self._calls):
            self.close_calls()

    def close_calls(self) -> None:
        if not self._calls:
            return
        results = tuple([self._answers.get(call.id) or self._interrupted(call) for call in self._calls])
        part = Part(
            Message("tool", results), "results", "what the tools returned", self._labels, results[0].call_id
        )
        if self._clipped_off:
            part.state, part.left_out = "clipped", self._clipped_off
        for each in (part, *self._held):
            self._append(each)
        self._calls, self._answers, self._began, self._held, self._labels = [], {}, set(), [], []
        self._clipped_off = 0

    def _interrupted(self, call: ToolCall) -> ToolResult:
        if began := call.id in self._began:
            self.unsettled.append((call, "the same call in an earlier turn has an unknown outcome"))
        text = self.results[call.id] = prompt(__file__, "outcome unknown" if began else "not run")
        self.result_sizes[call.id] = len(text)
        return ToolResult(call.id, call.name, text, is_error=True)

    def _enter(self, epoch: Epoch) -> None:
        changed = (epoch.instructions, epoch.tools) != (self.epoch.instructions, self.epoch.tools)
        self.epoch = epoch
        if changed or not self.epoch_number:
            self.instruction_tokens = estimate_tokens(epoch.instructions)
            self.tool_tokens = estimate_tokens(dump(epoch.tools).decode()) if epoch.tools else 0
            self._next_epoch()

    # Places are counted from the end, so that they hold even if an early turn of the thread is deleted.

    def _prune(self, data: PruningData) -> None:
        for part in self.parts[self.settled : max(0, len(self.parts) - data["keep_last"])]:
            if part.spare:
                part.prune(self.result_sizes)
        self.carried, self.has_hidden = 0, True
        self._next_epoch(keeps_settled=True)

    def _clip(self, data: ClippingData) -> None:
        if data["from_end"] <= len(self.parts):
            part = self.parts[-data["from_end"]]
            part.show(part.clipped(data["characters"], data.get("rules", ())))
            part.state = "clipped"
        self.has_hidden = True
        self._next_epoch()

    def cut_for(self, keep_last: int) -> int:
        """Returns where a compaction that keeps this many messages really cuts: a result stays with its call."""
        cut = max(0, len(self.parts) - max(keep_last, 1 if self._calls else 0))
        return cut - 1 if cut < len(self.parts) and self.parts[cut].kind == "results" else cut

    def _compact(self, data: CompactionData) -> None:
        cut = self.cut_for(data["keep_last"])
        gone = [part for part in self.parts[:cut] if not part.pin]
        labels = {kind_of(label): label for part in gone for label in part.labels}
        message = Message("user", (Text(prompt(__file__, "summary", summary=data["summary"])),))
        handle = self._keep_text(message.text)
        summary = Part(message, "summary", data["reason"], list(labels.values()), handle)
        summary.left_out = sum(part.tokens + part.left_out for part in gone if part.kind != "summary")
        summary.left_out += sum(part.left_out for part in gone if part.kind == "summary")
        if gone:
            summary.run = gone[-1].run
        if gone or "upto" not in data:
            self.parts[:cut] = [*(part for part in self.parts[:cut] if part.pin), summary]
        if "log" in data:
            self._log(data)
        self.summary, self.carried, self.has_hidden = {**self.summary, **data}, 0, True
        self._next_epoch()

    def _log(self, data: CompactionData) -> None:
        """Adds a log. Logs come first, so that adding one leaves those before it in the provider's cache."""
        handle = self._keep_text(data["log"])
        added = Part(
            Message("user", (Text(data["log"]),)), "log", data["reason"], data["labels"], handle, handle
        )
        logs = [] if data["replaces"] else [part for part in self.parts if part.kind == "log"]
        self.parts = [*logs, added, *(part for part in self.parts if part.kind != "log")]

    def _next_epoch(self, *, keeps_settled: bool = False) -> None:
        """Starts an epoch, without the reasoning that a provider signed over the old prefix and might now reject."""
        self.epoch_number += 1
        self.gauge.prefix_changed()
        if not keeps_settled:
            self.settled = self.settled_tokens = 0
        same = self.settled
        parts, self.parts, self.messages = self.parts[same:], self.parts[:same], self.messages[:same]
        self._encoded = {key: pieces[:same] for key, pieces in self._encoded.items()}
        self.part_tokens, self._spare, self.sent = self.settled_tokens, 0, 0
        self.pinned_tokens = sum([part.tokens for part in self.parts if part.pin])
        self._kept.clear()
        for part in parts:
            if part.is_signed:
                pieces = (p for p in part.message.parts if not (isinstance(p, Reasoning) and p.signed))
                part.show(Message(part.message.role, tuple(pieces)))
            self._append(part)


async def project(earlier: EarlierTurns, keep_results: int | None) -> Projection:
    """Returns the projection of a run's earlier turns."""
    projection = await earlier.fold(f"context {keep_results}", partial(Projection, (), keep_results))
    projection.earlier = earlier
    return projection


def epoch_to_data(epoch: Epoch) -> dict[str, Any]:
    data = {
        "projection": VERSION,
        "instructions": epoch.instructions,
        "tools": [  # `asdict` would copy every schema
            {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
            for spec in epoch.tools
        ],
        "settings": epoch.settings.to_data(),
    }
    return mask_data(data)  # as the journal will have it, so that the two compare equal


def epoch_from_data(data: EpochData) -> Epoch:
    tools = tuple(ToolSpec(**spec) for spec in data["tools"])
    return Epoch(data["instructions"], tools, ModelSettings(**data["settings"]))
