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

    data = event.data
    match event.kind:
        case "run.created" if "fork" in data:
            text = f"fork of {data['fork'][0]} at event {data['fork'][1]}"
        case "run.created" if "arguments" in data:
            text = invocation(data["name"], data["arguments"])
        case "run.created" | "model.finished":
            text = _message(data["message"])
        case "message":
            text = f"({data['reason']}) {_message(data['message'])}"
        case "run.started":
            text = ", ".join(data["models"])
        case "value" if is_sightings(event.step):
            text = f"versions of files that the model has seen: {len(data['value'])}"
        case "run.completed" | "step.finished" | "value":
            text = json.dumps(data.get("output", data.get("result", data.get("value"))), ensure_ascii=False)
        case "epoch":
            text = f"tools: {', '.join(tool['name'] for tool in data['tools']) or 'none'}"
            text = data.get("change") or text
        case "pruning" | "compaction" | "clipping":
            text = change_made_by(event)
        case "note" if data["name"] == "rebuild":
            text = "context rebuilt ({trigger}): {why}".format(**data["value"])
        case "note":
            text = data["name"]
        case "window":
            text = f"{data['tokens']:,} tokens: {data['reason']}"
        case "model.started":
            text = f"request {model_call_number(event.step)}"
        case "model.failed":
            text = f"{data['model']}: {data['error']}"
        case "gate.decided":
            text = f"{data['then']} ({data['reason']})"
        case "pause.decided":
            text = "{choice}, by {by}. {note}".format(**data["decision"])
        case "tool.started" | "step.started":
            text = invocation(data["name"], data["arguments"])
        case "tool.finished":
            text = f"error: {data['text']}" if data.get("is_error") else data["text"]
        case "step.failed":
            text = "{type}: {message}".format(**data["error"])
        case "reopen":
            text = f"to be tried again: {', '.join(data['reopens'] or data['undone'])}"
        case "child.started" | "child.finished":
            text = f"{data.get('name') or data['status']}, run {data['run']}"
        case _:
            text = data.get("reason") or data.get("text", "")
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


def _message(data: dict[str, Any]) -> str:
    message = Message.from_data(data)
    return " ".join([message.text, *(invocation(call.name, call.arguments) for call in message.calls)])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
