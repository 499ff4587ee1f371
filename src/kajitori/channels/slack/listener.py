"""This module handles Slack's messages, clicks and forms. Each handler acknowledges by returning at once."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import cast

from kajitori.channels.slack import forms
from kajitori.channels.slack.api import Api, Json, log
from kajitori.channels.slack.cards import ACTION, Card, verdict_of
from kajitori.channels.slack.inputs import attached, text_of
from kajitori.channels.slack.ledger import Ledger, Place, Turn
from kajitori.channels.slack.outbox import Outbox
from kajitori.channels.slack.replies import card_of, decision_on, words_for
from kajitori.channels.slack.scheduler import Scheduler
from kajitori.channels.slack.setup import AccessList
from kajitori.core.errors import Blocked, RunNotFound, UsageError
from kajitori.core.events import Choice, Decision
from kajitori.defaults import current_runtime
from kajitori.language import Language, Words, language_of, system_language

MAX_MESSAGE_CHARACTERS = 12_000
MESSAGES_PER_MINUTE = 20
CLICKS_PER_MINUTE = 60
MAX_UNANSWERED = 10
_WRITTEN_BY_A_PERSON = (None, "file_share", "thread_broadcast", "me_message")


class MinuteLimit:
    """This class keeps a sliding limit for each key."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._recent: deque[tuple[float, str]] = deque()

    def allows(self, key: str) -> bool:
        now = time.monotonic()
        while self._recent and self._recent[0][0] < now - 60:
            self._recent.popleft()
        if sum(each == key for _, each in self._recent) >= self._limit:
            return False
        self._recent.append((now, key))
        return True


