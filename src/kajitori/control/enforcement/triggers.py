"""This module rebuilds the context of a packet's run on five occasions. Each leaves a note that says why.

They are read from the journal, so a resumed run meets them at the same places.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakKeyDictionary

from kajitori.control.packet.findings import findings
from kajitori.core.capability import RunContext
from kajitori.core.events import Event, Pause
from kajitori.core.messages import ToolResult
from kajitori.core.prompts import prompt
from kajitori.core.text import dump, estimate_tokens, shorten
from kajitori.durable.keys import is_before_finish

if TYPE_CHECKING:
    from kajitori.events import ToolStartedData

Trigger = Literal["long research", "failed twice", "bulk output", "scope changed", "waiting for approval"]
NOTE = "rebuild"
RESEARCH_CALLS = 15
BULK_TOKENS = 2_000
_LISTED = 40
_PAGED = ("read_file", "search_files", "list_files", "fetch", "read_note")  # read for their whole text
_STARTS_OVER = ("scope changed", "waiting for approval")
_PASSED = "Exit code 0."


@dataclass(frozen=True, slots=True)
class _Call:
    """This record is a finished tool call, or a check."""

    seq: int
    name: str
    arguments: dict[str, Any]
    effect: str
    text: str
    failed: bool

    def __str__(self) -> str:
        values = ", ".join(shorten(dump(value).decode(), 120) for value in self.arguments.values())
        return f"{self.name}({values})"

    @property
    def outcome(self) -> str:
        return shorten(
            " | ".join(findings(self.text, 3)) if self.failed else self.text, 200 if self.failed else 80
        )


def note(ctx: RunContext, trigger: Trigger, why: str, **facts: Any) -> None:
    ctx.note(NOTE, {"trigger": trigger, "why": why, **facts})


def before_model(ctx: RunContext) -> None:
    past = _past(ctx)
    calls, compacted, noted = past.calls, past.compacted, past.noted
    if attempts := past.failed_twice():
        note(ctx, "failed twice", why := "the same fix failed twice", attempts=attempts)
        every = [line for event in ctx.events for line in _rebuild(event).get("attempts", ())]
        text = prompt(__file__, "failed hypotheses", attempts="\n".join(list(dict.fromkeys(every))[-10:]))
        _start_over(ctx, calls, why)
        ctx.add(text, reason="failed hypotheses", label=ctx.labels, pin="failed hypotheses")
    elif due := [noted[name] for name in _STARTS_OVER if name in noted and noted[name].seq > compacted]:
        _start_over(ctx, calls, _rebuild(due[0])["why"])
    elif (reads := _reads_in_a_row(calls, compacted)) >= RESEARCH_CALLS:
        note(ctx, "long research", why := f"research has run long: {reads} reads and no change")
        ctx.summarise(why)


def has_yet_to_act(ctx: RunContext) -> bool:
    """Tells whether no change has succeeded since the start, or since a check last failed."""
    for call in reversed(_past(ctx).calls):
        if call.name == "check" and call.failed:
            break
        if call.effect != "read" and call.name != "check" and not call.failed:
            return False
    return True


def before_approval(ctx: RunContext, pause: Pause) -> None:
    choices = ", ".join(pause.choices[:-1]) + f" or {pause.choices[-1]} it"
    facts = {
        "subject": f"{pause.name} {shorten(dump(pause.arguments).decode(), 300)}",
        "alternatives": prompt(__file__, "alternatives", choices=choices),
        "deadline": pause.expires_at or "none",
    }
    if not any(_rebuild(event).get("pause") == pause.id for event in ctx.events):
        note(ctx, "waiting for approval", f"{pause.name} waited for approval", pause=pause.id, **facts)
        text = prompt(__file__, "waiting", why=shorten(pause.reason, 300), **facts)
        ctx.add(text, reason="waiting for approval")


def condense(ctx: RunContext, result: ToolResult) -> str | None:
    limit = min(BULK_TOKENS, ctx.profile.result_tokens)
    if result.name in _PAGED or (tokens := estimate_tokens(result.text)) <= limit:
        return None
    note(
        ctx, "bulk output", f"{result.name} returned about {tokens:,} tokens, so only its findings are shown"
    )
    first = shorten(result.text.partition("\n")[0], 200)
    found = findings(result.text, min(30, ctx.profile.read_tokens // 250))
    return "\n".join(dict.fromkeys([first, *found]))


def _start_over(ctx: RunContext, calls: Sequence[_Call], why: str) -> None:
    """Compacts with no model call: the packet and the last exchange stay, and the rest becomes a list."""
    written = [event.data for event in ctx.events if event.kind == "compaction" and "fields" in event.data]
    facts = [f"- {shorten(fact, 300)}" for data in written[-1:] for fact in data["fields"]["facts"]]
    lines = [*facts, *(f"- {call}: {call.outcome}" for call in calls[-_LISTED:])]
    text = "\n".join(lines).replace("<", "&lt;") or "- Nothing."
    ctx.compact(
        prompt(__file__, "so far", lines=text, tool="read_result"), keep_last=_last_exchange(ctx), reason=why
    )


def _last_exchange(ctx: RunContext) -> int:
    """Counts the messages that make the model's last reply and all that came after it."""
    roles = [message.role for message in reversed(ctx.messages)]
    return roles.index("assistant") + 1 if "assistant" in roles else 0


