"""This module lets a model judge. Each verdict is a run, so it is paid for once and deleted with what it judged."""

from __future__ import annotations

import asyncio
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, create_model

from kajitori.agent.agent import Agent
from kajitori.core.capability import Capability, RunContext
from kajitori.core.errors import KajitoriError, RunFailed
from kajitori.core.labels import Label
from kajitori.core.model import Listener, Model, ModelSettings
from kajitori.core.prompts import prompt
from kajitori.core.text import estimate_tokens, shorten
from kajitori.core.usage import Budget
from kajitori.defaults import current_runtime
from kajitori.evals.answers import Answer, as_text
from kajitori.evals.cases import digest
from kajitori.evals.results import Score
from kajitori.models import resolve
from kajitori.models.local import LocalModel
from kajitori.runtime.run import Run

_PIECE, _OVERLAP = 800, 100
_TAG = re.compile(r"<(?=\s{0,9}/?\s{0,9}(?:task|answer|reference|sources|text)\b)", re.IGNORECASE)
_URL = re.compile(r"https?://[!#-&*-;=?-Z_a-z~]+")
_TERM = re.compile(r"([a-z0-9]+)|(?=([^\x00-\x7f]{2}))")


class NoVerdict(KajitoriError):
    """The judge could not say. That is neither a pass nor a fail."""


