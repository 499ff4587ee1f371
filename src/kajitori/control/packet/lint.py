"""This module checks a packet before it is run. No finding repeats a secret."""

from __future__ import annotations

import bisect
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from kajitori.control.guards.secrets import find_secrets
from kajitori.control.packet.constraints import instant
from kajitori.control.packet.normalize import sentence
from kajitori.control.packet.paths import file_text, is_never, is_path, named_paths
from kajitori.control.packet.problems import nearest, quotable
from kajitori.control.packet.reading import BadPacket, Loaded, load
from kajitori.control.packet.render import MAX_MEMORY_TOKENS, as_text, render
from kajitori.control.packet.spec import PacketSpec
from kajitori.control.packet.withholding import texts
from kajitori.control.packet.wording import said
from kajitori.core.errors import UsageError
from kajitori.core.text import estimate_tokens
from kajitori.core.yaml_reader import Place, bare
from kajitori.sandbox.paths import Folder
from kajitori.sandbox.patterns import Patterns
from kajitori.search.words import key_terms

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
"""This gives each rule's default level, and the phrase that names it as well as its id does."""

_NUMBER = re.compile(r"\d[\d,]{0,11}")
_NAMES = {name: rule for rule, (_, phrase) in RULES.items() for name in (rule, phrase)}
_SPELLINGS = {_NUMBER.sub("#", bare(name)): rule for name, rule in _NAMES.items()}
_PLACEHOLDER = re.compile(
    r"\W*(todo|tbd|fixme|n/a|none|未定|なし)?\W*|(todo|tbd)\W+fill (this |me )?in\W*|<[^<>]*>", re.IGNORECASE
)
_CUSTOMER = r"customer|client|caller|user|visitor|お客様|お客さま|顧客|客|ユーザー?|利用者"
_STAFF = r"(?:support )?agent|support|operator|rep|staff|assistant|オペレーター?|担当者?|サポート|スタッフ|窓口|店員"
_TURN = re.compile(
    rf"(?:^|(?<=[\s。?!\]>\"「【\[*(]))(?:(?P<customer>{_CUSTOMER})|{_STAFF})(?: ?\([^)\n]{{0,40}}\)|\))?"
    r"\*{0,2} ?[:「】\]>]",
    re.IGNORECASE,
)
_DASHED = re.compile(rf"^({_CUSTOMER}|{_STAFF}) [-–—] ", re.IGNORECASE | re.MULTILINE)
_TIMED = re.compile(r"^\[?\d\d?:\d\d(?::\d\d)?\]? [^\n:]{1,40}:", re.MULTILINE)
_DEFINED = re.compile(r"(?:こと|もの|人|者|社員|法人|企業|会社)です|[をと](?:指し|いい|言い|呼び|意味し)ます")
_SPOKEN = re.compile(
    r"\?|(?<![a-z])(i|my|me|you|your|hi|hello|thanks?|sorry|please)(?![a-z])|です|ます|ません|ください|ました",
    re.IGNORECASE,
)
_TRANSCRIPT_FIELD = re.compile(
    r"(transcripts?|(chat|call|conversation)(log|history)"
    r"|(会話|通話|チャット|応対|対応)(ログ|履歴|記録|全文)|文字起こし)$"
)

