"""What code can enforce of a packet's sentences, in English and Japanese.

A sentence is read generously when that tightens the gate, and is called enforced only when all of it matches.
"""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from kajitori.control.packet.spec import Evidence, McpContext, PacketSpec
from kajitori.control.packet.wording import said
from kajitori.core.labels import Label, Sensitivity

Use = Literal["send", "write"]
_MAX_SENTENCE = 2_000


def _words(english: str, japanese: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])(?:{english})(?![a-z])|{japanese}", re.IGNORECASE)


_SEND = _words(
    r"sen[dt](ing)?|shar(e|ed|ing)|upload(ed|ing)?|post(ed|ing)?|e?-?mail(ed|ing)?|forward(ed|ing)?"
    r"|transmit(ted|ting)?|transfer(red|ring)?|disclos(e|ed|ing|ure)|export(ed|ing)?|push(ed|ing)?"
    r"|external(ly)?|third.part(y|ies)|outside",
    "送信|送付|送[るらっり]|転送|共有|アップロード|投稿|持ち?出|外部|社外(?!秘)|第三者|開示",
)
_WRITE = _words(
    r"commit(ted|ting)?|sav(e|ed|ing)|stor(e|ed|ing)|persist(ed|ing)?|cop(y|ied|ying)|past(e|ed|ing)"
    r"|writ(e|ten|ing)|export(ed|ing)?",
    "コミット|保存|コピー|転記|複製|貼り?付|書き[込出]|記載",
)
_PUBLIC = _words(r"public(ly|ation)?|publish(ed|ing)?|blogs?", "(?<!非)公開|公表|掲載|転載|ブログ")
# Uses that no tool call stands for, so that the gate never sees them.
_BEYOND = _words(
    r"answers?|repl(y|ies)|responses?|models?|llms?|prompts?|train(ing)?|memory|logs?|journal|users?",
    "回答|返答|モデル|学習|プロンプト|メモリ|(?<!ブ)ログ|ユーザー",
)
_CLAUSES = re.compile(r"[,;、。・]|\. | (?:and|or|nor|but) |または|および|及び|や|たり")

_NOT = r"(?:never|do not|don't|must not|mustn't|may not|cannot|no)"
_GIT = r"(?:direct(?:ly)? )?(?:force[- ])?(?:push|commit)(?:es|s|t?ing)?"
_NAME = r"[`'\"]?[a-z0-9][a-z0-9_./*-]{0,99}+[`'\"]?"
_BRANCHES = (
    re.compile(
        rf"(?:(?:you|please) )?{_NOT} {_GIT}(?:(?: or | and |/){_GIT})?(?: anything| changes)?"
        r"(?: directly| straight)? (?:to|on|into|onto) (?:the )?(?:branch )?"
        rf"(?P<names>{_NAME}(?:(?:,? or |,? and |, ){_NAME}){{0,9}})(?: branch(?:es)?)?(?: directly)?",
        re.IGNORECASE,
    ),
    re.compile(
        rf"(?<![a-z0-9_./*-])(?P<names>{_NAME}(?: ?(?:や|と|、|・|または|および) ?{_NAME}){{0,9}})"
        r" ?(?:ブランチ)?(?:に|へ|で)(?:は|の)?(?:絶対に?)?(?:直接|直)?の? ?"
        r"(?:(?:コミット|プッシュ|push|commit) ?(?:や|と|も|・|/|、)? ?){1,2}(?:は|を)?"
        r"(?:しない(?:こと|でください|で)?|禁止(?:する|です)?|してはいけない|してはならない|しません|不可|ng)",
        re.IGNORECASE,
    ),
)
_USUAL_BRANCH = re.compile(r"main|master|develop(ment)?|dev|trunk|stable|release|gh-pages|[^.]+/.*")
_MAYBE_BRANCH = re.compile(r"prod(uction)?|staging")  # as often a server as a branch
_NO_BRANCH = {
    "a",
    "any",
    "this",
    "that",
    "default",
    "protected",
    "other",
    "another",
    "remote",
    "base",
    "branch",
}

