"""This module guards personal data and secrets: it blocks a text, redacts it, or swaps values for placeholders."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from kajitori.control.guards import judge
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
from kajitori.control.guards.personal import PERSONAL_KINDS, candidates
from kajitori.control.guards.secrets import SECRET_KINDS, find_secrets
from kajitori.control.guards.spans import Folded, Span, merged, replaced, unescaped
from kajitori.core.errors import UsageError
from kajitori.core.prompts import prompt
from kajitori.core.tools import Tool
from kajitori.journal.vault import PLACEHOLDER, Entry, Vault

if TYPE_CHECKING:
    from kajitori.core.model import Model

Action = Literal["block", "redact", "placeholder"]
Allowed = str | re.Pattern[str] | Callable[[str], bool]
NUMBER_KINDS = ("phone", "card", "my_number")
_KINDS = (*PERSONAL_KINDS, *SECRET_KINDS)
_MARKS = re.compile(rf"{PLACEHOLDER.pattern}|\[(?:{'|'.join(_KINDS).upper()})\]")


class DataGuard(Guard):
    covers_arguments = True
    judge: judge.Judge | None = None

    def __init__(
        self,
        action: Action,
        kinds: tuple[str, ...],
        allow: Allowed | Iterable[Allowed],
        restore_in: str | Iterable[str | Tool[..., Any]],
        stages: Stage | Iterable[Stage],
    ) -> None:
        self.action = chosen("action", [action], get_args(Action))[0]
        self.kinds, self.stages = kinds, chosen("stages", stages, STAGES)
        self.allow = (allow,) if isinstance(allow, str | re.Pattern) or callable(allow) else tuple(allow)
        if not all(isinstance(each, str | re.Pattern) or callable(each) for each in self.allow):
            raise UsageError("allow= takes strings and compiled patterns, or a function of the value.")
        tools = [restore_in] if isinstance(restore_in, str | Tool) else list(restore_in)
        if not all(isinstance(each, str | Tool) for each in tools):
            raise UsageError(f"restore_in= takes tools or their names; got {restore_in!r:.80}.")
        self.restore_in = frozenset(each if isinstance(each, str) else each.name for each in tools)
        if self.restore_in and action != "placeholder":
            raise UsageError(f'restore_in= needs action="placeholder": with "{action}" no value is kept.')

    def find(self, text: str) -> list[Span]:
        """Finds values by rule alone, whether allowed or not."""
        raise NotImplementedError

    async def spans(self, text: str, passage: Passage) -> list[Span]:
        return await scan(self.find, text)

    def masking(self) -> DataGuard:
        """Returns a copy that never blocks and asks no model."""
        masking = copy.copy(self)
        masking.judge, masking.action = None, "redact" if self.action == "block" else self.action
        return masking

    async def check(self, passage: Passage) -> GuardVerdict:
        text, whole = passage.text, passage.before + passage.text
        spans = self._disallowed(await self.spans(whole, passage), whole, len(passage.before))
        if not spans:
            return GuardVerdict()
        found = tuple(span.kind for span in spans)
        notice = tell(f"data {self.action}", passage, found=listed(found, passage.language))
        if self.action == "block":
            return GuardVerdict("block", notice=notice, found=found)
        if self.action == "redact":
            return GuardVerdict(
                "rewrite", replaced(text, spans, lambda span: mark_of(span.kind)), notice, found
            )
        entries = [_entry(span.kind, text[span.start : span.end]) for span in spans]
        names = await Vault().keep(passage.user, entries)
        swapped = replaced(text, spans, dict(zip(spans, names, strict=True)).__getitem__)
        return GuardVerdict("rewrite", swapped, notice, found, placeholders=tuple(dict.fromkeys(names)))

    def marked(self, text: str, before: str) -> str:
        """Returns the text with a mark for each value that the rules find, whatever the action."""
        spans = self._disallowed(self.find(before + text), before + text, len(before))
        return replaced(text, spans, lambda span: mark_of(span.kind))

    def _disallowed(self, spans: list[Span], whole: str, lead: int) -> list[Span]:
        """Returns the values that are not allowed, as places in the text that follows the lead."""
        return [
            Span(span.kind, max(span.start - lead, 0), span.end - lead)
            for span in spans
            if span.end > lead and not self._allows(span.kind, whole[span.start : span.end])
        ]

    def _allows(self, kind: str, value: str) -> bool:
        return any(_covers(each, _entry(kind, value)) for each in self.allow)


def mark_of(kind: str) -> str:
    return f"[{kind.upper()}]"


def _covers(allowed: Allowed, entry: Entry) -> bool:
    if isinstance(allowed, re.Pattern):
        return allowed.fullmatch(entry.value) is not None
    if callable(allowed):
        return allowed(entry.value)
    is_domain = entry.kind == "email" and allowed.startswith("@")
    return entry.identity == _entry(entry.kind, allowed).identity or (
        is_domain and entry.identity.endswith(allowed.lower())
    )


def _entry(kind: str, value: str) -> Entry:
    if kind != "private_key":  # which a settings file may hold on one line
        value = unescaped(value)
    if kind in SECRET_KINDS:
        return Entry(kind, value, value)
    plain = Folded(value).text
    if kind in NUMBER_KINDS:
        return Entry(kind, re.sub(r"[^\d+]", "", plain), plain.replace("ー", "-"))
    return Entry(kind, " ".join(plain.casefold().split()), plain if kind == "email" else value)


class Secrets(DataGuard):
    """This guard finds API keys, private keys, access tokens and passwords. The options are those of `PersonalData`."""

    def __init__(
        self,
        action: Action = "redact",
        *,
        kinds: str | Iterable[str] = SECRET_KINDS,
        allow: Allowed | Iterable[Allowed] = (),
        restore_in: str | Iterable[str | Tool[..., Any]] = (),
        stages: Stage | Iterable[Stage] = STAGES,
    ) -> None:
        super().__init__(action, chosen("kinds", kinds, SECRET_KINDS), allow, restore_in, stages)

    def find(self, text: str) -> list[Span]:
        return [span for span in find_secrets(text) if span.kind in self.kinds]


class PersonalData(DataGuard):
    """This guard finds mail and street addresses, phone and card numbers, My Number and names.

    Args:
        kinds: What to look for. The kinds of `Secrets` may be named too.
        allow: Values that may stay: a string, `@domain` for mail, a pattern for the whole value, or a test of it.
        model: Finds names and judges doubtful numbers. It is shown nothing that the rules have found.
        restore_in: Tools that get the real values with no approval.
    """

    def __init__(
        self,
        action: Action = "placeholder",
        *,
        kinds: str | Iterable[str] = PERSONAL_KINDS,
        allow: Allowed | Iterable[Allowed] = (),
        model: str | Model | Sequence[str | Model] | None = None,
        restore_in: str | Iterable[str | Tool[..., Any]] = (),
        stages: Stage | Iterable[Stage] = STAGES,
    ) -> None:
        super().__init__(action, chosen("kinds", kinds, _KINDS), allow, restore_in, stages)
        if model is not None:
            self.judge, self.timeout = judge.Judge(model), judge.TIMEOUT

    def find(self, text: str) -> list[Span]:
        spans = [span for span, is_sure in candidates(text) if is_sure]
        spans += find_secrets(text) if any(kind in SECRET_KINDS for kind in self.kinds) else ()
        return merged(span for span in spans if span.kind in self.kinds)

    async def spans(self, text: str, passage: Passage) -> list[Span]:
        spans = await scan(self.find, text)
        if self.judge is None:
            return spans
        marks = [Span("", *mark.span()) for mark in _MARKS.finditer(text)]
        masked = replaced(text, merged([*spans, *marks]), lambda span: "_" * (span.end - span.start))
        doubtful = await scan(self._doubtful, masked)
        values: dict[str, str] = {}
        for start, piece in self.judge.pieces(masked):
            shown = re.sub("_{4,}", "___", piece)
            if "name" in self.kinds and any(map(str.isalpha, piece)):
                names = (await self.judge.ask("find names", judge.Names, shown, passage)).names
                values |= {name.strip(): "name" for name in names if sum(map(str.isalpha, name)) > 1}
            if asked := {
                text[s.start : s.end]: s.kind for s in doubtful if 0 <= s.start - start < len(piece)
            }:
                also = prompt(__file__, "candidates", candidates="; ".join(asked))
                numbers = await self.judge.ask("judge numbers", judge.Numbers, shown, passage, also)
                values |= {value: kind for value, kind in asked.items() if value in numbers.personal}
        for value, kind in values.items():  # what the model made up is nowhere in the text
            places = re.finditer(
                rf"(?<![A-Za-z]){re.escape(value)}(?![A-Za-z])" if value.isascii() else re.escape(value),
                masked,
            )
            spans += [Span(kind, *place.span()) for place in places]
        return merged(spans)

    def _doubtful(self, text: str) -> list[Span]:
        return [span for span, is_sure in candidates(text) if not is_sure and span.kind in self.kinds]
