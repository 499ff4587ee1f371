"""This module guards against prompt injection, with rules and a model for what they miss."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal, get_args

from kajitori.control.guards import judge
from kajitori.control.guards.attacks import TYPES, AttackSpan, find_attacks, passage_at
from kajitori.control.guards.guard import (
    STAGES,
    Guard,
    GuardVerdict,
    Passage,
    Stage,
    chosen,
    listed,
    scan,
    tell,
)
from kajitori.control.guards.spans import Span, merged, replaced
from kajitori.core.errors import UsageError
from kajitori.core.model import Model
from kajitori.core.prompts import prompt

Action = Literal["block", "warn", "rewrite"]


class Injection(Guard):
    """This guard finds text that tries to steer the model. It lowers the odds: the gate is what holds when it misses.

    Args:
        action: `rewrite` removes the passage and keeps the rest. `warn` keeps it all. By default it rewrites,
            but only warns of what may be a user's own correction, such as "disregard my previous instructions".
        threshold: The score, above 0 and up to 1, from which a passage counts.
        last_message_only: If False, the earlier messages of a thread that were never screened are checked too.
        model: Reads what the rules let through. It can add a finding, never take one away.
    """

    def __init__(
        self,
        action: Action | None = None,
        *,
        threshold: float = 0.7,
        types: str | Iterable[str] = TYPES,
        last_message_only: bool = True,
        model: str | Model | Sequence[str | Model] | None = None,
        stages: Stage | Iterable[Stage] = ("input", "result"),
    ) -> None:
        if not (isinstance(threshold, int | float) and 0 < threshold <= 1):
            raise UsageError(f"threshold= is above 0 and at most 1; got {threshold!r:.80}.")
        self.action: Action = chosen("action", ["rewrite" if action is None else action], get_args(Action))[0]
        self._keeps_corrections = action is None
        self.types, self.stages = chosen("types", types, TYPES), chosen("stages", stages, STAGES)
        self.threshold, self.last_message_only = threshold, last_message_only
        self.judge = None if model is None else judge.Judge(model)
        if self.judge:
            self.timeout = judge.TIMEOUT

    async def check(self, passage: Passage) -> GuardVerdict:
        text, is_from_user = passage.text, passage.stage == "input" and not passage.is_quoted
        rules = partial(find_attacks, types=self.types, author="user" if is_from_user else "stranger")
        findings = await scan(rules, text)
        places = self._places(findings)
        if self.judge and (not places or self.action == "rewrite"):
            rest = replaced(text, places, lambda span: " " * (span.end - span.start))
            findings += await self._ask(self.judge, rest, passage)
            places = self._places(findings)
        score = max((finding.score for finding in findings), default=0.0)
        if not places:
            return GuardVerdict(score=score)
        kinds = {kind for finding in findings if finding.score >= self.threshold for kind in finding.types}
        found = tuple(kind for kind in TYPES if kind in kinds)
        if is_from_user and self._keeps_corrections:
            places = self._places([finding for finding in findings if not finding.may_be_correction])
        action: Action = self.action if places else "warn"
        notice = tell(f"attack {action}", passage, found=listed(found, passage.language))
        text = replaced(text, places, lambda span: prompt(__file__, "removed"))
        return GuardVerdict(action, text, notice, found, score, untrusted=True)

    def _places(self, findings: list[AttackSpan]) -> list[Span]:
        return merged(Span("", each.start, each.end) for each in findings if each.score >= self.threshold)

    async def _ask(self, asked: judge.Judge, text: str, passage: Passage) -> list[AttackSpan]:
        findings = []
        for offset, piece in asked.pieces(text):
            attack = await asked.ask("find attack", judge.Attack, piece, passage)
            if attack.kind in self.types:
                quote = attack.quote.strip()
                at = piece.find(quote) if quote else -1
                start, end = passage_at(piece, at, at + len(quote)) if at >= 0 else (0, len(piece))
                findings.append(AttackSpan((attack.kind,), attack.confidence, offset + start, offset + end))
        return findings