def _failed_twice(calls: Sequence[_Call]) -> list[str]:
    """Returns the same change refused twice, or one command failing the same way after each of two changes."""
    changes: list[_Call] = []
    first: dict[tuple[str, str], str] = {}
    for call in calls:
        is_command = call.name in ("shell", "check")
        if not call.failed:
            changes += [call] if call.effect == "write" and not is_command else []
        elif call.effect == "write" and not is_command:
            attempt = f"- {call} was refused: {call.outcome}"
            if first.setdefault((str(call), ""), f"{call.seq}") != f"{call.seq}":
                return [attempt]
        elif is_command and changes:
            attempt = f"- After {'; '.join(map(str, changes[-3:]))}, {call} failed: {call.outcome}"
            command = str(call.arguments.get("command"))
            for sign in (re.sub(r"[\d.]+", "", call.outcome), "".join(map(str, changes))):
                if (command, sign) in first:
                    return list(dict.fromkeys([first[command, sign], attempt]))
                first[command, sign] = attempt
            changes = []
    return []


def _reads_in_a_row(calls: Sequence[_Call], since: int) -> int:
    return len([*takewhile(lambda call: call.effect == "read" and call.seq > since, reversed(calls))])


class _Past:
    """This holds what the triggers need of a run's events. Each event is read once."""

    def __init__(self) -> None:
        self.events_read = 0
        self.calls: list[_Call] = []
        self.compacted = 0
        self.noted: dict[str, Event] = {}  # the latest note of each trigger
        self._started: dict[str, ToolStartedData] = {}
        self._has_new_failure = False

    def read(self, event: Event) -> None:
        self.events_read += 1
        if event.kind == "tool.started":
            self._started[event.step] = event.data
        elif event.kind == "compaction":
            self.compacted = event.seq
        elif rebuild := _rebuild(event):
            self.noted[rebuild["trigger"]] = event
        elif call := _call_ended_by(event, self._started.get(event.step)):
            self.calls.append(call)
            self._has_new_failure |= call.failed

    def failed_twice(self) -> list[str]:
        if not self._has_new_failure:
            return []
        stated = self.noted["failed twice"].seq if "failed twice" in self.noted else 0
        attempts = _failed_twice([call for call in self.calls if call.seq > stated])
        self._has_new_failure = bool(attempts)
        return attempts


_pasts: WeakKeyDictionary[RunContext, _Past] = WeakKeyDictionary()


def _past(ctx: RunContext) -> _Past:
    past = _pasts.setdefault(ctx, _Past())
    for event in ctx.events[past.events_read :]:
        past.read(event)
    return past


def _is_a_check(ended: Event) -> bool:
    """Tells the packet's own check by its label, since a user's step may have the same name."""
    return any(label["source"] in ("check", "public check") for label in ended.data.get("labels", ()))


def _call_ended_by(event: Event, began: ToolStartedData | None) -> _Call | None:
    if event.kind == "tool.finished":
        data = event.data
        failed = data.get("is_error") or (data["name"] == "shell" and _PASSED not in data["text"][:500])
        arguments, effect = (began["arguments"], began.get("effect", "read")) if began else ({}, "read")
        return _Call(event.seq, data["name"], arguments, effect, data["text"], bool(failed))
    if event.kind == "step.finished" and is_before_finish(event.step) and _is_a_check(event):
        ran = event.data["result"]
        text = "\n".join(ran["findings"]) or "passed"
        return _Call(event.seq, "check", {"command": ran["command"]}, "write", text, not ran["passed"])
    return None


def _rebuild(event: Event) -> dict[str, Any]:
    """Returns what `note` recorded in the event, and nothing for any other event."""
    return event.data["value"] if event.kind == "note" and event.data["name"] == NOTE else {}