_VERBS = (
    "add|adjust|apply|build|bump|change|clean up|commit|convert|correct|create|delete|document|draft|edit|extend"
    "|fix|format|generate|implement|improve|insert|make|migrate|modify|move|optimi[sz]e|patch|port|publish"
    "|refactor|remove|rename|repair|replace|resolve|revise|rewrite|save|split|translate|update|upgrade|write"
    "|lower|raise|increase|decrease|extract|merge|introduce|drop|deprecate|restore|revert|sort|pin|speed up|tidy"
    "|enable|disable|switch|set|reduce|prevent|stop|install|simplify|get(?= [^.;]{1,60} (?:to pass|passing|green))"
)
_WRITES = re.compile(
    rf"(?:^|[.;:,?] |\b(?:and|then|please|must|should|need to) )(?P<verb>{_VERBS})(?![\w-])"
    r"(?! (?:sure|sense|logs?|history|failures?|errors?|times?|me|an? (?:answer|reply|list|summary)"
    r"|out|when|if|is|are|was)\b)"
    r"|\b(?:is|are|gets?) (?P<done>fixed|added|updated|implemented|written|removed|renamed|created)\b"
    r"|(?P<noun>修正|実装|追加|更新|作成|変更|削除|編集|移行|置換|改修|生成|翻訳|保存|追記|執筆|対応|改善|解消"
    r"|導入|更改|英訳|和訳|アップデート|アップグレード|有効化|無効化|高速化|リファクタ(?:リング)?|リネーム|コミット)"
    r"(?=する(?:$|[。、 ]|こと)|し(?:て(?!い)|、|たい|ます)|を行|をする|$|[。、])"
    r"|(?P<plain>(?<!見)直[すし]|書[くきい]|作[るっり]|足す|消す|(?:(?<=テストを)|(?<=ビルドを)|(?<=CIを))通[すし])"
    r"(?![たて]?(?:方|いる|ある|理由|原因)|た(?!い))",
    re.IGNORECASE,
)
_QUESTION = re.compile(
    r"(?!do the )(why|what|which|how|where|who|when|is|are|does|do|explain|tell me)\b(?!.*( (and|then) |[?.] \w))"
    r"(?<!when)|when (is|are|was|were|do|does|did|will|can|should)\b",
    re.I,
)
_READ_ONLY = re.compile(
    r"(^|[(,;:.] ?|this (run|task) is )read[- ]only( task| run)?($|[).,;:])"
    r"|(do not|don't|never|without) (chang|modify|edit|writ)(e|ing)? (any ?(thing|files?)|files)($|[).,;])"
    r"|(^|[(、。])読み取り専用(です)?($|[)、。])|(^|[(、。])(ファイル[はを]|何も)(一切)?(変更|編集)しない",
    re.IGNORECASE,
)

_HEDGE = re.compile(
    r"\b(should(n't)?|maybe|perhaps|ideally|preferabl[ey]|prefer|probably|might|try (not )?to|consider"
    r"|(if|where|when) (possible|you can)|would be (nice|good|better))\b"
    r"|できれば|出来れば|なるべく|できるだけ|可能(なら|であれば|な限り)|望ましい|(ほう|方)が(よい|いい|良い)|かも"
    r"|たぶん|多分|べき|推奨|極力|と(よい|いい|良い)",
    re.IGNORECASE,
)
_FIRM = re.compile(
    r"\b(must|never|always|do not|don't|forbidden|required?)\b|必ず|禁止|絶対|必須|ならない", re.I
)

# Notes on how to work bear on any job.
_GENERAL = frozenset(
    key_terms(
        "agents claude readme contributing convention style guideline rule lesson coding glossary architecture "
        "test run commit branch build lint format code use prefer avoid keep always never answer write check "
        "規約 規則 ルール 教訓 用語 テスト 実行 コミット ブランチ ビルド コード 必ず 文体 回答 確認 日本語 敬体"
    )
)
_FILLER = frozenset(key_terms("notes memory memo docs src tests md txt yaml json py file old new メモ"))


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
        contents = {entry: file_text(self.spec, folder, entry) for entry in self.spec.memory.always}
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
        for place in _transcripts(self.loaded.data, self.spec):
            yield self.finding("raw-transcript", place)
        for file, text in self.files.items():
            if _is_transcript(text):
                yield self.finding("raw-transcript", 1, file=file)

    def goal(self) -> Iterator[Finding]:
        if _PLACEHOLDER.fullmatch(self.spec.goal.outcome[:200]):
            yield self.finding("empty-goal", ("goal", "outcome"))
        if not self.spec.scope.allowed_paths and (verb := _writing_verb(self.spec)):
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
        return not is_log and file_text(self.spec, self.folder, source) is not None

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
        words = _topic("\n".join([*spec.scope.allowed_paths, *texts(job)]))
        for field, entries in (("always", spec.memory.always), ("if_needed", spec.memory.if_needed)):
            for index, entry in enumerate(entries):
                if is_never(spec, entry) or _is_general(entry):
                    continue
                text = f"{entry}\n{file_text(spec, self.folder, entry) or ''}"
                # Words cannot be compared across languages, and a note that is not loaded costs nothing.
                comparable = text.isascii() == (spec.language == "en")
                if field == "if_needed" and not (comparable and is_path(entry)):
                    continue
                if (own := _topic(text)) and own.isdisjoint(words):
                    yield self.finding("unrelated-memory", ("memory", field, index), name=quotable(entry))

    def constraints(self) -> Iterator[Finding]:
        sentences = self.spec.constraints.sentences
        if sentences and all(map(_is_hedged, sentences)):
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


