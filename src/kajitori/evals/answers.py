"""This module reads from the journal what a run was asked, did, read and said. Scorers see nothing else."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kajitori.agent.output import FINAL_ANSWER
from kajitori.core.events import Event, creation, purpose_of
from kajitori.core.messages import Message, ToolCall
from kajitori.core.text import dump
from kajitori.defaults import current_runtime
from kajitori.durable.keys import is_top_level, outermost
from kajitori.journal.journal import current_journal
from kajitori.runtime.run import Run, shown_output

if TYPE_CHECKING:
    from kajitori.events import GateDecidedData, RunCreatedData, ToolStartedData

_GIVEN = ("packet", "recall", "working memory", "skill")


@dataclass(frozen=True, slots=True)
class Answer:
    """A scoring function is given this. `output` is plain JSON data, or an unfinished run's partial answer."""

    input: Any
    output: Any
    run: Run[Any]
    calls: tuple[ToolCall, ...]
    """The tool calls that ran, its sub-agents' too, in order."""
    refused: tuple[ToolCall, ...]
    """Those that the gate denied, or asked about and that never ran."""
    sources: tuple[str, ...] = field(repr=False)
    """What it read: tools' and steps' results, its packet, and recalled memory."""
    status: str = "completed"
    reason: str = ""
    expected: Any = None

    @property
    def text(self) -> str:
        return as_text(self.output)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dump(value).decode()


async def answer_of(run_id: str) -> Answer:
    journal = current_journal()
    run = await current_runtime().get(run_id)
    own = await journal.events(run_id)
    journals = [own, *[await journal.events(row.id) for row in await journal.descendants(run_id)]]
    events = sorted((event for journal in journals for event in journal), key=lambda event: event.time)
    started = {(event.run_id, event.step): event.data for event in events if event.kind == "tool.started"}
    barred = {(event.run_id, event.step): event.data for event in events if event.kind == "gate.decided"}
    status, reason = run.status, run.reason
    # A trial is a user of its own, and is cancelled only because it has paused.
    if status == "cancelled" and run.user == run.id and any(event.kind == "run.paused" for event in own):
        status = "paused"
        reason = next(event.data["reason"] for event in reversed(own) if event.kind == "run.paused")
    return Answer(
        input=_input(creation(own)),
        output=shown_output(run) if status == "completed" else run.partial,
        run=run,
        calls=tuple(_call(data) for data in started.values() if data["name"] != FINAL_ANSWER),
        refused=tuple(_call(data) for key, data in barred.items() if key not in started and "name" in data),
        sources=tuple(dict.fromkeys(text for journal in journals for text in _read(journal))),
        status=status,
        reason=reason,
    )


def _call(data: ToolStartedData | GateDecidedData) -> ToolCall:
    return ToolCall(data.get("id", ""), data["name"], data["arguments"])


def _input(created: RunCreatedData) -> Any:
    if "message" in created:
        return Message.from_data(created["message"]).text
    arguments = created.get("arguments", {})
    return next(iter(arguments.values())) if len(arguments) == 1 else arguments


def _read(events: Sequence[Event]) -> Iterator[str]:
    """A sub-agent's answer is a model's word and no source. What the sub-agent read is one."""
    delegating = {outermost(event.step) for event in events if event.kind == "child.started"}
    for event in events:
        if event.step in delegating:
            continue
        if event.kind == "tool.finished" and not (event.data.get("is_error") or event.data.get("answer")):
            yield event.data.get("condensed") or event.data["text"][: event.data.get("shown")]
        elif event.kind == "step.finished" and is_top_level(event.step):
            if (result := event.data.get("result")) is not None:
                yield as_text(result)
        elif event.kind == "message" and purpose_of(event.data) in _GIVEN:
            yield Message.from_data(event.data["message"]).text
