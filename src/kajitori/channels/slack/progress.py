"""This module posts one message that says what a run is doing, and edits it as the run goes."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from kajitori.channels.slack.api import SlackError, log
from kajitori.channels.slack.ledger import Place
from kajitori.channels.slack.messages import pack, plain
from kajitori.channels.slack.outbox import Outbox
from kajitori.core.events import Event
from kajitori.core.text import shorten
from kajitori.durable.keys import is_memory_step
from kajitori.language import Words

SECONDS_BETWEEN_EDITS = 1.5  # Slack allows an app about 50 edits a minute


class Progress:
    """Progress names tools and steps, and never shows arguments or words that the guards have yet to see."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._next_edit = asyncio.Lock()  # shared, because so is Slack's allowance

    @contextlib.asynccontextmanager
    async def shown(self, run: str, place: Place, words: Words) -> AsyncIterator[Callable[[Event], None]]:
        changed, doing, steps = asyncio.Event(), "", 0

        def hear(event: Event) -> None:
            nonlocal doing, steps
            if event.kind == "notice":  # most are for whoever runs the agent, and some name files
                log.info("run %s: %s", run, event.data["text"])
            if is_memory_step(event.step):
                return
            if event.kind in ("tool.started", "step.started", "child.started"):
                doing, steps = shorten(event.data["name"], 80), steps + 1
                changed.set()

        async def edit(ts: str) -> None:
            while await changed.wait():
                async with self._next_edit:
                    await asyncio.sleep(SECONDS_BETWEEN_EDITS)
                changed.clear()
                (line,) = pack([plain(words("step", number=steps, name=doing), "italic")])
                try:
                    await self._outbox.update(place.channel, ts, line, tries=2)
                except SlackError as error:
                    log.info("The progress of run %s was not shown. %s", run, error)

        editing = None
        try:
            (line,) = pack([plain(words("working"), "italic")])
            # One try: the run should not wait until it is known what became of this.
            editing = asyncio.create_task(
                edit(await self._outbox.try_post(f"{run} progress", run, place, line))
            )
        except SlackError as error:
            log.info("The progress of run %s was not shown. %s", run, error)
        try:
            yield hear
        finally:
            if editing:
                editing.cancel()

    async def remove(self, run: str) -> None:
        """The answer is a new message: an edit notifies nobody, and cannot forbid unfurling."""
        await self._outbox.delete(f"{run} progress")
