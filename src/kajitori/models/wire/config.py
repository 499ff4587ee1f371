"""This module holds all that decides the bytes of a request apart from the request itself, and learns a model's quirks.

No table of models stays true for long, so names settle only what is well known. The rest is learnt from
the first refusal, which costs one unbilled request.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

from kajitori.core.errors import UsageError
from kajitori.core.messages import Image, Message, Reasoning
from kajitori.core.model import Effort, ModelSettings
from kajitori.models.providers import WireName

# Journals rebuild old requests from recipes. A change to the bytes that any recipe gives needs a new number.
VERSION = 1

Quirk = Literal[
    "no_temperature",
    "reasons",  # takes a temperature only with reasoning off
    "no_effort",
    "no_effort_none",
    "no_effort_minimal",
    "no_effort_with_tools",
    "no_required",
    "no_tool_choice",
    "no_stream_options",
    "no_summary",
    "no_include",
    "no_reasoning_back",
    "bad_signature",  # one conversation's reasoning, not the model's trait
    "max_completion_tokens",
    "thinking_budget",
    "phases",
    "plain_schemas",
    "needs_signature",
    "needs_reasoning_content",
    "short_ids",
    "no_user_after_tool",
    "no_breakpoints",
    "no_cache_key",
]
_EFFORTS: tuple[Effort, ...] = get_args(Effort)


@dataclass(frozen=True)
class WireConfig:
    """A config is how requests to one model are written.

    `name` is our model string and `model` the provider's own. `dialect` names the kind of server.
    """

    wire: WireName
    name: str
    model: str
    dialect: str
    quirks: frozenset[Quirk] = frozenset()
    output_limit: int | None = None

    @cached_property
    def data(self) -> dict[str, Any]:
        data: dict[str, Any] = {"wire": self.wire, "version": VERSION, "name": self.name, "model": self.model}
        data |= {"dialect": self.dialect, "quirks": sorted(self.quirks), "output_limit": self.output_limit}
        return {name: value for name, value in data.items() if value}

    @cached_property
    def key(self) -> str:
        """Returns the key for the `encoded` caches: a string, which remembers its hash, as each message needs it."""
        return repr(self.data)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> WireConfig:
        if data.get("version") != VERSION or data.get("wire") not in get_args(WireName):
            raise UsageError(
                f"This request was written by renderer {data.get('wire')} {data.get('version')}, "
                "which this version of kajitori does not have. Upgrade kajitori to show it."
            )
        quirks = frozenset(data.get("quirks", ()))
        return cls(
            data["wire"], data["name"], data["model"], data["dialect"], quirks, data.get("output_limit")
        )

    def own_reasoning(self, message: Message) -> Iterator[Reasoning]:
        return (part for part in message.parts if isinstance(part, Reasoning) and self.returns(part))

    def returns(self, part: Reasoning) -> bool:
        """Tells whether this reasoning goes back: only to the model that made it, and only if that takes it."""
        if part.origin != self.name or not isinstance(part.data, dict) or "no_reasoning_back" in self.quirks:
            return False
        return not (part.signed and "bad_signature" in self.quirks)

    def fit(self, settings: ModelSettings, notes: list[str]) -> ModelSettings:
        """Returns the nearest settings that the model accepts. Each change adds a line to `notes`."""
        effort, temperature = settings.reasoning_effort, settings.temperature
        limit = settings.max_output_tokens
        if effort and "no_effort" in self.quirks:
            notes.append("takes no reasoning_effort, so it was left out")
            effort = None
        elif effort and f"no_effort_{effort}" in self.quirks:
            effort = next(
                e for e in _EFFORTS[_EFFORTS.index(effort) :] if f"no_effort_{e}" not in self.quirks
            )
            notes.append(f"has no reasoning_effort {settings.reasoning_effort!r}, so {effort!r} was sent")
        if temperature is not None:
            temperature = float(temperature)
            if "no_temperature" in self.quirks or ("reasons" in self.quirks and effort != "none"):
                notes.append("takes no temperature, so it was left out")
                temperature = None
        if limit and self.output_limit and limit > self.output_limit:
            notes.append(
                f"writes {self.output_limit} tokens at most, so max_output_tokens was lowered to that"
            )
            limit = self.output_limit
        return replace(settings, temperature=temperature, max_output_tokens=limit, reasoning_effort=effort)


def call_id(given: str, allowed: re.Pattern[str], length: int = 24) -> str:
    """Returns an id that the provider allows. Any other maps to the same one for a call and for its result."""
    if allowed.fullmatch(given):
        return given
    return hashlib.sha256(given.encode("utf-8", "surrogatepass")).hexdigest()[:length]


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def assume(wire: WireName, name: str, model: str, dialect: str) -> WireConfig:
    family = family_of(model)
    quirks = set(_of_claude(family) if wire == "anthropic" else _of_others(wire, family, dialect))
    return WireConfig(wire, name, model, dialect, frozenset(quirks))


def family_of(model: str) -> str:
    return model.lower().rpartition("/")[2].removeprefix("ft:")


def claude_version(family: str) -> tuple[int, int] | None:
    return version_of(r"claude-(?:[a-z]+-)?", family)


def version_of(pattern: str, family: str) -> tuple[int, int] | None:
    match = re.search(rf"{pattern}(\d)(?:[-.](\d{{1,2}})(?!\d))?", family)
    return (int(match[1]), int(match[2] or 0)) if match else None


def _of_claude(family: str) -> Iterator[Quirk]:
    yield "no_effort_minimal"
    version = claude_version(family) or (0, 0)
    if version < (4, 6):  # other makers' servers imitate the older form, too
        yield "thinking_budget"
    if version >= (4, 7):
        yield "no_temperature"
    if version >= (5, 1):
        yield "no_required"


def _of_others(wire: WireName, family: str, dialect: str) -> Iterator[Quirk]:
    gpt = version_of("^gpt-", family)
    reasons = bool(re.match(r"o\d", family) or (gpt and gpt >= (5, 0)))
    if reasons:
        yield "reasons"
    elif gpt:
        yield "no_effort"
    if wire == "responses":
        if gpt and gpt >= (5, 4):
            yield "phases"
        return
    if dialect == "openrouter":  # it translates for the provider behind it, but passes schemas through
        if "gemini" in family:
            yield "plain_schemas"
        return
    if reasons or dialect in ("openai", "azure"):
        yield "max_completion_tokens"
    if dialect == "google" or "gemini" in family:
        yield from ("plain_schemas", "needs_signature")
    if dialect == "ollama":  # it drops `$ref` in silence, and with it the whole of a nested type
        yield "plain_schemas"
    if dialect == "deepseek":
        yield "needs_reasoning_content"
    if dialect == "mistral":
        yield from ("short_ids", "no_user_after_tool")


_NO = (
    r"(?:unsupported|not support|n't support|unrecognized|unknown|not permitted|not allowed|deprecated"
    r"|not compatible|incompatible|may not|may only|only 1|cannot)"
)


def _refuses(subject: str) -> str:
    return rf"^(?=.*(?:{subject}))(?=.*{_NO})"


# A pattern, and the quirks that may answer it, mildest first. A leading minus takes one away.
_LESSONS: tuple[tuple[str, tuple[str, ...]], ...] = (
    (r"prompt_cache_key", ("no_cache_key",)),
    (r"cache_control", ("no_breakpoints",)),
    (r"missing a .?thought_signature", ("needs_signature",)),
    (
        r"reasoning_content.{0,60}(?:passed back|is missing)|missing .?reasoning_content",
        ("needs_reasoning_content",),
    ),
    (
        r"(?:invalid|corrupted).{0,20}signature|signature.{0,20}(?:invalid|not valid)"
        r"|encrypted content.{0,400}could not be|required following item|item with id .rs_",
        ("bad_signature",),
    ),
    (r"tool call id.{0,100}length of 9", ("short_ids",)),
    (r"role .user. after role .tool.", ("no_user_after_tool",)),
    (r"function tools with reasoning_effort", ("no_effort_with_tools",)),
    (r"use .max_completion_tokens. instead", ("max_completion_tokens",)),
    (_refuses("max_completion_tokens"), ("-max_completion_tokens",)),
    (_refuses("temperature"), ("no_temperature",)),
    (
        _refuses(r"tool.choice|forced tool") + r"|no endpoints.{0,60}tool_choice",
        ("no_required", "no_tool_choice"),
    ),
    (r"stream_options|include_usage", ("no_stream_options",)),
    (r"reasoning.summar", ("no_summary",)),
    (_refuses("encrypted.content"), ("no_include",)),
    (_refuses(r"\.phase"), ("-phases",)),
    (
        r"thinking.type.disabled|between_tools|reasoning is mandatory|only works in thinking mode",
        ("no_effort_none",),
    ),
    (_refuses("thinking.type.enabled"), ("-thinking_budget",)),
    (_refuses("adaptive"), ("thinking_budget",)),
    (_refuses(r"messages.{0,80}reasoning"), ("no_reasoning_back",)),
    (r"(?:value:?|support|effort) ['\"]none['\"]", ("no_effort_none",)),
    (r"(?:value:?|support|effort) ['\"]minimal['\"]|level minimal", ("no_effort_minimal",)),
    (_refuses(r"effort|thinking|['\"`]reasoning['\"`]"), ("no_effort",)),
    (r"unknown name.{0,200}function_declarations", ("plain_schemas",)),
)
_OUTPUT_LIMIT = (
    r"max_tokens: \d+ > (\d+)|at most (\d+) completion tokens|range of max_tokens is \[1, (\d+)\]"
    r"|max_(?:completion_)?tokens.? must be less than or equal to .?(\d+)"
)


def remedies(config: WireConfig, complaint: str) -> Iterator[WireConfig]:
    """Yields configs that might answer a provider's complaint. Only one that changes the body is worth sending."""
    complaint = " ".join(complaint.lower().split())
    if match := re.search(_OUTPUT_LIMIT, complaint):
        yield replace(config, output_limit=int(next(filter(None, match.groups()))))
    for pattern, changes in _LESSONS:
        for change in changes if re.search(pattern, complaint) else ():
            quirk: Quirk = change.lstrip("-")  # type: ignore[assignment]
            quirks = config.quirks - {quirk} if change[0] == "-" else config.quirks | {quirk}
            if quirks != config.quirks:
                yield replace(config, quirks=quirks)
