"""This module asks a model to summarise parts of a context, and refuses a summary that is no good."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from html import escape

from kajitori.context.parts import Part
from kajitori.context.projection import Projection
from kajitori.context.recorder import Recorder
from kajitori.context.summary import Summary, markdown
from kajitori.core.errors import ModelError, ToolError
from kajitori.core.messages import Message, Text, ToolCall, ToolResult
from kajitori.core.model import Epoch, Model, ModelSettings, Reply, Request, ToolSpec
from kajitori.core.prompts import prompt
from kajitori.core.text import dump, estimate_tokens, fitting
from kajitori.tools.define import CompactSchema, validated

TOOL = "write_notes"
TRIES = 2
_MOST_WORDS = 500
_LEAST_PER_LINE = 12
_ECHO_WORDS = 5

Ask = Callable[[Sequence[Model], Request, Recorder], Awaitable[Reply]]


async def summarise(
    projection: Projection,
    parts: Sequence[Part],
    models: Sequence[Model],
    listener: Recorder,
    *,
    window: int,
    tokens: int,
    ask: Ask,
) -> tuple[Summary, Reply] | None:
    """Returns a summary of `tokens` with the reply that held it, or None if no acceptable one could be had.

    Every try that fails goes to the listener.
    """
    profile = models[0].profile
    spec = ToolSpec(
        TOOL, prompt(__file__, "summary tool"), Summary.model_json_schema(schema_generator=CompactSchema)
    )
    # Of what a slow model may write, the words are to take a small part: it overshoots, and JSON takes its share.
    words = min(tokens // 4, _MOST_WORDS, profile.write_tokens * 2 // 15 if profile.write_tokens else tokens)
    instructions = prompt(__file__, "summariser", tool=TOOL, words=words)
    epoch = Epoch(instructions, (spec,), ModelSettings(max_output_tokens=profile.write_tokens))
    room, complaint = min(window // 2, profile.read_tokens), ""
    for _ in range(TRIES):
        text = prompt(__file__, "transcript", transcript=transcript(projection, parts, room)) + complaint
        try:
            reply = await ask(models, Request(epoch, [Message("user", (Text(text),))], "required"), listener)
        except ModelError as error:
            if error.fault != "too_long":
                return None
            room = min(room, estimate_tokens(text), error.window or room) // 2
            continue
        try:
            return _accepted(reply.message, instructions, tokens), reply
        except ToolError as problem:
            listener.failed(
                reply.model, ModelError(f"The summary was refused: {problem}", usage=reply.usage), None
            )
            complaint = "\n\n" + prompt(__file__, "bad summary", problem=problem, tool=TOOL)
    return None


def without_a_model(earlier: Summary | None, parts: Sequence[Part]) -> Summary:
    """Returns what code alone can say: the last good summary stands, with a word on what it does not cover."""
    counts = Counter(call.name for part in parts for call in part.message.calls)
    calls = ", ".join(f"{name} ({count})" for name, count in counts.most_common(10)) or "none"
    gap = prompt(__file__, "no summary", calls=calls)
    summary = earlier or Summary(goal="", facts=[], decisions=[], failed=[], open_items=[], files=[])
    open_items = [item for item in summary.open_items if not item.startswith(gap.partition(".")[0])]
    return summary.model_copy(update={"open_items": [*open_items, gap]})


def transcript(projection: Projection, parts: Sequence[Part], tokens: int) -> str:
    """Returns the originals, each cut to an equal share of `tokens`. An earlier summary is given whole."""
    earlier = "".join(part.message.text + "\n" for part in parts if part.kind == "summary")
    earlier = earlier[: fitting(earlier, tokens // 2)]
    lines = [line for part in parts if part.kind != "summary" for line in _lines(projection, part)]
    tokens -= estimate_tokens(earlier)
    if (surplus := len(lines) - max(2, tokens // (_LEAST_PER_LINE + 6))) > 0:
        start = (len(lines) - surplus) // 4
        lines[start : start + surplus] = [("…", f"{surplus} entries are left out")]
    share, left = tokens, tokens - 6 * len(lines)
    for count, size in zip(
        range(len(lines), 0, -1), sorted(estimate_tokens(text) for _, text in lines), strict=True
    ):
        if size * count > left:
            share = max(_LEAST_PER_LINE, left // count)
            break
        left -= size
    return earlier + "\n".join(f"{who}: {_ends(text, share)}" for who, text in lines)


def _lines(projection: Projection, part: Part) -> list[tuple[str, str]]:
    text = projection.texts.get(part.handle, "") if part.kind != "results" else ""
    lines = [({"input": "user", "reply": "agent"}.get(part.kind, "note"), text)] if text else []
    for piece in part.message.parts:
        if isinstance(piece, ToolCall):
            lines.append(("call", f"{piece.name} {dump(projection.calls[piece.id].arguments).decode()}"))
        elif isinstance(piece, ToolResult):
            lines.append(("error" if piece.is_error else "result", projection.results[piece.call_id]))
    return lines


def _ends(text: str, tokens: int) -> str:
    if (size := fitting(text, tokens)) < len(text):
        text = f"{text[: size * 2 // 3]} … {text[len(text) - size // 3 :]}"
    return re.sub("</?transcript>", lambda tag: escape(tag[0]), text).replace("\n", "\n ")


def _accepted(message: Message, instructions: str, tokens: int) -> Summary:
    if message.calls:
        summary = validated(Summary.model_validate_json, message.calls[0].arguments, "They are invalid")
    else:
        try:
            summary = Summary.model_validate_json(re.sub(r"^```\w*|```$", "", message.text.strip()))
        except ValueError:
            raise ToolError("They came as plain text.") from None
    _, *others = summary.sections().values()
    if not any(map(str.isalnum, summary.goal)) or not any(item.strip() for items in others for item in items):
        raise ToolError("They are empty.")
    written = markdown(summary, ())
    own_words = " ".join(
        [instructions, prompt(__file__, "summary tool"), prompt(__file__, "transcript", transcript="")]
    )
    if _runs_of_words(written) & _runs_of_words(own_words):
        raise ToolError("They are about these instructions, not about the transcript.")
    if estimate_tokens(written) > tokens:
        raise ToolError("They are too long.")
    return summary


def _runs_of_words(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"[a-z']+", text.lower())  # the instructions are English
    return {tuple(words[start : start + _ECHO_WORDS]) for start in range(len(words) - _ECHO_WORDS + 1)}
