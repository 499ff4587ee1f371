"""This module folds where the loop stands from the run's own events, so that resuming needs no other state."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from kajitori.core.events import Event, harness_cause
from kajitori.core.messages import ToolCall
from kajitori.durable.keys import tool_call_key

if TYPE_CHECKING:
    from kajitori.events import MessageData, ModelFinishedData, ToolFinishedData

_REPEATS = 3
_WINDOW = 20  # calls, so that a check made now and then through a long run is no loop


class Turns:
    def __init__(self, events: Iterable[Event]) -> None:
        self.replies = 0
        self.turn = 0  # replies, and calls that a capability made in the model's place
        self.pending: dict[str, ToolCall] = {}  # by step key, in the order of the reply
        self.any_failed = False  # of this turn's calls
        # The reply, or the call with the typed answer, that may end the run.
        self.final: ModelFinishedData | MessageData | ToolCall | None = None
        self.rejections = 0  # typed answers in a row that were invalid
        self.written: set[str] = set()  # the keys of the messages and compactions that hooks have added
        self.has_epoch = False
        self.recipe: dict[str, Any] | None = None
        self.loops = Loops()
        self._calls: dict[str, ToolCall] = {}
        self._results: dict[str, ToolFinishedData] = {}
        for event in events:
            self.apply(event)

    def apply(self, event: Event) -> None:
        if event.kind == "tool.finished":
            self._finish(event.step, event.data)
        elif event.kind == "model.finished":
            self.replies += 1
            self.recipe = event.data.get("recipe", self.recipe)
            self._begin_turn(event.data)
        elif event.kind == "message":
            self.written.add(event.step)
            if event.data["message"]["role"] == "assistant":
                self._begin_turn(event.data)
            elif event.data.get("reopens"):
                self.final = None
                self.rejections += harness_cause(event.data) == "invalid answer"
            elif harness_cause(event.data) == "repeating":
                self.loops.nudged()
        elif event.kind in ("compaction", "note"):
            self.written.add(event.step)
        elif event.kind == "epoch":
            self.has_epoch = True
        elif event.kind == "run.failed":
            self.rejections = 0
        elif event.kind == "run.stopped" and event.data["cause"] == "loop":
            self.loops = Loops()

    def _begin_turn(self, data: ModelFinishedData | MessageData) -> None:
        self.turn += 1
        calls = [part for part in data["message"]["parts"] if part["type"] == "call"]
        self.pending = {
            tool_call_key(self.turn, index): ToolCall(
                call["id"], call["name"], call["arguments"], call.get("malformed")
            )
            for index, call in enumerate(calls, 1)
        }
        self.final, self.any_failed = None if calls else data, False
        self._calls, self._results = dict(self.pending), {}

    def _finish(self, key: str, data: ToolFinishedData) -> None:
        del self.pending[key]
        failed = data.get("is_error", False)
        if not data.get("answer"):
            self.any_failed |= failed
            self._results[key] = data
        elif failed:
            self.rejections += 1
        else:
            self.final = self._calls[key]
        if not self.pending and self._results:
            # In the order of the reply, not of finishing, and once each: three dice in a turn are no loop.
            self.rejections = 0
            self.loops.see(
                [(self._calls[key], self._results[key]) for key in self._calls if key in self._results]
            )


class Loops:
    """A call that gives the same result a third time earns a nudge. Doing it again straight away, a stop."""

    def __init__(self) -> None:
        self.verdict: Literal["nudge", "stop"] | None = None
        self.name = ""
        self._recent: deque[int] = deque()
        self._counts: Counter[int] = Counter()
        self._warned: set[int] = set()

    def see(self, turn: list[tuple[ToolCall, ToolFinishedData]]) -> None:
        marks = {_mark(call, result): call.name for call, result in turn}
        if any(mark not in self._counts for mark in marks):
            self._warned.clear()  # something new has happened
        self.verdict = None
        for mark, name in marks.items():
            self._recent.append(mark)
            self._counts[mark] += 1
            if mark in self._warned:
                self.verdict, self.name = "stop", name
            elif self._counts[mark] >= _REPEATS:
                self._warned.add(mark)
                if self.verdict is None:
                    self.verdict, self.name = "nudge", name
        while len(self._recent) > max(_WINDOW, _REPEATS * len(marks)):
            oldest = self._recent.popleft()
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]

    def nudged(self) -> None:
        self.verdict = None


def _mark(call: ToolCall, result: ToolFinishedData) -> int:
    images = [image["data"] for image in result.get("images", ())]
    return hash((call.name, repr(sorted(call.arguments.items())), call.malformed, result["text"], *images))
