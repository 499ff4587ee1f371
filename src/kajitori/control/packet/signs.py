"""This module recognises a transcript, a task that writes, a hedge and an unrelated note, in either language."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from kajitori.control.packet.normalize import sentence
from kajitori.control.packet.paths import is_path
from kajitori.control.packet.spec import PacketSpec
from kajitori.core.yaml_reader import Place, bare
from kajitori.search.words import key_terms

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


def transcripts(value: Any, spec: PacketSpec, place: Place = ()) -> Iterator[Place]:
    """Yields the innermost places that hold a conversation, but for those that `do_not_include` withholds."""
    if isinstance(value, str):
        if is_transcript(value):
            yield place
        return
    children = list(value.items() if isinstance(value, dict) else enumerate(value or ()))
    shown = [(key, each) for key, each in children if not (isinstance(key, str) and spec.withholds(key))]
    found = False
    for key, each in shown:
        inner = list(transcripts(each, spec, (*place, key)))
        if isinstance(key, str) and not inner and _TRANSCRIPT_FIELD.search(bare(key)):
            text = sentence(each)
            if not is_path(text) and (len(text) > 80 or _SPOKEN.search(text)):
                inner = [(*place, key)]
        found |= bool(inner)
        yield from inner
    if (
        not found
        and isinstance(value, list)
        and is_transcript("\n".join(_turn(each, spec) for each in value))
    ):
        yield place


def _turn(item: Any, spec: PacketSpec) -> str:
    """Returns an entry of a list as a line of dialogue: `Customer: …`, or `{role: customer, text: …}`."""
    if not isinstance(item, dict):
        return item if isinstance(item, str) else ""
    fields = {key: each for key, each in item.items() if isinstance(each, str) and not spec.withholds(key)}
    speaker = next((fields.pop(key) for key in ("role", "speaker", "from") if key in fields), None)
    return f"{speaker}: {' '.join(fields.values())}" if speaker else sentence(fields)


def is_transcript(text: str) -> bool:
    """Tells whether a customer and someone else take turns.

    A glossary that defines both words is not a conversation.
    """
    text = _DASHED.sub(r"\1: ", _DEFINED.sub("", unicodedata.normalize("NFKC", text)))
    turns = [bool(match["customer"]) for match in _TURN.finditer(text)]
    spoken = len(_SPOKEN.findall(text)) if turns else 0
    if len(set(turns)) == 2:
        return len(turns) >= 4 or spoken >= (1 if len(turns) == 3 else 2)
    if spoken >= 3 and len(_TIMED.findall(text)) >= 4:  # a chat in which one side goes by name
        return True
    return len(turns) >= 3 and turns[0] and spoken >= 3


def writing_verb(spec: PacketSpec) -> str | None:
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


def is_hedged(constraint: str) -> bool:
    text = _one_line(constraint)
    return bool(_HEDGE.search(text)) and not _FIRM.search(text)


def topic(text: str) -> set[str]:
    return {term for term in key_terms(text[:100_000]) if not term.isdigit()} - _FILLER


def is_general(entry: str) -> bool:
    return not _GENERAL.isdisjoint(key_terms(entry[:2_000]))


def _one_line(text: str) -> str:
    lines = unicodedata.normalize("NFKC", text[:2_000]).replace("’", "'").strip().splitlines()
    return " ".join(" ".join(lines).split())