class Judge:
    """A judge has a model score answers. `usd` is what the verdicts that it had to ask for have cost."""

    def __init__(self, model: str | Model | None = None) -> None:
        self._model, self._may_ask = resolve(model), True
        self._asking: dict[str, asyncio.Lock] = {}
        self.name = self._model.name
        self.usd: float | None = 0.0

    @classmethod
    def remembering(cls, name: str | None) -> Judge:
        """Returns a judge that finds the verdicts which the one of that name has given, and asks for none."""
        judge = cls("local")
        judge.name, judge._may_ask = name or judge.name, False
        return judge

    async def load_model(self, listener: Listener) -> None:
        """Loads a local model now, or it would be downloaded with nothing to show for it."""
        if self._may_ask and isinstance(self._model, LocalModel):
            await self._model.load(listener)

    async def meets(self, rubric: str, answer: Answer) -> Score:
        """Scores an answer against a rubric."""
        material = {"task": as_text(answer.input), "answer": answer.text}
        if answer.expected is not None:
            material["reference"] = as_text(answer.expected)
        return await self._score(prompt(__file__, "rubric", rubric=rubric), material, answer.run)

    async def supports(self, sources: Sequence[str], text: str, *, about: Run[Any] | None = None) -> Score:
        """Scores whether the sources say all that the text does. `about` is the run that they come from, if any."""
        read = "\n\n".join(sources)
        if not text.strip():
            return Score(False, "The answer is empty.")
        for url in _URL.findall(text):
            if url.rstrip(".,;:!?/*") not in read:
                return Score(False, f"It gives {shorten(url, 200)}, which is in nothing that was read.")
        return await self._score(prompt(__file__, "faithful"), {"sources": read, "answer": text}, about)

    async def classify(self, text: str, categories: Sequence[str]) -> str | None:
        """Returns the category that suits the text best. None if the judge failed."""
        try:
            return (await self._verdict(prompt(__file__, "category"), {"text": text}, categories, None))[0]
        except NoVerdict:
            return None

    async def _score(self, question: str, material: Mapping[str, str], about: Run[Any] | None) -> Score:
        try:
            choice, reason = await self._verdict(question, material, ("yes", "no"), about)
        except NoVerdict as error:
            return Score(None, shorten(str(error), 500))
        return Score(choice == "yes", shorten(reason, 500))

    async def _verdict(
        self, question: str, material: Mapping[str, str], choices: Sequence[str], about: Run[Any] | None
    ) -> tuple[str, str]:
        asked = prompt(__file__, "question", question=question, choices=", ".join(choices))
        key = digest(self.name, prompt(__file__, "judge"), asked, material)
        async with self._asking.setdefault(key, asyncio.Lock()):
            run_id, run = await _earlier(key)
            if run is None or run.status != "completed":
                if not self._may_ask:
                    raise NoVerdict("No judge has seen this rubric and answer. Name one, with --judge.")
                user = run.user if run else about.user if about else None
                agent = self._agent(choices, _Material(self._fenced(material), asked, about))
                run = await self._ask(agent, run_id, user)
        verdict = run.to_data()["output"]
        return verdict["choice"], verdict["reason"]

    def _fenced(self, material: Mapping[str, str]) -> str:
        """Sources are cut to what bears on the answer. To cut the answer would be to judge another one."""
        profile, parts = self._model.profile, dict(material)
        room = (profile.window or 100_000) * 3 // 4
        if "sources" in parts:
            tokens = min(profile.read_tokens, room) // 2
            parts["sources"] = _nearest(parts["sources"], parts["answer"], tokens)
        fenced = "\n".join(f"<{tag}>\n{_TAG.sub('&lt;', text)}\n</{tag}>" for tag, text in parts.items())
        if estimate_tokens(fenced) > room:
            raise NoVerdict(f"It is too long for the judge {self.name}. Use one with a larger window.")
        return fenced

    def _agent(self, choices: Sequence[str], material: _Material) -> Agent[BaseModel]:
        allowed: Any = Literal[tuple(choices)]
        limit = self._model.profile.write_tokens
        reason = Field(max_length=limit * 2 // 5) if limit else Field()
        agent = Agent(
            "judge",
            model=self._model,
            instructions=prompt(__file__, "judge"),
            output=create_model("Verdict", reason=(str, reason), choice=(allowed, ...)),
            settings=ModelSettings(max_output_tokens=limit // 2) if limit else None,
            budget=Budget(steps=4),
            use=[material],
        )
        # The whole run goes when the run that its material is from does.
        return agent.with_origin(digest=True)

    async def _ask(self, agent: Agent[Any], run_id: str, user: str | None) -> Run[Any]:
        run: Run[Any]
        try:
            run = await agent.run(prompt(__file__, "opening"), id=run_id, user=user)
        except RunFailed as failure:
            run = failure.run
        self.usd = None if self.usd is None or run.usage.usd is None else self.usd + run.usage.usd
        if run.status != "completed":
            raise NoVerdict(f"The judge {self.name} gave no verdict. {run.reason}")
        return run


class _Material(Capability):
    """The question comes last: a small model would otherwise answer the task that it finds in the data."""

    def __init__(self, text: str, question: str, about: Run[Any] | None) -> None:
        self._text, self._question, self._from = text, question, [about.id] if about else []

    async def before_run(self, ctx: RunContext) -> None:
        if not any(label.source == "judged" for label in ctx.labels):
            ctx.add(self._text, reason="judged", label=Label("judged", "untrusted"), derived_from=self._from)
            ctx.add(self._question, reason="question", label=Label("user"))


async def _earlier(key: str) -> tuple[str, Run[Any] | None]:
    """Returns this question's id, and its run if there is one. A try that failed or was deleted is passed over."""
    runtime = current_runtime()
    run: Run[Any]
    for attempt in itertools.count(1):
        run_id = f"judge-{key}-{attempt}"
        if (row := await runtime.journal.lookup(run_id)) is None:
            return run_id, None
        if not row.erased and (run := await runtime.get(run_id)).status in ("completed", "queued", "running"):
            return run_id, run
    raise AssertionError


def _nearest(read: str, text: str, tokens: int) -> str:
    """Returns all that was read if it fits, or else the pieces with most of the text's rarer words, in order."""
    if estimate_tokens(read) <= tokens:
        return read
    pieces = [read[start : start + _PIECE] for start in range(0, len(read), _PIECE - _OVERLAP)]
    wanted = _terms(text)
    shared = [wanted & _terms(piece) for piece in pieces]
    counts = Counter(term for terms in shared for term in terms)
    chosen: list[int] = []
    for index in sorted(
        range(len(pieces)), key=lambda index: -sum(1 / counts[term] for term in shared[index])
    ):
        tokens -= estimate_tokens(pieces[index])
        if tokens < 0 and chosen:
            break
        chosen.append(index)
    return "\n…\n".join(pieces[index] for index in sorted(chosen))


def _terms(text: str) -> set[str]:
    """Returns words, and for Japanese every pair of letters."""
    return {word or pair for word, pair in _TERM.findall(text.casefold())}