def _transcripts(value: Any, spec: PacketSpec, place: Place = ()) -> Iterator[Place]:
    """Yields the innermost places that hold a conversation, but for those that `do_not_include` withholds."""
    if isinstance(value, str):
        if _is_transcript(value):
            yield place
        return
    children = list(value.items() if isinstance(value, dict) else enumerate(value or ()))
    shown = [(key, each) for key, each in children if not (isinstance(key, str) and spec.withholds(key))]
    found = False
    for key, each in shown:
        inner = list(_transcripts(each, spec, (*place, key)))
        if isinstance(key, str) and not inner and _TRANSCRIPT_FIELD.search(bare(key)):
            text = sentence(each)
            if not is_path(text) and (len(text) > 80 or _SPOKEN.search(text)):
                inner = [(*place, key)]
        found |= bool(inner)
        yield from inner
    if (
        not found
        and isinstance(value, list)
        and _is_transcript("\n".join(_turn(each, spec) for each in value))
    ):
        yield place


def _turn(item: Any, spec: PacketSpec) -> str:
    """Returns an entry of a list as a line of dialogue: `Customer: …`, or `{role: customer, text: …}`."""
    if not isinstance(item, dict):
        return item if isinstance(item, str) else ""
    fields = {key: each for key, each in item.items() if isinstance(each, str) and not spec.withholds(key)}
    speaker = next((fields.pop(key) for key in ("role", "speaker", "from") if key in fields), None)
    return f"{speaker}: {' '.join(fields.values())}" if speaker else sentence(fields)


def _is_transcript(text: str) -> bool:
    """Tells whether a customer and someone else take turns, as they do not in a glossary that defines both words."""
    text = _DASHED.sub(r"\1: ", _DEFINED.sub("", unicodedata.normalize("NFKC", text)))
    turns = [bool(match["customer"]) for match in _TURN.finditer(text)]
    spoken = len(_SPOKEN.findall(text)) if turns else 0
    if len(set(turns)) == 2:
        return len(turns) >= 4 or spoken >= (1 if len(turns) == 3 else 2)
    if spoken >= 3 and len(_TIMED.findall(text)) >= 4:  # a chat in which one side goes by name
        return True
    return len(turns) >= 3 and turns[0] and spoken >= 3


def _writing_verb(spec: PacketSpec) -> str | None:
    """Returns the word by which the goal asks for a change to files, if it does."""
    outcome = _one_line(spec.goal.outcome)
    if any(_READ_ONLY.search(text) for text in (outcome, *map(_one_line, spec.constraints.sentences))):
        return None
    if _QUESTION.match(outcome):
        return None
    for text in (outcome, *(_one_line(each.text) for each in spec.goal.done_when)):
        if match := _WRITES.search(text):
            return match[match.lastgroup or 0]
    return None


def _is_hedged(constraint: str) -> bool:
    text = _one_line(constraint)
    return bool(_HEDGE.search(text)) and not _FIRM.search(text)


def _topic(text: str) -> set[str]:
    return {term for term in key_terms(text[:100_000]) if not term.isdigit()} - _FILLER


def _is_general(entry: str) -> bool:
    return not _GENERAL.isdisjoint(key_terms(entry[:2_000]))


def _one_line(text: str) -> str:
    lines = unicodedata.normalize("NFKC", text[:2_000]).replace("’", "'").strip().splitlines()
    return " ".join(" ".join(lines).split())
