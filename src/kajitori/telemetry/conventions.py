"""This module describes spans and events in the terms of OpenTelemetry's GenAI conventions. None of it is content."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kajitori.core.events import Event
from kajitori.core.usage import Usage
from kajitori.telemetry.spans import RUNS, Span

if TYPE_CHECKING:
    from kajitori.events import ModelFailedData, ModelFinishedData, RunFailedData

_PROVIDERS = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "google": "gcp.gemini",
    "azure": "azure.ai.openai",
}
_FINISH_REASONS = {"length": "length", "refusal": "content_filter"}
# Events that the release stored have these facts only in their sentences.
_STATUS = re.compile(r"\S{1,300} answered ([3-5][0-9][0-9])")
_EXCEPTION = re.compile(r"([A-Z][A-Za-z]{0,60}(?:Error|Exception|Group|Exit)): ")
_FALLBACK = re.compile(r"trying (?!again )(.+)")
_PLAIN_FIELDS = {
    "gate.decided": ("then", "pause"),
    "model.failed": ("model", "attempt", "then"),
    "compaction": ("messages", "keep_last"),
    "pruning": ("tokens", "keep_last"),
    "run.stopped": ("cause",),
}


def provider_and_model(name: str) -> tuple[str, str]:
    name = name.partition("?")[0]
    prefix, _, model = name.partition("/")
    if prefix == "local":
        return "local", model.replace("\\", "/").rpartition("/")[2] or name  # a folder may name its owner
    return (_PROVIDERS.get(prefix, prefix), model) if model else ("custom", name)


def title(span: Span) -> str:
    name = provider_and_model(span.name)[1] if span.operation == "chat" else span.name
    return f"{span.operation} {name}".strip()


def dimensions(span: Span) -> dict[str, Any]:
    """Returns the attributes that have few values, which are all that a metric gets."""
    found: dict[str, Any] = {"gen_ai.operation.name": span.operation}
    if span.operation == "step":
        found = {"kajitori.step.name": span.name}
    elif span.operation == "execute_tool":
        found["gen_ai.tool.name"] = span.name
    elif span.operation == "chat":
        found |= _model(span.name)
    else:
        found["gen_ai.agent.name"] = span.name
    if span.error:
        found["error.type"] = span.error
    return found


def attributes(span: Span) -> dict[str, Any]:
    began, ended = span.began.data, span.end_data
    found = dimensions(span) | {
        "gen_ai.conversation.id": span.thread and span.thread.id,
        "session.id": span.thread and span.thread.id,
        "kajitori.run.id": span.created.run_id,
        "kajitori.step": span.began.step or None,
        "kajitori.outcome": span.outcome,
    }
    if span.operation in RUNS:
        # Not under gen_ai.usage, where a backend that adds up a trace would count each call twice.
        found |= {
            f"kajitori.usage.{name}": amount for name, amount in spending(span.usage or Usage()).items()
        }
        found["kajitori.stop.cause"] = ended.get("cause") or None
        if span.operation == "invoke_workflow":
            found["gen_ai.workflow.name"] = span.name
        elif models := began.get("models"):
            # With no model, by which Langfuse would take the run for a model call.
            found["gen_ai.provider.name"] = provider_and_model(models[0])[0]
    elif span.operation == "chat":
        found |= _chat(span)
    else:
        found["kajitori.effect"] = (
            began.get("effect", "read") if span.began.kind.endswith("started") else None
        )
        if span.operation == "execute_tool":
            found |= {"gen_ai.tool.call.id": began.get("id"), "gen_ai.tool.type": "function"}
    return {name: value for name, value in found.items() if value is not None}


def facts(event: Event) -> dict[str, Any]:
    """Returns the fields of an event that cannot quote anybody."""
    data: Mapping[str, Any] = event.data  # whose keys come from a table
    found = {name: data[name] for name in _PLAIN_FIELDS.get(event.kind, ()) if data.get(name) is not None}
    if event.kind == "model.failed":
        found["error.type"] = model_error(event.data)
    elif event.kind == "pause.decided":
        found = {name: event.data["decision"][name] for name in ("choice", "pause")}
    elif event.kind == "run.paused":
        found = {
            "pauses": [each["id"] for each in event.data["pauses"]],
            "kinds": [each["kind"] for each in event.data["pauses"]],
        }
    return found


def model_error(failed: ModelFailedData) -> str:
    """Returns the provider's HTTP status, where there was one."""
    return str(failed.get("status", _stated(_STATUS, failed["error"])) or "ModelError")


def run_error(failed: RunFailedData) -> str:
    return failed.get("error_type", _stated(_EXCEPTION, failed["reason"])) or "RunFailed"


def fallback_of(failed: ModelFailedData) -> str:
    """Returns the other model that is asked next, or an empty string."""
    return failed.get("fallback", _stated(_FALLBACK, failed["then"] or ""))


def _stated(pattern: re.Pattern[str], sentence: str) -> str:
    return found[1] if (found := pattern.match(sentence)) else ""


def spending(usage: Usage) -> dict[str, Any]:
    """An unknown price is left out, and is never 0."""
    cost = {} if usage.usd is None else {"usd": usage.usd}
    return {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, **cost}


def finish_reason(reply: ModelFinishedData) -> str:
    has_calls = any(part["type"] == "call" for part in reply["message"]["parts"])
    return _FINISH_REASONS.get(reply.get("stop", ""), "tool_call" if has_calls else "stop")


def _model(name: str) -> dict[str, Any]:
    provider, model = provider_and_model(name)
    if not name:
        return {"gen_ai.provider.name": "unknown"}
    return {"gen_ai.provider.name": provider, "gen_ai.request.model": model}


def _chat(span: Span) -> dict[str, Any]:
    settings = span.epoch["settings"] if span.epoch else {}
    found: dict[str, Any] = {
        "gen_ai.request.temperature": float(settings["temperature"]) if "temperature" in settings else None,
        "gen_ai.request.max_tokens": settings.get("max_output_tokens"),
        "gen_ai.request.stream": span.began.data.get("stream"),
        "kajitori.purpose": span.began.kind if span.began.kind in ("compaction", "charge") else None,
    }
    if span.ended and span.ended.kind == "model.finished":
        found["gen_ai.response.model"] = provider_and_model(span.ended.data["model"])[1]
        found["gen_ai.response.finish_reasons"] = [finish_reason(span.ended.data)]
    if usage := span.usage:
        found |= {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
            "gen_ai.usage.cost": usage.usd,
        }
    return found
