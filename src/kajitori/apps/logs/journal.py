"""This module reads kajitori's own runs as the same records: a thread, or a run that has none, is a session."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from kajitori import Event, runs
from kajitori.apps.logs.records import Boundary, Call, Chain, ParsedLog, Skipped, ToolUse
from kajitori.models import leaked_calls

if TYPE_CHECKING:
    from kajitori.events import MessageJson, RunCreatedData, UsageJson


def read(path: str | None) -> ParsedLog:
    log = ParsedLog()
    chains: dict[str, Chain] = {}
    for events in runs.scan(path, deleted=True):
        run_id, created = events[0].run_id, cast("RunCreatedData", events[0].data)
        try:
            chain = chains[run_id] = _chain(run_id, created, chains)
            _fill(chain, events, trigger="manual" if created["name"] == "compact" else "auto")
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            log.skipped.append(Skipped(f"{path or 'journal.db'}, run {run_id}", "unreadable"))
        else:
            log.chains.append(chain)
    return log


def _chain(run_id: str, created: RunCreatedData, chains: dict[str, Chain]) -> Chain:
    name = str(created["name"])
    if parent := chains.get(created.get("parent") or ""):
        return Chain(parent.project, parent.session, run_id, name)
    session = f"{created['user']}/{created['thread']}" if created.get("thread") else run_id
    return Chain(str(created.get("cwd") or name), session)


def _fill(chain: Chain, events: list[Event], trigger: str) -> None:
    """Adds a run's calls to its chain. `trigger` is that of its compactions: `agent.compact` has a run of its own."""
    replies: list[Call] = []
    # Tools and reminders go with the reply before them. Those that precede every reply go with the first.
    first = last = Call("", 0, "")
    for event in events:
        if "usage" in event.data:
            call = _call(event, event.data["usage"])
            chain.calls.append(call)
            if not call.is_aside:
                replies.append(last := call)
        if event.kind == "tool.finished" and not event.data.get("answer"):
            data = event.data
            characters = int(data.get("shown", len(data["text"])))
            last.tools += (ToolUse(str(data["name"]), characters, bool(data.get("is_error"))),)
        elif event.kind == "message" and event.data.get("purpose", event.data["reason"]) == "reminder":
            last.reminders += 1
            last.reminder_characters += len(_text(event.data["message"]))
        elif event.kind == "compaction" and ("summary" in event.data or "log" in event.data):
            chain.boundaries.append(Boundary(f"{event.run_id}:{event.seq}", event.time, trigger))
    if replies:
        replies[0].opens_turn = True
        replies[0].tools += first.tools
        replies[0].reminders += first.reminders
        replies[0].reminder_characters += first.reminder_characters


def _call(event: Event, usage: UsageJson) -> Call:
    """Makes a call's record. Our `input_tokens` includes what the cache read and wrote, and Claude Code's does not."""
    prompt, output = int(usage.get("input_tokens", 0)), int(usage.get("output_tokens", 0))
    read, written = int(usage.get("cache_read_tokens", 0)), int(usage.get("cache_write_tokens", 0))
    model = str(event.data.get("model") or f"({event.data.get('reason') or event.kind})")
    call = Call(f"{event.run_id}:{event.seq}", event.time, model, max(0, prompt - read - written), output)
    call.cache_write, call.cache_read, call.prompt = written, read, call.input + written + read
    call.usd = "unknown" if (usd := usage.get("usd", 0)) is None else float(usd)
    call.is_aside = event.kind != "model.finished"
    if event.kind == "model.finished" and "message" in event.data:
        call.leaked = tuple(dict.fromkeys(leaked_calls(_text(event.data["message"]))))
    return call


def _text(message: MessageJson) -> str:
    return "".join(part["text"] for part in message["parts"] if part["type"] == "text")