@dataclass
class Listener:
    api: Api
    ledger: Ledger
    outbox: Outbox
    scheduler: Scheduler
    access: AccessList
    team: str
    bot: str
    language: Language | None
    _messages: MinuteLimit = field(default_factory=lambda: MinuteLimit(MESSAGES_PER_MINUTE))
    _clicks: MinuteLimit = field(default_factory=lambda: MinuteLimit(CLICKS_PER_MINUTE))
    _refusals: MinuteLimit = field(default_factory=lambda: MinuteLimit(1))

    async def on_message(self, body: Json) -> None:
        """The turn is in the ledger before Slack hears back, so a crash cannot lose it."""
        if self._is_for_us(body["event"]):
            async with self.scheduler.intake:
                await self._take_in(body)

    async def _take_in(self, body: Json) -> None:
        event = body["event"]
        turn = await self._turn(event)
        if await self.ledger.turn(turn.run):  # a retry, an edit, or the same post as another kind of event
            return
        if refusal := self._refusal(event, bool(body.get("is_ext_shared_channel"))):
            if self._refusals.allows(f"{turn.member} {refusal}"):
                log.info("A message of %s was refused: %s", turn.member, refusal.replace("_", " "))
                text = words_for(turn)(refusal, limit=MAX_MESSAGE_CHARACTERS)
                self.scheduler.spawn(
                    self.outbox.post_ephemeral(Place(turn.channel, event.get("thread_ts")), turn.member, text)
                )
        elif await self.ledger.add(turn):
            await self.scheduler.answer(turn, event)

    def on_click(self, body: Json) -> None:
        if self._clicks.allows(body["user"]["id"]):
            self.scheduler.spawn(self._clicked(body))

    async def on_form(self, body: Json) -> dict[str, str]:
        """Takes a form, and returns what is wrong with it, by field."""
        member, view = body["user"]["id"], body["view"]
        try:
            turn, card = await self._waiting(view["private_metadata"], member)
            decision = forms.decision_from(card, view["state"])
        except forms.Invalid as invalid:
            return invalid.problems
        except _NotAccepted as refused:
            return {next(iter(view["state"]["values"])): refused.plain}
        self.scheduler.spawn(self._decide(turn, card, decision, member, None))
        return {}

    def _is_for_us(self, event: Json) -> bool:
        if event.get("bot_id") or event.get("subtype") not in _WRITTEN_BY_A_PERSON:
            return False
        if event.get("user") in (None, self.bot, "USLACKBOT"):
            return False
        is_called = event["type"] == "app_mention" or f"<@{self.bot}>" in (event.get("text") or "")
        return is_called or event.get("channel_type") == "im"

    async def _turn(self, event: Json) -> Turn:
        member, channel, ts, root = event["user"], event["channel"], event["ts"], event.get("thread_ts")
        is_direct, text = Place(channel).is_direct, text_of(event, self.bot)
        thread_ts = root if is_direct else root or ts
        user, thread = f"slack:{member}", ":".join(filter(None, ["slack", channel, thread_ts]))
        # In a DM, a reply under a question or an answer continues the thread that those belong to.
        above = None
        if root and is_direct:
            above = await self.ledger.turn(self._run_id(channel, root))
            above = above or await self.ledger.turn_that_posted(channel, root)
        if above and above.member == member and above.thread:
            user, thread = above.user, above.thread
        written = language_of(text) if any(map(str.isalpha, text)) else system_language()
        run = self._run_id(channel, ts)
        return Turn(run, member, user, thread, self.language or written, channel, thread_ts, ts)

    def _run_id(self, channel: str, ts: str) -> str:
        return f"slack-{channel}-{ts}-{self.bot}"

    def _refusal(self, event: Json, is_shared: bool) -> str | None:
        member, text = event["user"], text_of(event, self.bot)
        if not self.access.may_talk(event, self.team, is_shared):
            return "not_allowed"
        if len(text) > MAX_MESSAGE_CHARACTERS:
            return "too_long"
        if not (text or event.get("thread_ts") or attached(event)):
            return "no_files" if event.get("files") else "empty"
        unanswered = self.scheduler.unanswered(member)
        return "too_fast" if unanswered >= MAX_UNANSWERED or not self._messages.allows(member) else None

    async def _clicked(self, body: Json) -> None:
        member, action = body["user"]["id"], body["actions"][0]
        choice = cast(Choice, action["action_id"].removeprefix(ACTION))
        place = Place(body["channel"]["id"], body.get("message", {}).get("thread_ts"))
        try:
            turn, card = await self._waiting(action["value"], member)
        except _NotAccepted as refused:
            return await self.outbox.post_ephemeral(place, member, refused.mrkdwn)
        if choice not in card.pause.choices or not (card.is_whole or choice == "reject"):
            return None
        if choice not in ("edit", "answer"):
            return await self._decide(turn, card, Decision(choice, card.pause.id), member, place)
        form = forms.form_for(card)
        if not 0 < len(form["blocks"]) <= forms.MAX_FIELDS:
            return await self.outbox.post_ephemeral(place, member, card.words("not_editable"))
        await self.api.call("views.open", tries=1, trigger_id=body["trigger_id"], view=form)
        return None

    async def _waiting(self, reference: str, member: str) -> tuple[Turn, Card]:
        """Returns the card that a button or a form belongs to, if this member may still answer it."""
        run, _, pause = reference.partition(" ")
        turn, card = await self.ledger.turn(run), None
        words = words_for(turn) if turn else Words(__file__, self.language or system_language())
        if turn and member not in self.access.deciders(turn.member):
            log.info("%s may not decide for run %s", member, run)
            raise _NotAccepted(words("may_not_decide"))
        with contextlib.suppress(RunNotFound):
            card = await card_of(turn, pause) if turn else None
        if turn is None or card is None:
            raise _NotAccepted(words("withdrawn"))
        if decision := await decision_on(card.pause):
            raise _NotAccepted(words("too_late"), verdict_of(decision, words))
        return turn, card

    async def _decide(
        self, turn: Turn, card: Card, decision: Decision, member: str, place: Place | None
    ) -> None:
        """`place` is where the member clicked. A form does not say."""
        async with self.scheduler.before_advancing(turn):
            try:
                is_first = await current_runtime().decide(turn.run, replace(decision, by=f"slack:{member}"))
            except UsageError:  # it has expired, or the run has gone on without it
                is_first = False
            except Blocked as refusal:  # the card still waits
                await self.outbox.post_ephemeral(
                    place or await self.outbox.direct(member), member, str(refusal)
                )
                return
        if not is_first:
            verdict = verdict_of(await decision_on(card.pause), card.words)
            place = place or await self.outbox.direct(member)
            await self.outbox.post_ephemeral(place, member, f"{card.words('too_late')} {verdict}")


class _NotAccepted(Exception):
    def __init__(self, plain: str, more: str = "") -> None:
        self.plain, self.mrkdwn = plain, f"{plain} {more}".strip()
