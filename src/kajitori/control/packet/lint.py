"""This module checks a packet before it is run. No finding repeats a secret."""

from __future__ import annotations

import bisect
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from kajitori.control.guards.secrets import find_secrets
from kajitori.control.packet import memory, signs
from kajitori.control.packet.constraints import instant
from kajitori.control.packet.paths import is_path, named_paths
from kajitori.control.packet.problems import nearest, quotable
from kajitori.control.packet.reading import BadPacket, Loaded, load
from kajitori.control.packet.render import MAX_MEMORY_TOKENS, as_text, render
from kajitori.control.packet.withholding import texts
from kajitori.control.packet.wording import said
from kajitori.core.errors import UsageError
from kajitori.core.text import estimate_tokens
from kajitori.core.yaml_reader import Place, bare
from kajitori.sandbox.paths import Folder
from kajitori.sandbox.patterns import Patterns

__all__ = ["RULES", "Finding", "lint", "unreadable"]

Level = Literal["fail", "warn"]

RULES: dict[str, tuple[Level, str]] = {
    "secret": ("fail", "secret pattern detected"),
    "raw-transcript": ("fail", "raw customer transcript included"),
    "empty-goal": ("fail", "goal is empty"),
    "no-allowed-paths": ("fail", "allowed_paths is empty for write task"),
    "no-freshness": ("fail", "source freshness is missing for external facts"),
    "too-long": ("warn", "context exceeds 20000 tokens"),
    "many-sources": ("warn", "more than 5 primary sources"),
    "unrelated-memory": ("warn", "unrelated memory files included"),
    "weak-constraints": ("warn", "constraints contain should/maybe only"),
}
"""Each rule's default level, and the phrase that names it as well as its id does."""

_NUMBER = re.compile(r"\d[\d,]{0,11}")
_NAMES = {name: rule for rule, (_, phrase) in RULES.items() for name in (rule, phrase)}
_SPELLINGS = {_NUMBER.sub("#", bare(name)): rule for name, rule in _NAMES.items()}
_PLACEHOLDER = re.compile(
    r"\W*(todo|tbd|fixme|n/a|none|未定|なし)?\W*|(todo|tbd)\W+fill (this |me )?in\W*|<[^<>]*>", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class Finding:
    """A finding is a rule that a packet breaks, with the line and the fix."""

    file: str
    line: int
    rule: str
    level: Level
    message: str
    fix: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.level} [{self.rule}] {self.message} {self.fix}"


def lint(
    loaded: Loaded,
    config: Loaded | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    folder: Folder | str | os.PathLike[str] | None = None,
) -> list[Finding]:
    """Returns the rules that a packet breaks.

    `config` has a `context_lint` block, which overrides the packet's own. `folder` has the memory files.
    """
    linter = _Linter(loaded, folder if isinstance(folder, Folder | None) else Folder(folder))
    linter.configure(loaded)
    if isinstance(config, Mapping) and "context_lint" not in config:
        config = {"context_lint": config}
    if config is not None:
        linter.configure(config if isinstance(config, Loaded) else load(config))
    found = [*linter.unknown_names(), *linter.secrets(), *linter.doubts()]
    if not loaded.is_config:
        found += [*linter.transcripts(), *linter.goal(), *linter.paths(), *linter.sources(), *linter.size()]
        found += [*linter.unrelated_memory(), *linter.constraints()]
    return sorted(dict.fromkeys(found), key=lambda each: (each.file != loaded.name, each.file, each.line))


def unreadable(error: BadPacket) -> Finding:
    """Returns the finding for a packet that cannot be loaded."""
    return Finding(error.file, error.line, "unreadable", "fail", error.message, error.fix)


