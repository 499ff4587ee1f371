"""This module puts events, usage and endings into the words that the terminal shows."""

from __future__ import annotations

import json
import shlex
from datetime import datetime
from typing import TYPE_CHECKING, Any

from kajitori.core.events import Event, Pause
from kajitori.core.messages import Message
from kajitori.core.text import shorten
from kajitori.core.usage import LIMITS, Usage
from kajitori.durable.keys import is_sightings, model_call_number

if TYPE_CHECKING:
    from kajitori.events import MessageJson
    from kajitori.runtime.run import Run


EXIT_CODES = {"completed": 0, "paused": 3, "stopped": 4}
_LINE = 110


def cost(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    return f"${usd:.6f}" if 0 < usd < 0.0001 else f"${usd:.4f}" if usd else "$0"


def spending(usage: Usage) -> str:
    cached = f" ({usage.cache_read_tokens:,} cached)" if usage.cache_read_tokens else ""
    return (
        f"{counted(usage.steps, 'step')}, {counted(usage.tool_calls, 'tool call')}, "
        f"{usage.input_tokens:,} tokens in{cached} and {usage.output_tokens:,} out, "
        f"cost {cost(usage.usd)}, {usage.seconds:.1f} s"
    )


def invocation(name: str, arguments: dict[str, Any]) -> str:
    values = ((key, json.dumps(value, ensure_ascii=False)) for key, value in arguments.items())
    return f"{name}({', '.join(value if key.isdigit() else f'{key}={value}' for key, value in values)})"


def describe(event: Event) -> str:
    from kajitori.context.explanation import change_made_by

    match event.kind:
        case "run.created" if "fork" in event.data:
            text = f"fork of {event.data['fork'][0]} at event {event.data['fork'][1]}"
        case "run.created" if "arguments" in event.data:
            text = invocation(event.data["name"], event.data["arguments"])
        case "run.created" | "model.finished":
            text = _message(event.data["message"])
        case "message":
            text = f"({event.data['reason']}) {_message(event.data['message'])}"
        case "run.started":
            text = ", ".join(event.data["models"])
        case "value" if is_sightings(event.step):
            text = f"versions of files that the model has seen: {len(event.data['value'])}"
        case "run.completed" | "step.finished" | "value":
            text = json.dumps(
                event.data.get("output", event.data.get("result", event.data.get("value"))),
                ensure_ascii=False,
            )
        case "epoch":
            text = f"tools: {', '.join(tool['name'] for tool in event.data['tools']) or 'none'}"
            text = event.data.get("change") or text
        case "pruning" | "compaction" | "clipping":
            text = change_made_by(event)
        case "note" if event.data["name"] == "rebuild":
            text = "context rebuilt ({trigger}): {why}".format(**event.data["value"])
        case "note":
            text = event.data["name"]
        case "window":
            text = f"{event.data['tokens']:,} tokens: {event.data['reason']}"
        case "model.started":
            text = f"request {model_call_number(event.step)}"
        case "model.failed":
            text = f"{event.data['model']}: {event.data['error']}"
        case "gate.decided":
            text = f"{event.data['then']} ({event.data['reason']})"
        case "pause.decided":
            text = "{choice}, by {by}. {note}".format(**event.data["decision"])
        case "tool.started" | "step.started":
            text = invocation(event.data["name"], event.data["arguments"])
        case "tool.finished":
            text = f"error: {event.data['text']}" if event.data.get("is_error") else event.data["text"]
        case "step.failed":
            text = "{type}: {message}".format(**event.data["error"])
        case "reopen":
            text = f"to be tried again: {', '.join(event.data['reopens'])}"
        case "child.started" | "child.finished":
            text = f"{event.data.get('name') or event.data.get('status')}, run {event.data['run']}"
        case _:
            text = event.data.get("reason") or event.data.get("text", "")
    return shorten(text, _LINE)


def advice(run: Run[Any], cause: str = "") -> list[str]:
    """Returns why the run has no output, and what can be done about it."""
    resume = f"kajitori runs resume {shlex.quote(run.id)}"
    lines = [] if run.status == "paused" or not run.reason else [run.reason]
    for pause in run.pauses:
        lines += question(pause)
        if run.status != "cancelled":
            which = f" --pause {pause.id}" if len(run.pauses) > 1 else ""
            lines += [
                f"  {resume} {'--answer TEXT' if choice == 'answer' else choice}{which}"
                for choice in pause.choices
                if choice != "edit"
            ]
            lines += [f"  kajitori approvals approve {pause.id} --set NAME=VALUE"] if pause.editable else []
    if run.status in ("stopped", "failed", "queued") and not run.pauses:
        is_limit = cause in LIMITS
        lines.append(f"To go on: {resume}" + (f" --max-{cause.replace('_', '-')} MORE" if is_limit else ""))
    return lines


def question(pause: Pause) -> list[str]:
    """Words a pause's question. The arguments are shown whole: they are what a person approves."""
    lines = [pause.reason]
    if pause.kind == "sleep":
        return [f"{pause.reason} Resume it then, or wake it now."]
    if pause.kind not in ("hold", "input"):
        lines += [f"  {line}" for line in _laid_out(pause.name, pause.arguments)]
    if new := pause.replacement:
        lines += [
            "The code now asks for:",
            *(f"  {line}" for line in _laid_out(new["name"], new["arguments"])),
        ]
    if pause.expires_at:
        deadline = f"{datetime.fromisoformat(pause.expires_at).astimezone():%Y-%m-%d %H:%M:%S %Z}"
        lines.append(f"It {'expired' if pause.has_expired else 'expires'} at {deadline}.")
    return lines


def _laid_out(name: str, arguments: dict[str, Any]) -> list[str]:
    """Returns a call on one line or, if it carries several lines of text as a mail does, laid out to be read.

    Each line of such a text has a mark before it, so that it cannot pass for another argument.
    """
    if not any(isinstance(value, str) and "\n" in value for value in arguments.values()):
        return [invocation(name, arguments)]
    lines = [name]
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if "\n" in text:
            lines += [f"{key}:", *(f"| {line}" for line in text.splitlines())]
        else:
            lines.append(f"{key}: {text}")
    return lines


def _message(data: MessageJson) -> str:
    message = Message.from_data(data)
    return " ".join([message.text, *(invocation(call.name, call.arguments) for call in message.calls)])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