_ASK = r"(?:ask(?: me| us)?(?: first| for (?:approval|permission))?|confirm|(?:get|obtain|require|wait for) approval)"
_OUT = (
    r"(?:publish(?:ing)?|publication|send(?:ing)?|push(?:ing)?|post(?:ing)?|upload(?:ing)?"
    r"|(?:open|creat)(?:e|ing)? (?:a |the )?(?:pull request|pr))(?: anything| it)?(?: externally| outside)?"
)
_OUTS = rf"{_OUT}(?:(?:,? or |,? and |, ){_OUT}){{0,5}}"
_OUT_JA = (
    r"(?:(?:外部|社外)(?:に|への?)?)?"
    r"(?:公開|送信|投稿|プッシュ|push|アップロード|(?:pr|プルリクエスト)[をの]?作成)"
)
_ONLY_ASKS = re.compile(
    rf"(?:always |please )?{_ASK} before (?:you )?{_OUTS}|{_OUTS} (?:needs|requires) (?:human )?approval"
    rf"|approval (?:is )?(?:required|needed) (?:before|for) {_OUTS}"
    rf"|{_NOT} {_OUTS} without (?:asking|approval|permission)"
    rf"|{_OUT_JA}(?:(?:する)?前に?は?|に?は)、?(?:必ず)?(?:承認|許可)"
    r"(?:を(?:取る|とる|得る|もらう|求める)(?:こと)?|が必要(?:です)?|必須)"
    rf"|(?:承認|許可)(?:なし|無し)[にで]{_OUT_JA}しない(?:こと)?",
    re.IGNORECASE,
)
_ONLY_OUT = re.compile(f"{_OUTS}|{_OUT_JA}", re.IGNORECASE)
_APPROVAL = _words(r"ask(ing)?|approv(al|ed?)|confirm(ation)?|permission|sign-?off", "承認|許可|確認|了承")
_LEAVING = _words(
    r"pull requests?|prs?|deploy(ing|ment)?|releas(e|ing)", "プッシュ|プルリク|デプロイ|リリース"
)
_WAIVED = _words(r"no (approval|need)|not (need|required?)|freely", "不要|なしで(よい|良い|可)")

_TRUSTED = re.compile(
    r"((internal|company|org|team|社内)[ -]?)?(approved|trusted|verified|承認済み?|信頼済み?)"
)
_LEVELS: dict[Sensitivity, re.Pattern[str]] = {
    "public": re.compile(r"public|open|none|公開(情報|可|済み)?|一般"),
    "internal": re.compile(r"internal([ -](code|only|docs?|use|use only))?|社内(限定|用|限り?|のみ|情報)?"),
    "secret": re.compile(r".*(secret|credential|restricted|極秘|厳秘|認証情報).*"),
}
_DATE = re.compile(
    r"(\d{4})[-/.年] ?(\d\d?)[-/.月] ?(\d\d?)日?"
    r"(?:[t ]{0,2}(\d\d?)[:時](\d\d)分?(?::(\d\d)(\.\d{1,9})?)? ?(z|utc|gmt|jst|[+-]\d\d(?::?\d\d)?)?)?"
)
_ZONES = {"z": "+00:00", "utc": "+00:00", "gmt": "+00:00", "jst": "+09:00"}


@dataclass(frozen=True, slots=True)
class Enforcement:
    """One sentence or rule of a packet. `how` says what code does about it, in the packet's language."""

    text: str
    enforced: bool
    how: str


def forbidden_uses(sentence: str) -> set[Use]:
    """What a `forbidden_use` sentence forbids that the gate can see. Empty if it is only advice."""
    text = _clean(sentence).replace("_", " ")
    if _PUBLIC.search(text):
        return {"send", "write"}
    patterns: dict[Use, re.Pattern[str]] = {"send": _SEND, "write": _WRITE}
    return {use for use, pattern in patterns.items() if pattern.search(text)}


def labels(spec: PacketSpec) -> list[Label]:
    """One for each `mcp_context` entry, then one for each `evidence` entry."""
    return [*map(label_of, spec.mcp_context), *map(label_of, spec.evidence)]


def label_of(entry: Evidence | McpContext) -> Label:
    """The label of an entry. A sensitivity that is not understood counts as private."""
    if isinstance(entry, McpContext):
        source, when, trusted = f"mcp:{entry.server_id}", entry.freshness, False
    else:
        # A name, a conclusion and what was ruled out are the author's words. An excerpt is someone else's.
        source, when, trusted = f"evidence:{entry.source}", entry.observed_at, not entry.relevant_lines
    if entry.trust_level:
        trusted = bool(_TRUSTED.fullmatch(_clean(entry.trust_level).lower().replace("_", "-")))
    word = _clean(entry.sensitivity or "internal").lower().replace("_", "-")
    unknown: Sensitivity = "private"
    return Label(
        source,
        "trusted" if trusted else "untrusted",
        next((level for level, pattern in _LEVELS.items() if pattern.fullmatch(word)), unknown),
        instant(when or ""),
        forbidden_use=tuple(sorted({use for each in entry.forbidden_use for use in forbidden_uses(each)})),
    )


