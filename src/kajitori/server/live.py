"""What is known of a run that works in this process, and that the journal does not have."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kajitori.core.events import STATUS_AFTER, Event

if TYPE_CHECKING:
    from kajitori.events import ProgressData


@dataclass(slots=True, eq=False)
class Draft:
    """One try of a model call, as far as it has come. It follows the event `after`."""

    step: str
    after: int
    deltas: list[tuple[str, str]] = field(default_factory=list)  # each with its kind and text


class Live:
    """Keeps one copy for all streams, which take what they lack: a slow one makes nothing pile up.

    Each mapping is by the id of the run or of one of its sub-agents.
    """

    def __init__(self) -> None:
        self.seqs: dict[str, int] = {}
        self.drafts: dict[str, Draft] = {}
        self.progress: ProgressData | None = None
        self.news = asyncio.Event()  # set at the next change, and then replaced

    def hear(self, event: Event) -> None:
        run = event.run_id
        if event.seq:
            self.seqs[run] = event.seq
        if event.kind in ("model.started", "reset"):
            self.drafts[run] = Draft(event.step, self.seqs.get(run, 0))
        elif event.kind in ("text.delta", "reasoning.delta"):
            draft = self.drafts.setdefault(run, Draft(event.step, self.seqs.get(run, 0)))
            draft.deltas.append((event.kind, event.data["text"]))
        elif event.kind == "model.finished" or event.kind in STATUS_AFTER:
            self.drafts.pop(run, None)
        self.progress = event.data if event.kind == "progress" else None
        self.wake()

    def wake(self) -> None:
        news, self.news = self.news, asyncio.Event()
        news.set()


async def wait(news: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await news.wait()
