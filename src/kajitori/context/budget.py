"""This module keeps one run's context within its budget, by the mildest means that will do: prune, compact, clip.

Each decision is an event. The projection carries it out, now and whenever the journal is read again.
Since each breaks a provider's prompt cache, the module also finds where that cache can pay, and says what broke it.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kajitori.context.engine import ContextEngine
from kajitori.context.parts import READ_RESULT, Part
from kajitori.context.projection import OWN_PIN, Projection
from kajitori.context.recorder import Recorder, billed
from kajitori.context.summariser import Ask, summarise, without_a_model
from kajitori.context.summary import Summary, markdown, verbatim
from kajitori.core.errors import KajitoriError, ModelError, UsageError
from kajitori.core.model import Epoch, Model, Profile
from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens, first_difference, shorten
from kajitori.journal.log import Log

if TYPE_CHECKING:
    from kajitori.events import ClippingData, CompactionData

DEFAULT_WINDOW = 128_000
_ASK_WINDOW_ABOVE = 1_500  # no model's is smaller, and asking may load a price list
_LEAST_WINDOW = 4_000
_MOST_RESERVED = 32_000
_LEAST_SUMMARY_TOKENS, _MOST_SUMMARY_TOKENS = 300, 2_000
# Shares of the room.
_ROOMY = 0.7  # a pruning that gets below this makes a compaction needless
_TAIL = 0.3
_SUMMARY = 0.15
_LARGEST_INPUT, _CLIPPED_INPUT = 0.75, 0.6  # of the room that there would be without it
_LEAST_CHARACTERS = 100
_LOOKBACK_BLOCKS = 16  # Anthropic looks for an earlier entry only within 20 blocks of a breakpoint
_LEAST_PRUNED = 500
_COLD_SECONDS = 3_600


class ContextBudget:
    """A context budget decides when to prune, compact or clip.

    `ask` makes each request for a summary within the run's budget, and ends the run if it may spend no more.
    """

    def __init__(
        self, engine: ContextEngine, projection: Projection, log: Log, models: Sequence[Model], ask: Ask
    ) -> None:
        self.engine, self.projection, self.log, self.models = engine, projection, log, models
        self.profile = models[0].profile if models else Profile()
        self._ask = ask
        self._has_warned = self._asked_early = False

    @property
    def window(self) -> int:
        return self.projection.window or self.engine.window or self.profile.window or DEFAULT_WINDOW

    @property
    def budget(self) -> int:
        """Returns the most that a request may hold. The rest of the window is for the reply."""
        window, asked = self.window, self.projection.epoch.settings.max_output_tokens
        return window - (min(asked, window // 2) if asked else min(window // 4, _MOST_RESERVED))

    def room(self, share: float = 1.0) -> int:
        """Returns a share of what the budget leaves beside instructions, tools and pins, in estimated tokens."""
        return max(0, int(self._free() * share))

    async def fit(self, recorder: Recorder, steps_left: Callable[[], int] | None = None) -> None:
        projection = self.projection
        await self._learn_window(recorder)
        if projection.gauge.shortfall:
            self._meet_truncation(recorder, *projection.gauge.shortfall)
        kept, spare = projection.prunable()
        if projection.tokens <= self.budget:
            if reason := _reason_to_prune(projection, self.profile, spare, steps_left):
                self._prune(recorder, kept, spare, reason)
            return
        reason = "the context was over its budget"
        self._clip_a_large_input(recorder)
        if spare:
            self._prune(recorder, kept, spare, reason)
        if projection.tokens > self.budget - self.room(1 - _ROOMY):
            await self.compact(recorder, _TAIL, "pruning was not enough" if spare else reason)
        await self._force(recorder)

    async def shrink(self, recorder: Recorder, error: ModelError) -> bool:
        """Shrinks a request that the provider says is too long. Returns False if nothing can be done about it."""
        projection, before = self.projection, self.projection.epoch_number
        # If it names a window that we thought we were within, then it counts more tokens than we do.
        window = min(error.window or self.window, max(_LEAST_WINDOW, projection.tokens))
        self._asked_early = False
        self._set_window(recorder, window, "the provider refused a longer request")
        self._clip_a_large_input(recorder)
        reason = "the provider said that the request was too long"
        if not await self.compact(recorder, _TAIL / 2, reason) and projection.epoch_number == before:
            await self.compact(recorder, 0, reason)
        await self._force(recorder)
        return projection.epoch_number != before

    async def compact(
        self, recorder: Recorder, tail: float, reason: str, *, needs_model: bool = False
    ) -> bool:
        """Summarises all but a `tail` share of the room, and the last exchange. Returns False if nothing is left to."""
        projection = self.projection
        keep_last, room = 0, min(self.room(tail), projection.part_tokens // 2)
        for part in reversed(projection.parts if tail else ()):
            if (room := room - part.tokens) < 0 and keep_last:
                break
            keep_last += 1
        parts = projection.parts[: projection.cut_for(keep_last)]
        # A summary alone is written again only where it has itself become too large.
        is_over = not tail and projection.tokens > self.budget
        if all(part.pin or (part.kind == "summary" and not is_over) for part in parts):
            return False
        going = [part for part in parts if not part.pin]
        said = self.own_words(recorder, going)
        digest: Any = await self.digest(recorder, parts, needs_model=needs_model)
        summary = markdown(Summary(**digest["fields"]), said, inside_tags=True)
        summary += "\n\n" + prompt(__file__, "originals", tool=READ_RESULT)
        data: CompactionData = {"summary": summary.strip(), "keep_last": keep_last, "reason": reason}
        data.update(digest | {"messages": len(going), "said": said})
        await self.log.commit("compaction", recorder.key, data)
        return True

    def own_words(self, recorder: Recorder, going: Sequence[Part]) -> list[str]:
        """Returns what is kept verbatim of what the user said in these parts, and in those summarised before."""
        texts = [*self.projection.summary.get("said", ()), *(words for part in going for words in part.said)]
        said, lost = verbatim(texts, self.room(_SUMMARY))
        if lost:
            recorder.notice(
                f"{lost} of the user's sentences that read like rules no longer fit in the context."
            )
        return said

    async def digest(self, recorder: Recorder, parts: Sequence[Part], *, needs_model: bool) -> dict[str, Any]:
        """Returns the summary of `parts` as `fields`, and what it cost."""
        projection, earlier = self.projection, self.projection.summary
        models = self.engine.models or self.models
        await self._learn_window(recorder)
        tokens = min(
            _MOST_SUMMARY_TOKENS, max(self.room(_SUMMARY), min(_LEAST_SUMMARY_TOKENS, self.room(0.4)))
        )
        await projection.recover()
        recorder.progress("Summarising", 0, 1, "items")
        window = await window_of(models[0]) if self.engine.models else self.window
        made = await summarise(
            projection, parts, models, recorder, window=window, tokens=tokens, ask=self._ask
        )
        if made:
            summary, reply = made
            return {"fields": summary.model_dump(), "model": reply.model, "usage": billed(reply.usage)}
        if needs_model:
            raise KajitoriError(
                f"No usable summary could be had, so nothing was changed. {recorder.last_error}"
            )
        recorder.notice("No usable summary could be had, so earlier messages are only left searchable.")
        previous = Summary(**earlier["fields"]) if "fields" in earlier else None
        if previous and estimate_tokens(markdown(previous, ())) > self.room(0.5):
            previous = None  # the room has shrunk since
        return {"fields": without_a_model(previous, parts).model_dump()}

    def _free(self) -> int:
        projection = self.projection
        fixed = projection.instruction_tokens + projection.tool_tokens + projection.pinned_tokens
        return projection.gauge.allowance(self.budget) - fixed

    async def _learn_window(self, recorder: Recorder) -> None:
        projection = self.projection
        is_known = self.engine.window or self.profile.window or (projection.window and not self._asked_early)
        if not is_known and projection.estimate > _ASK_WINDOW_ABOVE:
            # Ollama tells its true window only once the model is loaded.
            self._asked_early = not projection.sent_at
            if (window := await window_of(self.models[0])) != projection.window:
                self._set_window(recorder, window, "the model's")

    def _prune(self, recorder: Recorder, kept: int, spare: int, reason: str) -> None:
        self.log.append("pruning", recorder.key, {"keep_last": kept, "tokens": spare, "reason": reason})

    def _clip_a_large_input(self, recorder: Recorder) -> None:
        """Clips an input only if it leaves too little room to work in."""
        inputs = [part for part in self.projection.parts if part.pin.startswith(OWN_PIN)]
        space = self._free() + (total := sum(part.tokens for part in inputs))
        if total > space * _LARGEST_INPUT and space > 0:
            for part in inputs:
                if self._clip(recorder, part, int(part.tokens * space * _CLIPPED_INPUT / total)):
                    recorder.notice(
                        "The input is too large for the model, which sees its ends and can read the rest."
                    )

    async def _force(self, recorder: Recorder) -> None:
        """Cuts the largest messages if even the last exchange is too large, and failing that summarises it too."""
        projection = self.projection
        loose = [part for part in projection.parts if not part.pin and part.kind != "summary"]
        for part in sorted(loose, key=lambda part: -part.tokens):
            if (excess := projection.tokens - self.budget) > 0:
                self._clip(recorder, part, part.tokens - excess - self.room(1 - _ROOMY))
        if projection.tokens > self.budget:
            await self.compact(recorder, 0, "the last exchange alone was over the budget")
        if projection.tokens > self.budget:
            raise KajitoriError(
                f"The instructions, tools and pinned messages take about {projection.tokens:,} tokens, and the "
                f"model's window of {self.window:,} leaves room for {self.budget:,}. Shorten them, or use "
                "a model with a larger window."
            )

    def _clip(self, recorder: Recorder, part: Part, tokens: int) -> bool:
        if data := _clipping(self.projection, part, tokens):
            self.log.append("clipping", recorder.key, data)
        return data is not None

    def _set_window(self, recorder: Recorder, tokens: int, reason: str) -> None:
        self.log.append("window", recorder.key, {"tokens": tokens, "reason": reason})

    def _meet_truncation(self, recorder: Recorder, sent: int, reported: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            recorder.notice(
                f"About {sent:,} tokens were sent and the server counted {reported:,}, so it may be cutting the "
                "prompt. Raise its context length, or state it with ContextEngine(window=...)."
            )
        if self.projection.gauge.is_stalled and reported < self.window:
            self._set_window(recorder, reported, "the server counted no more of a longer request")


async def window_of(model: Model) -> int:
    served = getattr(model, "served_window", None)
    return int(model.profile.window or (served and await served()) or DEFAULT_WINDOW)


def _clipping(projection: Projection, part: Part, tokens: int) -> ClippingData | None:
    """Returns the event that brings a part down to `tokens` by cutting its middle out, or None if it cannot shrink."""
    rules = verbatim(part.said, max(0, tokens) // 4)[0]
    characters = max(part.tokens * 4, _LEAST_CHARACTERS)
    while True:
        shown = part.clipped(characters).text
        lost = [rule for rule in rules if rule not in shown]
        size = replace(part, message=part.clipped(characters, lost)).tokens
        if size <= tokens or characters == _LEAST_CHARACTERS:
            break
        characters = max(
            _LEAST_CHARACTERS, min(characters * 9 // 10, characters * max(0, tokens) * 2 // size)
        )
    if size >= part.tokens:
        return None
    from_end = next(n for n, other in enumerate(reversed(projection.parts), 1) if other is part)
    reason = f"{part.handle} was too large for the window"
    return {
        "from_end": from_end,
        "characters": characters,
        "rules": lost,
        "tokens": part.tokens - size,
        "reason": reason,
    }


def trimming(projection: Projection, upto: str, room: int) -> dict[str, Any]:
    """Returns the data of a compaction that leaves out the turns up to `upto`, with no model.

    Only the user's rules are kept of them, as far as they fit in `room`.
    """
    turns = projection.earlier_turns
    if upto not in turns:
        raise UsageError(f"Run {upto} is no earlier turn of this thread.")
    covered, parts = set(turns[: turns.index(upto) + 1]), projection.parts
    cut = max((at for at, part in enumerate(parts, 1) if part.run in covered and not part.pin), default=0)
    going = [part for part in parts[:cut] if not part.pin]
    said = [*projection.summary.get("said", ()), *(words for part in going for words in part.said)]
    rules = verbatim(said, room, whole=False)[0]
    text = "\n\n".join(filter(None, [markdown(None, rules), prompt(__file__, "originals", tool=READ_RESULT)]))
    data = {"summary": text, "keep_last": len(parts) - cut, "messages": len(going), "upto": upto}
    return {**data, "said": rules} if going else data


def cache_points(projection: Projection, profile: Profile) -> list[int]:
    """Returns the prefixes that outlast this request: the instructions, what pruning is done with, and the whole."""
    fixed = projection.instruction_tokens + projection.tool_tokens
    sizes = {
        0: fixed,
        projection.settled: fixed + projection.settled_tokens,
        len(projection.parts): projection.estimate,
    }
    # A log outlasts every epoch, and has the instructions before it.
    if projection.parts and projection.parts[0].kind == "log":
        logs = list(itertools.takewhile(lambda part: part.kind == "log", projection.parts))
        del sizes[0]
        sizes[len(logs)] = fixed + sum(part.tokens for part in logs)
    new = projection.parts[projection.sent :] if projection.sent else ()
    if sum([len(part.message.parts) for part in new]) > _LOOKBACK_BLOCKS:
        sizes[projection.sent] = projection.estimate - sum(part.tokens for part in new)
    return sorted([point for point, size in sizes.items() if size >= profile.cache_minimum])


def _reason_to_prune(
    projection: Projection, profile: Profile, spare: int, steps_left: Callable[[], int] | None
) -> str | None:
    """Returns why to prune now, if it is time.

    Nobody knows how long a run will last, so this is rent or buy: pay once the rent has come to the price.
    """
    if spare < _LEAST_PRUNED:
        return None
    if not projection.sent:
        return "the cache was lost anyway"
    if time.time() - projection.sent_at > _COLD_SECONDS:
        return "the cache had expired" if profile.cache_read else None
    rewritten = projection.part_tokens - projection.settled_tokens - spare
    price = rewritten * (profile.cache_write - profile.cache_read)
    is_due = projection.carried * profile.cache_read >= price and profile.cache_read > 0
    if is_due and (steps_left is None or spare * profile.cache_read * steps_left() > price):
        return "carrying them had cost as much as writing the cache again"
    return None


def describe_change(before: Epoch, after: Epoch) -> str:
    changes = []
    if before.instructions != after.instructions:
        lines = itertools.zip_longest(
            before.instructions.split("\n"), after.instructions.split("\n"), fillvalue=""
        )
        old, new = next((pair for pair in lines if pair[0] != pair[1]), ("", ""))
        start = max(0, first_difference(old, new) - 30)
        changes.append(
            f"the instructions changed from {shorten(old[start:], 60)!r} to {shorten(new[start:], 60)!r}"
        )
    old_tools, new_tools = ({tool.name: tool for tool in epoch.tools} for epoch in (before, after))
    for verb, names in (
        ("added", [name for name in new_tools if name not in old_tools]),
        ("removed", [name for name in old_tools if name not in new_tools]),
        ("changed", [name for name, tool in new_tools.items() if old_tools.get(name, tool) != tool]),
    ):
        if names:
            changes.append(f"tools were {verb}: {shorten(', '.join(names), 120)}")
    return "; ".join(changes)
