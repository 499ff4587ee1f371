"""This module takes a turn as far as it can go, from wherever the journal says that it stands.

A new message, a click and a restart all end in `advance`, which is safe to call again at any moment.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kajitori.agent.agent import Agent
from kajitori.agent.workflow import Workflow
from kajitori.channels.slack.api import Json, SlackError, log
from kajitori.channels.slack.inputs import InputReader
from kajitori.channels.slack.ledger import Ledger, Turn
from kajitori.channels.slack.messages import plain
from kajitori.channels.slack.progress import Progress
from kajitori.channels.slack.replies import Replies, words_for
from kajitori.channels.slack.setup import AccessList
from kajitori.core import errors
from kajitori.core.events import Decision
from kajitori.core.prompts import prompt
from kajitori.defaults import current_runtime
from kajitori.journal import following
from kajitori.journal.journal import current_journal
from kajitori.runtime.program import Program, ResumeOptions, RunInput, to_models
from kajitori.runtime.run import Run

RUNS_AT_ONCE = 16
_PAUSED = "status = 'paused' AND NOT EXISTS (SELECT 1 FROM runs AS later WHERE later.previous = runs.id)"


@dataclass
class TurnRunner:
    agent: Program[Any]
    programs: Mapping[str, Program[Any]]
    """Whatever may be resumed, by name."""
    options: ResumeOptions
    access: AccessList
    ledger: Ledger
    reader: InputReader
    replies: Replies
    progress: Progress
    _slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(RUNS_AT_ONCE))
    _asked: dict[str, tuple[int, Run[Any]]] = field(default_factory=dict)
    """Of each run whose cards are up, its last event and how it stood, which makes looking again cheap."""

    async def advance(self, turn: Turn, message: Json | None = None) -> None:
        """The turn stays open while it waits, and after a fault that time or a new token can mend."""
        try:
            if await self._still_waits(turn):
                return
            is_over = not await self._work(turn, message) or await self._report(turn)
            await self.progress.remove(turn.run)
        except Exception as error:
            is_mendable = isinstance(error, SlackError) and (error.is_passing or error.is_about_token)
            await self.ledger.set_open(turn.run, is_mendable or isinstance(error, errors.JournalError))
            raise
        if is_over:
            await self.ledger.set_open(turn.run, False)

    async def idle_runs(self) -> set[str]:
        """Returns the runs whose cards are up and to which nothing has happened since, found without a query each."""
        if not self._asked:
            return set()
        journal = current_journal()
        decided, last = await journal.decisions_waiting(), await journal.last_seqs(_PAUSED)
        return {
            run.id
            for seq, run in self._asked.values()
            if last.get(run.id) == seq
            and not any(each.has_expired or each.id in decided for each in run.pauses)
        }

    async def _still_waits(self, turn: Turn) -> bool:
        if (asked := self._asked.pop(turn.run, None)) is None:
            return False
        journal, (seq, run) = current_journal(), asked
        row = await journal.lookup(turn.run)
        if row is None or row.erased or await journal.last_seq(row) != seq:
            return False
        if await current_runtime().can_go_on(run) or await journal.later_turns(row):
            return False
        self._asked[turn.run] = asked
        return True

    async def _work(self, turn: Turn, message: Json | None) -> bool:
        """Starts or resumes the run, if it needs that. False if that was refused, which the asker is told."""
        try:
            if run := await self._load(turn):
                await self.replies.settle(turn, run)
                if await current_journal().in_fleet(run.id):
                    await self._follow(turn)
                elif not await current_journal().is_owned(run.id) and await current_runtime().can_go_on(run):
                    await self._resume(turn, run)
            elif message := message or await self.reader.recovered(turn):
                await self._start(turn, message)
        except errors.RunBusy:
            log.info("Run %s is at work in another process.", turn.run)
        except errors.RunFailed as failure:
            log.warning("%s", failure)
        except (SlackError, errors.JournalError):
            raise
        except errors.Blocked as refusal:
            await self.replies.say(turn, "refused", [plain(str(refusal))])
            return False
        except Exception as error:  # the agent's own hooks can raise anything, and the asker must still hear
            is_ours = isinstance(error, errors.KajitoriError)
            log.error("Run %s could not go on: %s", turn.run, error, exc_info=not is_ours)
            await self.replies.say(turn, "refused", [plain(words_for(turn)("not_started"))])
            return False
        return True

    async def _report(self, turn: Turn) -> bool:
        """Posts how the run stands, and says whether the turn is over."""
        journal = current_journal()
        try:
            events = await journal.events(turn.run)  # first, so that whatever comes later counts as news
        except errors.RunNotFound:
            return True
        if (run := await self._load(turn)) is None:
            return True
        if run.status in ("queued", "running"):  # in another process
            return False
        if await journal.in_fleet(run.id) and await journal.is_owned(run.id):  # woken, or between two workers
            return False
        await self.replies.settle(turn, run)
        await self.replies.report(turn, run, events)
        if is_waiting := run.status == "paused" and bool(run.pauses):
            self._asked[run.id] = events[-1].seq, run
        return not is_waiting

    async def _load(self, turn: Turn) -> Run[Any] | None:
        """A run that its thread has left behind cannot be resumed, so it comes without its pauses."""
        journal = current_journal()
        if (row := await journal.lookup(turn.run)) is None or row.erased:
            return None
        run = await current_runtime().get(row.id, self.programs.get(row.name))
        return replace(run, pauses=()) if run.status == "paused" and await journal.later_turns(row) else run

    async def _start(self, turn: Turn, message: Json) -> None:
        if await self._answers_a_question(turn, self.reader.text_of(message)):
            return
        # A workflow has no conversation, and a thread would only keep its earlier runs from going on.
        thread = turn.thread if isinstance(self.agent, Agent) else None
        place = await self.replies.place_for(turn)
        is_remote = current_runtime().goes_to_workers(self.agent, self.options)
        slot = contextlib.nullcontext() if is_remote else self._slots
        async with self.progress.shown(turn.run, place, words_for(turn)) as hear, slot:
            own = {"id": turn.run, "user": turn.user, "thread": thread, "on_event": hear}
            run_input = await self._run_input(turn, message)
            _log(await current_runtime().run(self.agent, run_input, **{**self.options, **own}))

    async def _run_input(self, turn: Turn, message: Json) -> RunInput:
        agent, text, given = self.agent, self.reader.text_of(message), self.options.get("model")
        if isinstance(agent, Workflow):
            try:
                return agent.input_from([agent.parse(text)], {})
            except errors.UsageError as error:  # it is about what the asker wrote
                raise errors.Blocked(str(error)) from None
        assert isinstance(agent, Agent)
        model = (to_models(given) if given else agent.models_for())[0]
        context = await self.reader.context_for(turn, message, model.profile.result_tokens)
        return agent.input_from([*context, text or prompt(__file__, "called")])

    async def _answers_a_question(self, turn: Turn, text: str) -> bool:
        """People type their answer under a question, button or no button."""
        if not text or turn.member not in self.access.deciders(turn.member):
            return False
        questions = [
            (other.run, pause)
            for other in await self.ledger.open_beside(turn)
            if other.run in self._asked
            for pause in self._asked[other.run][1].pauses
            if pause.kind == "input" and not pause.has_expired and await self._was_asked_before(other, turn)
        ]
        if len(questions) != 1:
            return False
        ((run, pause),) = questions
        # First, or a crash could make a new request of it as well.
        await self.ledger.set_open(turn.run, False)
        answer = Decision("answer", pause.id, result=text, by=f"slack:{turn.member}")
        return await current_runtime().decide(run, answer)

    async def _was_asked_before(self, asking: Turn, reply: Turn) -> bool:
        cards = await self.ledger.cards(asking.run)
        return any(float(card.ts or "inf") < float(reply.ts or 0) for card in cards)

    async def _follow(self, turn: Turn) -> None:
        """A run in the fleet is woken by its answer or its timer, and taken over by the workers themselves."""
        journal = current_journal()
        if await journal.is_owned(turn.run):
            heard, place = await following.heard_so_far(journal, turn.run), await self.replies.place_for(turn)
            async with self.progress.shown(turn.run, place, words_for(turn)) as hear:
                await following.follow(journal, turn.run, hear, heard)
            _log(await current_runtime().get(turn.run))

    async def _resume(self, turn: Turn, run: Run[Any]) -> None:
        if (program := self.programs.get(run.name)) is None:
            raise errors.UsageError(f"It is a run of {run.name!r}, which is not in also=.")
        # A run keeps the model, budget and settings that it started with. Only objects must be given again.
        model = self.options.get("model")
        if all(isinstance(each, str) for each in (model if isinstance(model, list) else [model])):
            model = None
        place, deps = await self.replies.place_for(turn), self.options.get("deps")
        async with self.progress.shown(turn.run, place, words_for(turn)) as hear, self._slots:
            _log(await current_runtime().resume(program, run.id, model=model, deps=deps, on_event=hear))


def _log(run: Run[Any]) -> None:
    cost = "unknown" if run.usage.usd is None else f"${run.usage.usd:.4f}"
    log.info("run %s for %s %s, cost %s", run.id, run.user, run.status, cost)
