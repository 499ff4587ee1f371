"""This module reads kajitori's own runs as the same records: a thread, or a run that has none, is a session."""

from __future__ import annotations

from typing import Any

from kajitori import Event, runs
from kajitori.apps.logs.records import Boundary, Call, Chain, ParsedLog, Skipped, ToolUse
from kajitori.models import leaked_calls

_SPENDING = ("model.finished", "model.failed", "compaction", "summary", "charge", "erased")


def read(path: str | None) -> ParsedLog:
    reading = ParsedLog()
    chains: dict[str, Chain] = {}
    for events in runs.scan(path, deleted=True):
        try:
            chain = chains[events[0].run_id] = _chain(events[0], chains)
            _fill(chain, events)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            where = f"{path or 'journal.db'}, run {events[0].run_id}"
            reading.skipped.append(Skipped(where, "unreadable"))
        else:
            reading.chains.append(chain)
    return reading


def _chain(created: Event, chains: dict[str, Chain]) -> Chain:
    data, name = created.data, str(created.data["name"])
    if parent := chains.get(data.get("parent") or ""):
        return Chain(parent.project, parent.session, created.run_id, name)
    session = f"{data['user']}/{data['thread']}" if data.get("thread") else created.run_id
    return Chain(str(data.get("cwd") or name), session)


def _fill(chain: Chain, events: list[Event]) -> None:
    replies: list[Call] = []
    # Tools and reminders go with the reply before them. Those that precede every reply go with the first.
    first = last = Call("", 0, "")
    for event in events:
        data = event.data
        if event.kind in _SPENDING and "usage" in data:
            call = _call(event)
            chain.calls.append(call)
            if not call.is_aside:
                replies.append(last := call)
        if event.kind == "tool.finished" and not data.get("answer"):
            characters = int(data.get("shown", len(data["text"])))
            last.tools += (ToolUse(str(data["name"]), characters, bool(data.get("is_error"))),)
        elif event.kind == "message" and data.get("purpose", data["reason"]) == "reminder":
            last.reminders += 1
            last.reminder_characters += len(_text(data["message"]))
        elif event.kind == "compaction" and ("summary" in data or "log" in data):
            trigger = (
                "manual" if events[0].data["name"] == "compact" else "auto"
            )  # the run of `agent.compact`
            chain.boundaries.append(Boundary(f"{event.run_id}:{event.seq}", event.time, trigger))
    if replies:
        replies[0].opens_turn = True
        replies[0].tools += first.tools
        replies[0].reminders += first.reminders
        replies[0].reminder_characters += first.reminder_characters


def _call(event: Event) -> Call:
    """Makes a call's record. Our `input_tokens` includes what the cache read and wrote, and Claude Code's does not."""
    data, usage = event.data, event.data["usage"]
    prompt, output, read, written = (
        int(usage.get(f"{kind}_tokens", 0)) for kind in ("input", "output", "cache_read", "cache_write")
    )
    model = str(data.get("model") or f"({data.get('reason') or event.kind})")
    call = Call(f"{event.run_id}:{event.seq}", event.time, model, max(0, prompt - read - written), output)
    call.cache_write, call.cache_read, call.prompt = written, read, call.input + written + read
    call.usd = "unknown" if usage.get("usd", 0) is None else float(usage.get("usd", 0))
    call.is_aside = event.kind != "model.finished"
    if not call.is_aside and "message" in data:
        call.leaked = tuple(dict.fromkeys(leaked_calls(_text(data["message"]))))
    return call


def _text(message: dict[str, Any]) -> str:
    return "".join(part["text"] for part in message["parts"] if part["type"] == "text")
