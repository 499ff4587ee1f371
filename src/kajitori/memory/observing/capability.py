"""This module sets the observer to work between turns, and swaps its log for the messages that it covers."""

from __future__ import annotations

from typing import Any, cast

from kajitori.agent.context import AgentContext
from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import UsageError
from kajitori.core.labels import Label, joined
from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens
from kajitori.core.threads import in_thread
from kajitori.core.tools import Labelled
from kajitori.memory import showing
from kajitori.memory.observing import background
from kajitori.memory.observing import log as logs
from kajitori.memory.observing.observer import Observer
from kajitori.runtime.program import Models, to_models

OBSERVE_AT, REFLECT_AT = 30_000, 40_000
# Of the room in the window. A log that the reflector cannot shrink stops growing at the last.
_OBSERVE_SHARE, _REFLECT_SHARE, _MOST_SHARE = 0.35, 0.45, 0.7
_TAG = "observations"


class Observations(Capability):
    """This capability keeps a long thread short. It does nothing for a run that has no `thread`.

    Args:
        observe_at: The tokens of messages past which the observer turns them into observations.
        reflect_at: The tokens of observations past which the reflector condenses them.
        model: The model of both, if not the run's.
    """

    def __init__(
        self, *, observe_at: int | None = None, reflect_at: int | None = None, model: Models | None = None
    ) -> None:
        for name, value in (("observe_at", observe_at), ("reflect_at", reflect_at)):
            if value is not None and not (isinstance(value, int) and value > 0):
                raise UsageError(f"{name} is a whole number of tokens above zero; got {value!r}.")
        self._observe_at, self._reflect_at = observe_at, reflect_at
        self._models = [] if model is None else to_models(model)

    async def wait(self) -> None:
        """Waits until this process has no observer or reflector at work."""
        await in_thread(background.wait)

    async def before_run(self, ctx: RunContext) -> None:
        if thread := ctx.thread:
            await showing.once(ctx, _TAG, lambda: self._show(ctx, thread))

    async def after_run(self, ctx: RunContext, run: Any) -> None:
        if not ctx.thread or run.status != "completed":
            return
        models = self._models or ctx.models
        read, room = min(ctx.profile.read_tokens, models[0].profile.read_tokens), _room(ctx)
        observe_at = min(OBSERVE_AT, read, int(room * _OBSERVE_SHARE))
        reflect_at = min(REFLECT_AT, read * 5 // 4, int(room * _REFLECT_SHARE))
        observer = Observer(
            ctx.user, ctx.thread, models, self._observe_at or observe_at, self._reflect_at or reflect_at
        )
        background.start((ctx.user, ctx.thread), observer.work)

    async def _show(self, ctx: RunContext, thread: str) -> Label | None:
        log = await logs.read(ctx.user, thread)
        if len(log.unadopted) > 1:
            ctx.notice(
                f"The thread could not be observed. See why: kajitori runs show {log.unadopted[-2].run}"
            )
        turns = cast(AgentContext, ctx).projection.earlier_turns
        given = {message.text for message in ctx.messages}
        room, is_new = _room(ctx) * _MOST_SHARE, False
        for number, batch in enumerate(log.active):
            observations = batch.observations or []
            lines = "\n".join(map(str, observations))
            text = showing.tagged(_TAG, lines if number else prompt(showing.__file__, _TAG, lines=lines))
            if (room := room - estimate_tokens(text)) < 0 or batch.upto not in turns:
                break
            if is_new := is_new or text not in given:
                label = joined([each.label for each in observations])
                reason = f"the {batch.kind} has written {len(observations)} observations"
                ctx.trim(batch.upto, reason=reason, log=Labelled(text, label), replaces=not number)
        return None  # they were made from this thread, whose labels the run has


def _room(ctx: RunContext) -> int:
    """Returns the room in the window, with what the log has taken of it given back."""
    shown = (message.text for message in ctx.messages if message.role == "user")
    return ctx.room + sum(estimate_tokens(text) for text in shown if text.startswith(showing.opening(_TAG)))
