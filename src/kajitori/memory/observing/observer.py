"""This module defines the observer and the reflector.

Each is a run of its own, and what it writes is checked before it is adopted.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel, Field

from kajitori.agent.agent import Agent
from kajitori.core.errors import NoOutput, RunFailed, RunNotFound
from kajitori.core.labels import Label, joined
from kajitori.core.model import Model
from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens, fitting, shorten
from kajitori.core.tools import Labelled
from kajitori.core.usage import Budget
from kajitori.journal import rows
from kajitori.journal.folds import EarlierTurns
from kajitori.journal.journal import Journal, current_journal
from kajitori.memory import showing
from kajitori.memory.archive import Said
from kajitori.memory.observing import log as logs
from kajitori.memory.observing.log import Kind, Log, Observation, Priority, tokens_of
from kajitori.memory.transcripts import by_turn, day, messages_in
from kajitori.runtime import commands

_TRIES = 3
_RESULT_TOKENS = 500
_QUOTED = 200
_LONGEST = 1_000
T = TypeVar("T")


class Seen(BaseModel):
    text: str
    priority: Priority
    messages: list[int]
    replaces: list[int] = []


class Observed(BaseModel):
    observations: list[Seen] = Field(min_length=1)


class Merged(BaseModel):
    text: str
    priority: Priority
    stands_for: list[int]


class Reflected(BaseModel):
    observations: list[Merged] = Field(min_length=1)


@dataclass(frozen=True, slots=True)
class Observer:
    user: str
    thread: str
    models: Sequence[Model]
    observe_at: int
    reflect_at: int

    async def work(self) -> None:
        """Works until neither threshold is passed, or a try fails. The messages stay as they are meanwhile."""
        journal = current_journal()
        while True:
            log = await logs.read(self.user, self.thread)
            if any([await journal.is_owned(batch.run) for batch in log.unadopted]):
                return
            for batch in log.unadopted[-1:]:  # whose process may have been killed
                with contextlib.suppress(RunNotFound):
                    await commands.cancel(journal, batch.run, "Its messages are observed again.")
            turns = await self._unobserved(journal, log)
            pending = sum(map(_size, turns))
            # A model that keeps failing is asked less and less often.
            patience = max(0, len(log.unadopted) - 1) * self.observe_at // 2
            if log.tokens > self.reflect_at and log.active[-1].kind == "observer" and pending >= patience:
                if await self._reflect(log):
                    continue
                log = await logs.read(self.user, self.thread)
            # The latest turn stays as it was said: the next question is likely to point at it.
            if (
                pending <= self.observe_at + patience
                or len(turns) < 2
                or not await self._observe(log, turns[:-1])
            ):
                return

    async def _unobserved(self, journal: Journal, log: Log) -> list[list[Said]]:
        completed = "user = ? AND thread = ? AND status = 'completed' ORDER BY n DESC LIMIT 1"
        ended = await journal.database.submit(lambda db: rows.select(db, completed, self.user, self.thread))
        if not ended:
            return []
        earlier = EarlierTurns(journal.database, (ended[0].id, await journal.last_seq(ended[0])))
        upto = log.active[-1].upto if log.active else None
        # A turn starts with the labels of all before it, so those need not be read.
        turns = by_turn(messages_in(await earlier.since(upto), results=True))
        if upto and upto not in turns:
            return []
        return list(turns.values())[list(turns).index(upto) + 1 if upto else 0 :]

    async def _observe(self, log: Log, turns: list[list[Said]]) -> bool:
        messages: list[Said] = []
        for turn in turns:
            if messages and _size(messages) + _size(turn) > self.observe_at * 3 // 2:
                break
            messages += turn
        earlier = log.current
        lines = (
            f"[{n}] {day(said.time)} {said.speaker}: {_text(said)}" for n, said in enumerate(messages, 1)
        )
        text = prompt(
            showing.__file__,
            "to observe",
            earlier=showing.defused("\n".join(map(str, earlier))) or "(none)",
            transcript=showing.defused("\n".join(lines)),
        )
        label = joined([*(said.label for said in messages), *(each.label for each in earlier)], "memory")
        run_id, answer = await self._ask(log, "observer", messages[-1].run or "", Observed, text, label)
        made: list[Observation] = []
        found = answer.observations if answer else []
        if found and self.models[0].profile.small:
            found += _passed_over(messages, found)
        for seen in found:
            if (words := _accepted(seen.text, "observer")) and words not in [each.text for each in made]:
                sources = [
                    messages[n - 1] for n in sorted(set(seen.messages)) if 1 <= n <= len(messages)
                ] or messages
                observation = Observation(
                    id=_next_id(log) + len(made),
                    date=day(sources[-1].time),
                    priority=seen.priority,
                    text=words,
                    messages=[said.ref for said in sources],
                    replaces=[each.id for each in earlier if each.id in seen.replaces],
                    label=label,
                )
                made.append(observation)
        return bool(made) and await log.adopt(run_id, made)

    async def _reflect(self, log: Log) -> bool:
        old = {each.id: each for each in log.current}
        label = joined([each.label for each in log.written], "memory")
        text = showing.tagged("observations", "\n".join(map(str, old.values())))
        run_id, answer = await self._ask(log, "reflector", log.active[-1].upto, Reflected, text, label)
        made: list[Observation] = []
        covered: set[int] = set()
        for merged in answer.observations if answer else ():
            sources = [each for each in old.values() if each.id in merged.stands_for]
            if sources and (words := _accepted(merged.text, "reflector")):
                covered.update(each.id for each in sources)
                observation = Observation(
                    id=_next_id(log) + len(made),
                    date=max(each.date for each in sources),
                    priority="high" if any(each.priority == "high" for each in sources) else merged.priority,
                    text=words,
                    messages=list(dict.fromkeys(ref for each in sources for ref in each.messages)),
                    replaces=[],
                    label=label,
                )
                made.append(observation)
        # What matters most is kept by code, whatever the reflector thought of it.
        kept = [
            each.model_copy(update={"replaces": []})
            for each in old.values()
            if each.priority == "high" and each.id not in covered
        ]
        condensed = sorted([*kept, *made], key=lambda each: (each.date, each.id))
        return bool(made) and tokens_of(condensed) < log.tokens and await log.adopt(run_id, condensed)

    async def _ask(
        self, log: Log, kind: Kind, upto: str, output: type[T], text: str, label: Label
    ) -> tuple[str, T | None]:
        instructions = prompt(showing.__file__, kind)
        agent = Agent(
            kind, model=self.models, instructions=instructions, output=output, budget=Budget(steps=_TRIES)
        )
        run_id = await log.begin(kind, upto)
        try:
            # If it has been deleted since it was read, its words must not be written down again.
            await current_journal().row(upto)
            return run_id, (await agent.run(Labelled(text, label), id=run_id, user=self.user)).output
        except (RunFailed, NoOutput, RunNotFound):  # the journal has the cause, under the run's own id
            return run_id, None


def _passed_over(messages: Sequence[Said], found: Sequence[Seen]) -> list[Seen]:
    """Keeps the start of what the user said, since a small model notes one fact and overlooks the next."""
    cited = {number for seen in found for number in seen.messages}
    return [
        Seen(text=f"user: {shorten(said.text, _QUOTED)}", priority="low", messages=[number])
        for number, said in enumerate(messages, 1)
        if said.speaker == "user" and number not in cited
    ]


def _size(messages: Sequence[Said]) -> int:
    return sum(estimate_tokens(said.text) + 4 for said in messages)


def _text(said: Said) -> str:
    text = said.text
    if said.speaker.startswith("result") and (size := fitting(text, _RESULT_TOKENS)) < len(text):
        text = f"{text[: size * 2 // 3]} … {text[len(text) - size // 3 :]}"
    return text.replace("\n", "\n  ")


def _accepted(text: str, kind: Kind) -> str:
    """Returns the text, or an empty one if it says nothing or only repeats the instructions."""
    line = shorten(text, _LONGEST)
    is_echo = len(line) > 30 and line.casefold()[:60] in prompt(showing.__file__, kind).casefold()
    return line if any(map(str.isalnum, line)) and not is_echo else ""


def _next_id(log: Log) -> int:
    return max((each.id for batch in log.batches for each in batch.observations or ()), default=0) + 1