class _Linter:
    def __init__(self, loaded: Loaded, folder: Folder | None) -> None:
        self.loaded, self.spec, self.folder = loaded, loaded.spec, folder
        self.levels = {rule: level for rule, (level, _) in RULES.items()}
        self.limits = {"too-long": 20_000, "many-sources": 5}
        contents = {entry: memory.content(self.spec, folder, entry) for entry in self.spec.memory.always}
        self.files = {entry: text for entry, text in contents.items() if text is not None}

    def configure(self, source: Loaded) -> None:
        block = source.spec.context_lint
        lists: dict[Level, list[str]] = {"warn": block.warn_if, "fail": block.fail_if}
        for level, names in lists.items():
            for name in names:
                if rule := _rule_named(name):
                    self.levels[rule] = level
                    if number := _NUMBER.search(name):
                        self.limits[rule] = int(number[0].replace(",", ""))

    def finding(
        self, rule: str, at: Place | int, *, file: str = "", saying: str = "", **values: object
    ) -> Finding:
        language = self.spec.language
        return Finding(
            file or self.loaded.name,
            at if isinstance(at, int) else self.loaded.line(*at),
            rule,
            self.levels.get(rule, "warn"),
            said(language, saying or rule, **values),
            said(language, f"{rule} fix", **values),
        )

    def unknown_names(self) -> Iterator[Finding]:
        for notice in self.loaded.notices:
            yield self.finding(
                "unknown-field", notice.place, name=quotable(notice.name), nearest=notice.nearest
            )
        for field, names in self.spec.context_lint:
            for index, name in enumerate(names[:100]):
                if not _rule_named(name):
                    near = _NAMES[nearest(name, _NAMES) or "secret"]
                    place = ("context_lint", field, index)
                    yield self.finding("unknown-rule", place, name=quotable(name), nearest=near)

    def doubts(self) -> Iterator[Finding]:
        for doubt in self.loaded.doubts:
            yield self.finding("maybe-cut", doubt.line, sign=doubt.sign, kept=doubt.kept)

    def secrets(self) -> Iterator[Finding]:
        """Finds secrets in the text as it was saved, comments included, and in the values, which escapes may hide."""
        seen: set[str] = set()
        for file, text in (("", self.loaded.text), *self.files.items()):
            breaks = [match.start() for match in re.finditer("\n", text)]
            for span in find_secrets(text):
                seen.add(text[span.start : span.end][:12])
                line = bisect.bisect_left(breaks, span.start) + 1
                yield self.finding("secret", line, file=file, kind=span.kind)
        for place, text in _scalars(self.loaded.data, ()):
            for span in find_secrets(text):
                if text[span.start : span.end][:12] not in seen:
                    yield self.finding("secret", place, kind=span.kind)

    def transcripts(self) -> Iterator[Finding]:
        for place in signs.transcripts(self.loaded.data, self.spec):
            yield self.finding("raw-transcript", place)
        for file, text in self.files.items():
            if signs.is_transcript(text):
                yield self.finding("raw-transcript", 1, file=file)

    def goal(self) -> Iterator[Finding]:
        if _PLACEHOLDER.fullmatch(self.spec.goal.outcome[:200]):
            yield self.finding("empty-goal", ("goal", "outcome"))
        if not self.spec.scope.allowed_paths and (verb := signs.writing_verb(self.spec)):
            has_scope = any(bare(key) == "scope" for key in self.loaded.data)
            place = ("scope", "allowed_paths") if has_scope else ("goal", "outcome")
            yield self.finding("no-allowed-paths", place, verb=verb)

    def paths(self) -> Iterator[Finding]:
        """Finds the paths that a run would refuse, or would take for one odd name."""
        for field in ("allowed_paths", "scratch_paths"):
            for index, entry in enumerate(getattr(self.spec.scope, field)):
                place = ("scope", field, index)
                try:
                    Patterns([entry], field)
                except UsageError:
                    yield replace(self.finding("bad-path", place, name=quotable(entry)), level="fail")
                if re.search(", |、", entry):
                    yield self.finding("joined-paths", place, name=quotable(entry))
        for index, entry in enumerate(self.spec.memory.never):
            is_read = named_paths(entry, self.folder.root if self.folder else None)[1]
            if not is_read and any(map(is_path, re.findall(r"[\w./*-]+", entry[:1_000], re.ASCII))):
                yield self.finding("unread-path", ("memory", "never", index), name=quotable(entry))

    def sources(self) -> Iterator[Finding]:
        spec, origins = self.spec, self.loaded.origins
        dated = [
            (place, each.source or "evidence", "observed_at", each.observed_at)
            for each, place in zip(spec.evidence, origins["evidence"], strict=True)
            if not (each.is_pointer or self.is_own_file(each.source))
        ]
        dated += [
            (place, each.server_id or "mcp_context", "freshness", each.freshness)
            for each, place in zip(spec.mcp_context, origins["mcp_context"], strict=True)
        ]
        for place, name, field, when in dated:
            if not (instant(when or "") or spec.withholds(field)):
                yield self.finding("no-freshness", (*place, field), name=quotable(name), field=field)
        count, limit = len({each.source for each in spec.evidence}), self.limits["many-sources"]
        if count > limit:
            yield self.finding("many-sources", ("evidence", "primary_sources"), count=count, limit=limit)

    def is_own_file(self, source: str) -> bool:
        """Tells whether the source is a file that the run can read as it is now. A log tells of some other time."""
        is_log = re.search(r"(?i)(?<![a-z])logs?(?![a-z])|\.(out|txt)$", source)
        return not is_log and memory.content(self.spec, self.folder, source) is not None

    def size(self) -> Iterator[Finding]:
        tokens, limit = estimate_tokens(as_text(render(self.spec, self.folder))), self.limits["too-long"]
        if tokens > limit:
            largest = max(self.loaded.data, key=lambda key: sum(map(len, texts(self.loaded.data[key]))))
            yield self.finding("too-long", (largest,), tokens=tokens, limit=limit)
        for index, entry in enumerate(self.spec.memory.always):
            if estimate_tokens(self.files.get(entry, "")) > MAX_MEMORY_TOKENS:
                place = ("memory", "always", index)
                yield self.finding(
                    "too-long", place, saying="cut", name=quotable(entry), limit=MAX_MEMORY_TOKENS
                )

    def unrelated_memory(self) -> Iterator[Finding]:
        spec = self.spec
        if not (spec.memory.always or spec.memory.if_needed):
            return
        job = spec.model_dump(include={"goal", "constraints", "current_state", "domain_facts", "evidence"})
        words = signs.topic("\n".join([*spec.scope.allowed_paths, *texts(job)]))
        for field, entries in (("always", spec.memory.always), ("if_needed", spec.memory.if_needed)):
            for index, entry in enumerate(entries):
                if memory.is_never(spec, entry) or signs.is_general(entry):
                    continue
                text = f"{entry}\n{memory.content(spec, self.folder, entry) or ''}"
                # Words cannot be compared across languages, and a note that is not loaded costs nothing.
                comparable = text.isascii() == (spec.language == "en")
                if field == "if_needed" and not (comparable and is_path(entry)):
                    continue
                if (own := signs.topic(text)) and own.isdisjoint(words):
                    yield self.finding("unrelated-memory", ("memory", field, index), name=quotable(entry))

    def constraints(self) -> Iterator[Finding]:
        sentences = self.spec.constraints.sentences
        if sentences and all(map(signs.is_hedged, sentences)):
            first = (place for place, text in _scalars(self.loaded.data, ()) if text.strip() == sentences[0])
            yield self.finding("weak-constraints", next(first, ("constraints",)))


def _rule_named(name: str) -> str | None:
    return _SPELLINGS.get(_NUMBER.sub("#", bare(name)))


def _scalars(value: Any, place: Place) -> Iterator[tuple[Place, str]]:
    if isinstance(value, str):
        yield place, value
    elif value:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _scalars(each, (*place, key))
