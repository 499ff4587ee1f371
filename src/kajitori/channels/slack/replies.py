"""This module says in Slack how a run stands, to those who may hear it. Saying it again posts nothing."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from typing import Any

from kajitori.channels.slack.api import SlackError, log
from kajitori.channels.slack.cards import Card
from kajitori.channels.slack.ledger import Ledger, Place, Turn
from kajitori.channels.slack.markdown import paragraphs_of
from kajitori.channels.slack.messages import (
    MAX_CHARACTERS,
    MAX_MESSAGES,
    Paragraph,
    code,
    own_words,
    pack,
    plain,
)
from kajitori.channels.slack.outbox import Outbox
from kajitori.channels.slack.setup import AccessList
from kajitori.core.errors import RunNotFound
from kajitori.core.events import Decision, Event, Pause, purpose_of
from kajitori.core.text import shorten
from kajitori.core.usage import LIMITS
from kajitori.defaults import current_runtime
from kajitori.journal.journal import current_journal
from kajitori.language import Words
from kajitori.runtime.run import Run, shown_output

_MAX_WARNINGS = 5
_MEMORIES = ("recall", "working memory")


class Replies:
    def __init__(self, outbox: Outbox, ledger: Ledger, access: AccessList, private: bool) -> None:
        self._outbox, self._ledger, self._access, self._private = outbox, ledger, access, private

    async def place_for(self, turn: Turn) -> Place:
        """Returns where it was asked or, to keep the answer from the channel, a thread of the asker's DM."""
        if turn.place.is_direct or (not self._private and await _is_for_the_channel(self._ledger, turn)):
            return turn.place
        words, direct = words_for(turn), await self._outbox.direct(turn.member)
        opening = own_words(words("asked_in", channel=f"<#{turn.channel}>"))
        root = await self._outbox.post(_opening_key(turn), turn.run, direct, opening)
        try:
            await self._outbox.post(f"{turn.run} pointer", turn.run, turn.place, own_words(words("see_dm")))
        except SlackError as error:  # the answer itself can still go to the DM
            log.warning("Nothing could be posted in %s. %s", turn.channel, error)
        return Place(direct.channel, root)

    async def say(self, turn: Turn, what: str, paragraphs: Sequence[Paragraph]) -> None:
        messages = pack(paragraphs)
        if len(messages) > MAX_MESSAGES:
            messages[MAX_MESSAGES:] = pack([plain(words_for(turn)("cut", run=turn.run), "italic")])
        await self._outbox.post_all(f"{turn.run} {what}", turn.run, await self.place_for(turn), messages)

    async def report(self, turn: Turn, run: Run[Any], events: Sequence[Event]) -> None:
        words = words_for(turn)
        warnings = [each.data["text"] for each in events if each.kind == "notice" and "warning" in each.data]
        for number, warning in enumerate([*dict.fromkeys(warnings)][:_MAX_WARNINGS]):
            await self.say(turn, f"warning {number}", [plain(shorten(warning, 1_000), "italic")])
        if run.status == "paused":
            for pause in run.pauses:
                if not await current_journal().answered(pause.id):
                    await self._ask(turn, await Card.of(run.id, run.user, pause, words))
        elif run.status == "completed":
            await self.say(turn, "answer", await asyncio.to_thread(_answer, run, words))
        elif run.cause != "superseded":  # its card says so
            await self.say(turn, run.status, _ending(run, words))

    async def settle(self, turn: Turn, run: Run[Any]) -> None:
        """Takes the buttons off each card that no longer waits, wherever it was answered."""
        for post in await self._ledger.cards(turn.run):
            assert post.pause is not None
            card = await card_of(turn, post.pause)
            if card is None:
                continue
            decision = await decision_on(card.pause)
            may_wait = run.status in ("queued", "running") or post.pause in [each.id for each in run.pauses]
            if decision is None and may_wait and run.status != "cancelled":
                continue
            try:
                if ts := await self._outbox.ts_of(post):
                    await self._outbox.update(post.channel, ts, card.settled(decision))
                if decision and decision.arguments:
                    place = Place(post.channel, post.thread_ts)
                    await self._outbox.post_all(f"{post.key} changes", run.id, place, card.changes(decision))
            except SlackError as error:
                if error.is_passing:
                    raise
                log.warning("A card of run %s was not updated. %s", run.id, error)
            await self._ledger.settle(post.key)

    async def _ask(self, turn: Turn, card: Card) -> None:
        here, deciders = await self.place_for(turn), self._access.deciders(turn.member)
        # A channel is not shown the personal values behind placeholders.
        is_shown_here = turn.member in deciders if here.is_direct else not card.values
        key, messages = f"{turn.run} {card.pause.id}", card.asking()
        if is_shown_here:
            await self._outbox.post_all(key, turn.run, here, messages, card.pause.id)
        else:
            names = ", ".join(f"<@{member}>" for member in sorted(deciders)[:20])
            await self._outbox.post(key, turn.run, here, own_words(card.words("waits_for", who=names)))
        for member in sorted(deciders - {turn.member} if is_shown_here else deciders):
            whose = own_words(card.words("on_behalf", who=f"<@{turn.member}>"))
            try:
                direct = await self._outbox.direct(member)
                await self._outbox.post_all(
                    f"{key} {member}", turn.run, direct, [whose, *messages], card.pause.id
                )
            except SlackError as error:
                if error.is_passing:
                    raise
                log.warning("The approver %s was not reached. %s", member, error)


