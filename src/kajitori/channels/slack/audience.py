"""Whether a channel may hear a run's answer, or the run has remembered something that was said elsewhere."""

from __future__ import annotations

from kajitori.channels.slack.ledger import Ledger, Turn
from kajitori.core.errors import RunNotFound
from kajitori.core.events import purpose_of
from kajitori.journal.journal import current_journal

_MEMORIES = ("recall", "working memory")


def opening_key(turn: Turn) -> str:
    """Of the post with which the turn's thread moved from a channel to a DM."""
    return f"{turn.user} {turn.thread} opening"


async def is_for_the_channel(ledger: Ledger, turn: Turn) -> bool:
    """False if the run knows of what the asker said in a DM, in another channel or outside Slack."""
    if not await _is_public(ledger, turn):
        return False
    for run in await _remembered(turn.run):
        source = await ledger.turn(run) if run else None
        if source is None or source.channel != turn.channel:
            return False
        # A turn that is still open may yet be answered in a DM.
        is_undecided = source.thread != turn.thread and await ledger.is_open(source.run)
        if is_undecided or not await _is_public(ledger, source):
            return False
    return True


async def _is_public(ledger: Ledger, turn: Turn) -> bool:
    """Whether all of its thread has been said in the channel."""
    turns = await ledger.turns_of(turn.user, turn.thread)
    return not (any(each.place.is_direct for each in turns) or await ledger.post(opening_key(turn)))


async def _remembered(run_id: str) -> set[str | None]:
    """The other runs whose words memory showed to this one or its sub-agents. None stands for no run's."""
    journal, found = current_journal(), set[str | None]()
    try:
        runs = [run_id, *(row.id for row in await journal.descendants(run_id))]
    except RunNotFound:  # it has yet to start
        return found
    for run in runs:
        for event in await journal.events(run):
            if event.kind == "message" and purpose_of(event.data) in _MEMORIES:
                found.update(event.data.get("derived_from") or [None])
    return found.difference(runs)