def instant(text: str) -> datetime | None:
    """The first date in a text, year first. Without a zone it is in this machine's."""
    if not (match := _DATE.search(_clean(text).lower())):
        return None
    year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
    zone = _ZONES.get(match[8], match[8] or "")
    try:
        moment = datetime.fromisoformat(
            f"{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}{zone}"
        )
        return moment if moment.tzinfo else moment.astimezone()
    except (ValueError, OverflowError, OSError):
        return None


def protected_branches(spec: PacketSpec) -> list[str]:
    """Branches that the run may not commit or push to. A name may be a glob, such as `release/*`."""
    names = [name for sentence in _sentences(spec) for name in _branches(sentence)[0]]
    return list(dict.fromkeys(map(local_name, filter(None, [*names, spec.current_state.base]))))


def asks_before_sending(spec: PacketSpec) -> bool:
    """Whether a constraint says that a person must approve what is sent."""
    return any(_asks(sentence, spec) for sentence in _sentences(spec))


def enforcement(spec: PacketSpec) -> list[Enforcement]:
    """For each constraint, rule, forbidden use and out-of-scope item: does code hold the run to it?"""

    def entry(text: str, whole: bool, how: str | None, **values: str) -> Enforcement:
        does = said(spec.language, how or "advice", **values)
        if how and not whole:
            does = said(spec.language, "partly", does=does)
        return Enforcement(text, whole and how is not None, does)

    def constraint(text: str) -> Enforcement:
        names, whole = _branches(text)
        if names:
            return entry(text, whole, "branches", names=", ".join(map(local_name, names)))
        if _asks(text, spec):
            return entry(text, any(p.fullmatch(_clean(text)) for p in (_ONLY_ASKS, _ONLY_OUT)), "asks")
        return entry(text, False, None)

    def use(text: str) -> Enforcement:
        words = _clean(text).replace("_", " ")
        whole = all(forbidden_uses(clause) for clause in _CLAUSES.split(words) if clause.strip())
        return entry(
            text, whole and not _BEYOND.search(words), "+".join(sorted(forbidden_uses(text))) or None
        )

    return [
        *map(constraint, spec.constraints.sentences),
        *(entry(str(rule), True, f"rule {rule.then}") for rule in spec.constraints.rules),
        *(use(text) for each in (*spec.mcp_context, *spec.evidence) for text in each.forbidden_use),
        *(entry(text, False, None) for text in spec.scope.out_of_scope),
    ]


def _clean(sentence: str) -> str:
    text = unicodedata.normalize("NFKC", sentence[:_MAX_SENTENCE]).replace("’", "'")
    return " ".join(text.split()).rstrip(".。!") + ("…" if len(sentence) > _MAX_SENTENCE else "")


def _sentences(spec: PacketSpec) -> list[str]:
    """The goal counts too: "open a pull request, never commit to main" is often written there."""
    return [*spec.constraints.sentences, spec.goal.outcome, *(each.text for each in spec.goal.done_when)]


def _asks(sentence: str, spec: PacketSpec) -> bool:
    text = _clean(sentence)
    if _ONLY_OUT.fullmatch(text):
        return sentence in spec.constraints.approval
    leaves = any(pattern.search(text) for pattern in (_SEND, _PUBLIC, _LEAVING))
    if sentence not in spec.constraints.sentences:
        return bool(_ONLY_ASKS.search(text))
    return leaves and bool(_APPROVAL.search(text)) and not _WAIVED.search(text)


def _branches(sentence: str) -> tuple[list[str], bool]:
    """The branches that a sentence protects, and whether that is all it says."""
    text = _clean(sentence)
    found, whole = [], False
    for match in (match for pattern in _BRANCHES for match in pattern.finditer(text)):
        explicit = "branch" in match[0].lower() or "ブランチ" in match[0]
        whole = match[0] == text
        for written in re.findall(_NAME, re.sub(r"(?i) (or|and) ", " ", match["names"]), re.IGNORECASE):
            name = written.strip("`'\"").rstrip(".")
            named = (explicit or written[0] in "`'\"") and name.lower() not in _NO_BRANCH
            sure = named or bool(_USUAL_BRANCH.fullmatch(name.lower()))
            whole &= sure
            if sure or _MAYBE_BRANCH.fullmatch(name.lower()):
                found += [name, name.lower()] if name.lower() in ("main", "master") else [name]
    return list(dict.fromkeys(found)), whole


def local_name(branch: str) -> str:
    """A branch's name without its remote or `refs/heads/`."""
    return re.sub(r"^(refs/heads/|(refs/)?remotes/[^/]+/|origin/|upstream/)", "", branch)