def words_for(turn: Turn) -> Words:
    return Words(__file__, turn.language)


async def card_of(turn: Turn, pause_id: str) -> Card | None:
    """Returns a pause's card, also if the pause is over."""
    for event in reversed(await current_journal().events(turn.run)):
        for pause in event.data.get("pauses", ()):
            if pause["id"] == pause_id:
                return await Card.of(turn.run, turn.user, Pause(**pause), words_for(turn))
    return None


async def decision_on(pause: Pause) -> Decision | None:
    """It is in the run's inbox until the run is resumed, and among its events from then on."""
    journal = current_journal()
    given = await current_runtime().waiting_decisions(pause.run_id)
    events = await journal.events(pause.run_id)
    recorded = [Decision(**event.data["decision"]) for event in events if event.kind == "pause.decided"]
    return next((decision for decision in (*recorded, *given) if decision.pause == pause.id), None)


def _answer(run: Run[Any], words: Words) -> list[Paragraph]:
    typed = shown_output(run)
    output = typed.to_markdown() if hasattr(typed, "to_markdown") else run.to_data()["output"]
    if output is None or (isinstance(output, str) and not output.strip()):
        return [plain(words("done"))]
    if not isinstance(output, str):
        return [code(json.dumps(output, ensure_ascii=False, indent=2)[: MAX_CHARACTERS + 1])]
    cut = [plain(words("cut", run=run.id), "italic")] if len(output) > MAX_CHARACTERS else []
    return [*paragraphs_of(output[:MAX_CHARACTERS]), *cut]


def _ending(run: Run[Any], words: Words) -> list[Paragraph]:
    """Leaves out the run's own reason: an error can quote a key, a path or someone's data."""
    phrase = f"limit_{run.cause}" if run.status == "stopped" and run.cause in LIMITS else run.status
    unknown = [
        plain(words("unknown", name=each.name)) for each in run.pauses if each.kind == "unknown_outcome"
    ]
    return [plain(words(phrase)), *unknown, plain(words("details", run=run.id), "italic")]


def _opening_key(turn: Turn) -> str:
    """Returns the key of the post with which the turn's thread moved from a channel to a DM."""
    return f"{turn.user} {turn.thread} opening"


async def _is_for_the_channel(ledger: Ledger, turn: Turn) -> bool:
    """Returns False if the run knows of what the asker said in a DM, in another channel or outside Slack."""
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
    """Says whether all of its thread has been said in the channel."""
    turns = await ledger.turns_of(turn.user, turn.thread)
    return not (any(each.place.is_direct for each in turns) or await ledger.post(_opening_key(turn)))


async def _remembered(run_id: str) -> set[str | None]:
    """Returns the other runs whose words memory showed to this one or its sub-agents. None stands for no run's."""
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
