"""What a model refuses or insists on: what its name gives away, and what its error messages teach.

No table of models stays true for long, so names settle only what is well known. The rest is learnt from
the first refusal, which costs one unbilled request.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from kajitori.models.providers import WireName
from kajitori.models.wire.recipe import Quirk, Recipe


def assume(wire: WireName, name: str, model: str, dialect: str) -> Recipe:
    family = family_of(model)
    quirks = set(_of_claude(family) if wire == "anthropic" else _of_others(wire, family, dialect))
    return Recipe(wire, name, model, dialect, frozenset(quirks))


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


def remedies(recipe: Recipe, complaint: str) -> Iterator[Recipe]:
    """Recipes that might answer a provider's complaint. Only one that changes the body is worth sending."""
    complaint = " ".join(complaint.lower().split())
    if match := re.search(_OUTPUT_LIMIT, complaint):
        yield replace(recipe, output_limit=int(next(filter(None, match.groups()))))
    for pattern, changes in _LESSONS:
        for change in changes if re.search(pattern, complaint) else ():
            quirk: Quirk = change.lstrip("-")  # type: ignore[assignment]
            quirks = recipe.quirks - {quirk} if change[0] == "-" else recipe.quirks | {quirk}
            if quirks != recipe.quirks:
                yield replace(recipe, quirks=quirks)
