"""Keeps one run's context within its budget, by the mildest means that will do: prune, compact, clip.

Each decision is an event. The projection carries it out, now and whenever the journal is read again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kajitori.context.caching import reason_to_prune
from kajitori.context.engine import ContextEngine
from kajitori.context.parts import READ_RESULT, Part
from kajitori.context.projection import OWN_PIN, Projection
from kajitori.context.recorder import Recorder, billed
from kajitori.context.summariser import summarise, without_a_model
from kajitori.context.summary import Summary, markdown, verbatim
from kajitori.core.errors import KajitoriError, ModelError
from kajitori.core.model import Model, Profile
from kajitori.core.prompts import prompt
from kajitori.journal.log import Log

DEFAULT_WINDOW = 128_000
_ASK_WINDOW_ABOVE = 1_500  # no model's is smaller, and asking may load a price list
_LEAST_WINDOW = 4_000
_MOST_RESERVED = 32_000
_MOST_SUMMARY_TOKENS = 2_000
_LEAST_CHARACTERS = 100
# Shares of the room for messages.
_ROOMY = 0.7  # a pruning that gets below this makes a compaction needless
_TAIL = 0.3
_SUMMARY = 0.15


class Fitter:
    def __init__(
        self, engine: ContextEngine, projection: Projection, log: Log, models: Sequence[Model]
    ) -> None:
        self.engine, self.projection, self.log, self.models = engine, projection, log, models
        self.profile = models[0].profile if models else Profile()
        self._has_warned = self._asked_early = False

    @property
    def window(self) -> int:
        return self.projection.window or self.engine.window or self.profile.window or DEFAULT_WINDOW

    @property
    def budget(self) -> int:
        """The most that a request may hold. The rest of the window is for the reply."""
        window, asked = self.window, self.projection.epoch.settings.max_output_tokens
        return window - (min(asked, window // 2) if asked else min(window // 4, _MOST_RESERVED))

    async def fit(self, recorder: Recorder, steps_left: float = math.inf) -> None:
        projection = self.projection
        is_known = self.engine.window or self.profile.window or (projection.window and not self._asked_early)
        if not is_known and projection.estimate > _ASK_WINDOW_ABOVE:
            self._asked_early = (
                not projection.sent_at
            )  # Ollama tells its true window only once the model is loaded
            if (window := await window_of(self.models[0])) != projection.window:
                self._set_window(recorder, window, "the model's")
        if projection.gauge.shortfall and not self._has_warned:
            self._warn_of_truncation(recorder, *projection.gauge.shortfall)
        if self.engine.prune:
            kept, spare = projection.prunable()
            if projection.tokens > self.budget and spare:
                self._prune(recorder, kept, spare, "the context was over its budget")
                if projection.tokens > self.budget - self._room(1 - _ROOMY):
                    await self.compact(recorder, _TAIL, "pruning was not enough")
            elif reason := reason_to_prune(projection, self.profile, spare, steps_left):
                self._prune(recorder, kept, spare, reason)
        if projection.tokens > self.budget:
            await self.compact(recorder, _TAIL, "the context was over its budget")
            self._clip(recorder)

    async def shrink(self, recorder: Recorder, error: ModelError) -> bool:
        """The provider says that the request is too long. False if nothing can be done about it."""
        projection, before = self.projection, self.projection.epoch_number
        # If it names a window that we thought we were within, then it counts more tokens than we do.
        window = min(error.window or self.window, max(_LEAST_WINDOW, projection.tokens))
        self._asked_early = False
        self._set_window(recorder, window, "the provider refused a longer request")
        await self.compact(recorder, _TAIL / 2, "the provider said that the request was too long")
        self._clip(recorder)
        return projection.epoch_number != before

    async def compact(
        self, recorder: Recorder, tail: float, reason: str, *, needs_model: bool = False
    ) -> bool:
        """Summarise all but a `tail` share of the room, and the last exchange. False if there is nothing to."""
        projection = self.projection
        keep_last, room = 0, min(self._room(tail), projection.part_tokens // 2)
        for part in reversed(projection.parts if tail else ()):
            if (room := room - part.tokens) < 0 and keep_last:
                break
            keep_last += 1
        parts = projection.parts[: projection.cut_for(keep_last)]
        if all(part.pin or part.kind == "summary" for part in parts):
            return False
        data = await self.digest(
            recorder, parts, [part for part in parts if not part.pin], needs_model=needs_model
        )
        summary = markdown(Summary(**data["fields"]), data["said"], inside_tags=True)
        summary += "\n\n" + prompt(__file__, "originals", tool=READ_RESULT)
        facts = {"keep_last": keep_last, "reason": reason, "messages": sum(not part.pin for part in parts)}
        await self.log.commit("compaction", recorder.key, {"summary": summary.strip(), **facts, **data})
        return True

    async def digest(
        self, recorder: Recorder, parts: Sequence[Part], going: Sequence[Part], *, needs_model: bool
    ) -> dict[str, Any]:
        """The summary of `parts` as `fields`, what the user `said` in those that are `going`, and the cost."""
        projection, earlier = self.projection, self.projection.summary
        models = self.engine.models or self.models
        tokens = min(_MOST_SUMMARY_TOKENS, self._room(_SUMMARY))
        texts = [projection.texts[part.handle] for part in going if part.kind == "input"]
        said, lost = verbatim([*earlier.get("said", ()), *texts], self._room(_SUMMARY))
        if lost:
            recorder.notice(
                f"{lost} of the user's sentences that read like rules no longer fit in the context."
            )
        recorder.progress("Summarising", 0, 1, "items")
        window = await window_of(models[0]) if self.engine.models else self.window
        made = await summarise(projection, parts, models, recorder, window=window, tokens=tokens)
        if made:
            cost = {"model": made.reply.model, "usage": billed(made.reply.usage)}
            return {"fields": made.summary.model_dump(), "said": said, **cost}
        if needs_model:
            raise KajitoriError(
                f"No usable summary could be had, so nothing was changed. {recorder.last_error}"
            )
        recorder.notice("No usable summary could be had, so earlier messages are only left searchable.")
        previous = Summary(**earlier["fields"]) if "fields" in earlier else None
        return {"fields": without_a_model(previous, going).model_dump(), "said": said}

    def _room(self, share: float) -> int:
        """A share of what the budget leaves for messages, in estimated tokens."""
        projection = self.projection
        fixed = projection.instruction_tokens + projection.tool_tokens
        return max(0, int((projection.gauge.allowance(self.budget) - fixed) * share))

    def _prune(self, recorder: Recorder, kept: int, spare: int, reason: str) -> None:
        self.log.append("pruning", recorder.key, {"keep_last": kept, "tokens": spare, "reason": reason})

    def _clip(self, recorder: Recorder) -> None:
        """The last resort, for a message that is too large by itself: cut the middle out of the largest."""
        projection = self.projection
        done: set[int] = set()
        while (excess := projection.tokens - self.budget) > 0:
            # The model's and the tools' words go before the user's, and a capability's pin is never touched.
            movable = [
                p for p in projection.parts if id(p) not in done and (not p.pin or p.pin.startswith(OWN_PIN))
            ]
            if not movable:
                raise KajitoriError(
                    f"The instructions, tools and pinned messages take about {projection.tokens:,} tokens, and the "
                    f"model's window of {self.window:,} leaves room for {self.budget:,}. Shorten them, or use "
                    "a model with a larger window."
                )
            floor = self._room(0.1)
            part = max(
                movable, key=lambda p: (p.tokens > floor and not p.pin and p.kind != "summary", p.tokens)
            )
            done.add(id(part))
            target = (
                part.tokens - projection.gauge.allowance(excess) - self._room(1 - _ROOMY)
            )  # room to work in
            characters = max(part.tokens * 4, _LEAST_CHARACTERS)
            while (
                size := _tokens_when_clipped(part, characters)
            ) > target and characters > _LEAST_CHARACTERS:
                characters = max(_LEAST_CHARACTERS, characters * 3 // 4)
            if size < part.tokens:
                from_end = next(n for n, other in enumerate(reversed(projection.parts), 1) if other is part)
                data = {"from_end": from_end, "characters": characters, "tokens": part.tokens - size}
                self.log.append(
                    "clipping",
                    recorder.key,
                    {**data, "reason": f"{part.handle} was too large for the window"},
                )
                if part.pin:
                    recorder.notice(
                        "The input is too large for the model, which sees its ends and can read the rest."
                    )

    def _set_window(self, recorder: Recorder, tokens: int, reason: str) -> None:
        self.log.append("window", recorder.key, {"tokens": tokens, "reason": reason})

    def _warn_of_truncation(self, recorder: Recorder, sent: int, reported: int) -> None:
        self._has_warned = True
        recorder.notice(
            f"About {sent:,} tokens were sent and the server counted {reported:,}, so it may be cutting the prompt. "
            "Raise its context length, or state it with ContextEngine(window=...)."
        )
        served = 1 << round(math.log2(reported))
        if served >= 2_048 and abs(reported - served) < served * 0.02:  # servers' limits are powers of two
            self._set_window(recorder, served, "the server cut a longer request")


async def window_of(model: Model) -> int:
    served = getattr(model, "served_window", None)
    return int(model.profile.window or (served and await served()) or DEFAULT_WINDOW)


def _tokens_when_clipped(part: Part, characters: int) -> int:
    return replace(part, message=part.clipped(characters)).tokens
