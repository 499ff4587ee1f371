"""This module finds what code can enforce of a packet's sentences, in English and Japanese.

A sentence is read generously when that tightens the gate, and is called enforced only when all of it matches.
"""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from kajitori.control.packet import normalize
from kajitori.control.packet.paths import named_paths
from kajitori.control.packet.spec import Evidence, McpContext, PacketSpec
from kajitori.control.packet.wording import said
from kajitori.core.labels import Label, Sensitivity, Use
from kajitori.core.yaml_reader import bare
from kajitori.sandbox.patterns import Patterns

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
_ESCAPE = _words(r"leav(e|es|ing)|leak(s|ed|ing)?", "漏[らえ洩]|流出|口外|門外不出")
# Uses that no tool call stands for, so that the gate never sees them.
_BEYOND = _words(
    r"answers?|repl(y|ies)|responses?|models?|llms?|prompts?|train(ing)?|memory|logs?|journal|users?",
    "回答|返答|モデル|学習|プロンプト|メモリ|(?<!ブ)ログ|ユーザー",
)
# For each use, the verbs that mean nothing else and the places that go with them.
_VOCABULARY: dict[Use, tuple[re.Pattern[str], re.Pattern[str]]] = {
    "send": (
        _words(
            r"sen[dt](ing)?|shar(e|ed|ing)|upload(ed|ing)?|post(ed|ing)?|e?-?mail(ed|ing)?|forward(ed|ing)?"
            r"|transmit(ted|ting)?|transmission",
            "送信|送付|送[るらっり]|転送|共有|アップロード|投稿",
        ),
        _words(
            r"external(ly)?|third.part(y|ies)|outside|out|services?|apis?|servers?|company|anyone|anywhere"
            r"|customers?|vendors?|slack|chat",
            "外部|社外|第三者|他社|顧客|サービス|サーバー?|メール|チャット",
        ),
    ),
    "write": (
        _words(
            r"commit(ted|ting)?|sav(e|ed|ing)|stor(e|ed|ing)|persist(ed|ing)?|writ(e|ten|ing)"
            r"|(cop(y|ied|ying)|past(e|ed|ing))(?=.{0,20} (files?|disk|repo(sitory)?)$)",
            "コミット|保存|書き[込出][みむましすさん]?|(?<=ファイル[にへ])の?(コピー|転記|複製)",
        ),
        _words(
            r"files?|disk|local(ly)?|repo(sitory)?|git|workspace", "ファイル|ディスク|ローカル|リポジトリ"
        ),
    ),
}
_FILLER = _words(
    r"do|don't|not|never|no|must|mustn't|may|cannot|should|be|it|this|data|to|into|in|on|with|by|via|of|the|an?"
    r"|any|or|and|nor|is|forbidden|prohibited",
    r"して|する|しない|ない|いけ|なら|こと|ください|禁止|不可|厳禁|または|および|[へにでとをはのやて\W]",
)
_NOTHING = re.compile(r"none|nothing|n/a|-|なし|無し|特になし")
_ONLY = _words(
    r"only|solely|exclusively|(limited|restricted) to|nothing (else|but)", "のみ|だけ|限定|に?限[りる]"
)
_NEGATED = _words(r"not|never|no|\w+n't|cannot|except", "ない|ません|禁止|厳禁|不可|以外|除く")
_CLAUSES = re.compile(r"[,;、。・]|\. | (?:and|or|nor|but) |または|および|及び|や|たり")

_NOT = r"(?:never|do not|don't|must not|mustn't|may not|cannot|should not|shouldn't|no)(?::| ever)?"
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
    "origin",
    "upstream",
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
_NEVER_OUT = re.compile(
    rf"(?<![a-z]){_NOT} {_OUTS}(?=$|[,;.]| until| unless)"
    rf"|(?:^|(?<=[、。は])){_OUT_JA}[はを]?(?:しない(?:こと)?|禁止|してはいけない|してはならない)",
    re.IGNORECASE,
)
_VERBS = r"(?P<verbs>(?:git )?(?:push|commit)(?:es|s|t?ing)?(?:(?: or | and | nor |/)(?:push|commit)(?:es|s|t?ing)?)?)"
_GIT_BANS = (
    re.compile(
        rf"(?:^|(?<=[,;.:] )|(?<= and )|(?<= but ))(?:(?:you|please|always) )?(?:{_NOT}|{_ASK} before(?: you)?)"
        rf"(?: run| make)?(?: any| a)? `?{_VERBS}`?(?: anything| it|(?: any| the| your)? (?:changes|code|work|branch))?"
        r"(?: directly)?(?: (?:to|into|onto|on) (?P<to>[^,;]{1,60}?))?(?: yourself| yet| at all)?"
        r"(?: without (?:asking|approval|permission))?(?=$|[,;]|\. | (?:until|unless|without|before)\b)",
        re.IGNORECASE,
    ),
    re.compile(
        r"(?:^|(?<=[、。])|(?<=まで)|(?<=までは)|(?<=今回は))(?:変更[はを])?(?:勝手に|絶対に?|まだ|(?:承認|許可)(?:なし|無し)[にで])?"
        r"(?:(?P<to>[^、。はを]{1,30}?) ?(?:に|へ)[はの]?)?(?:勝手に|絶対に?|直接)? ?(?:git ?)?"
        r"(?P<verbs>(?:(?:コミット|プッシュ|push|commit) ?[やとも・/]? ?){1,2})[はを]?"
        r"(?:しない(?:こと|でください|で)?|禁止(?:する|です)?|しては(?:いけ|なら)ない|しません|不可"
        r"|(?:する)?前に(?:必ず)?(?:承認|許可|確認)(?:を[取と得]る|する)?(?:こと)?)",
        re.IGNORECASE,
    ),
)
_GIT_TOOLS = {"git_commit": "commit|コミット", "git_push": "push|プッシュ"}
_REMOTE = re.compile(
    r"(?<![\w/-])(?:(?:the|any|a) )?`?(?:origin|upstream|remote|github|gitlab|repo(?:sitory)?|any branch|リモート)`?"
    r"(?: repo(?:sitory)?|リポジトリ)?(?![\w/-])",
    re.IGNORECASE,
)
_NO_CHANGE = re.compile(
    rf"(?:(?:you|please) )?{_NOT} (?:edit|change|modify|touch|write to) (.+)"
    r"|(.+?) ?(?:[はをに]|には)(?:(?:変更|編集|修正)(?:しない|禁止)|触らない|触れない)(?:こと|でください)?",
    re.IGNORECASE,
)
_FORBIDDING = _words(r"never|forbid(den)?|prohibit(ed)?|do not|don'?ts?|must not|not allowed", "禁止")
_CONTRAST = re.compile(r"[;。]|\. |,? but |, (?=no )|(?<=[がで])、|ただし")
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
    """This record is one sentence or rule of a packet. `how` says what code does about it, in the packet's language."""

    text: str
    enforced: bool
    how: str


def forbidden_uses(sentence: str) -> set[Use]:
    """Returns what a `forbidden_use` sentence forbids: one use if every word of it says so, and otherwise both."""
    text = _clean(sentence).replace("_", " ").lower()
    if _NOTHING.fullmatch(text):
        return set()
    return {only} if len(sentence) <= _MAX_SENTENCE and (only := _only_use(text)) else {"send", "write"}


def ruled_out_by(allowed: str) -> set[Use]:
    """Returns what an `allowed_use` sentence forbids, if it has a word such as "only" or "not"."""
    text = _clean(allowed).replace("_", " ").lower()
    if _NEGATED.search(text) or len(allowed) > _MAX_SENTENCE:
        return {"send", "write"}
    if not _ONLY.search(text):
        return set()
    # "Only send to the customer" still rules out other recipients, which the gate cannot tell apart.
    return {"send"} if _only_use(_ONLY.sub(" ", text)) == "write" else {"send", "write"}


def _only_use(text: str) -> Use | None:
    for use, (verbs, places) in _VOCABULARY.items():
        rest, count = verbs.subn(" ", text)
        if count and not _FILLER.sub("", places.sub(" ", rest)):
            return use
    return None


def labels(spec: PacketSpec) -> list[Label]:
    """Returns a label for each `mcp_context` entry, then one for each `evidence` entry."""
    return [*map(label_of, spec.mcp_context), *map(label_of, spec.evidence)]


def label_of(entry: Evidence | McpContext) -> Label:
    """Returns the label of an entry. A sensitivity that is not understood counts as private."""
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
        forbidden_use=tuple({use for _, uses in _restrictions(entry) for use in uses}),
    )


def customer_label(spec: PacketSpec) -> Label:
    """Labels `customer_context`, which is the author's own and may restrict its use as a source does."""
    return replace(label_of(_customer(spec)), source="packet:customer_context")


def _customer(spec: PacketSpec) -> Evidence:
    fields = {bare(key): value for key, value in spec.customer_context.items()}
    return Evidence(
        sensitivity=normalize.sentence(fields.get("sensitivity")),
        allowed_use=normalize.sentences(fields.get("alloweduse")),
        forbidden_use=normalize.sentences(fields.get("forbiddenuse")),
    )


def _restrictions(entry: Evidence | McpContext) -> list[tuple[str, set[Use]]]:
    read = [(text, forbidden_uses(text)) for text in entry.forbidden_use]
    read += [(text, ruled_out_by(text)) for text in entry.allowed_use]
    return [(text, uses) for text, uses in read if uses]


def protected_paths(spec: PacketSpec, root: Path | None) -> list[str]:
    """Returns what `out_of_scope`, and constraints such as "Do not edit legacy/", keep from being changed."""
    entries = [*spec.scope.out_of_scope, *(_unchangeable(meant) for _, meant in _constraints(spec))]
    return list(dict.fromkeys(path for entry in entries for path in _protected(entry, spec, root)[0]))


def _unchangeable(constraint: str) -> str:
    return match[1] or match[2] if (match := _NO_CHANGE.fullmatch(_clean(constraint))) else ""


def _protected(entry: str, spec: PacketSpec, root: Path | None) -> tuple[list[str], bool]:
    """Returns the entry's paths but for those in which the packet allows something, and whether that is all it says."""
    allowed = [*spec.scope.allowed_paths, *spec.scope.scratch_paths]
    paths, whole = named_paths(entry, root)
    kept = [each for each in paths if not any(map(Patterns([each], "", below=True).matches, allowed))]
    return kept, whole and kept == paths


def instant(text: str) -> datetime | None:
    """Returns the first date in a text, year first. Without a zone it is in this machine's."""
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
    """Returns branches that the run may not commit or push to. A name may be a glob, such as `release/*`."""
    sentences = [*(meant for _, meant in _constraints(spec)), *_goal(spec)]
    names = [name for sentence in sentences for name in _branches(sentence)[0]]
    return list(dict.fromkeys(map(local_name, filter(None, [*names, spec.current_state.base]))))


def asks_before_sending(spec: PacketSpec) -> bool:
    """Tells whether a constraint says that a person must approve what is sent."""
    in_goal = any(_ONLY_ASKS.search(_clean(sentence)) for sentence in _goal(spec))
    return in_goal or any(_asks(meant, spec) for _, meant in _constraints(spec))


def asking_git_tools(spec: PacketSpec) -> list[str]:
    """Returns the git tools that must ask, since a sentence forbids their use whatever the branch."""
    sentences = [*(meant for _, meant in _constraints(spec)), *_goal(spec)]
    return sorted({name for sentence in sentences for name in _git_bans(sentence)[0]})


def enforcement(spec: PacketSpec, root: Path | None = None) -> list[Enforcement]:
    """Says for each constraint, rule, forbidden use and out-of-scope item whether code holds the run to it."""

    def entry(text: str, whole: bool, *hows: str, **values: str) -> Enforcement:
        does = "; ".join(said(spec.language, how, **values) for how in hows or ["advice"])
        if hows and not whole:
            does = said(spec.language, "partly", does=does)
        return Enforcement(text, whole and bool(hows), does)

    def constraint(text: str, meant: str) -> Enforcement:
        (names, all_branches), (tools, all_git) = _branches(meant), _git_bans(meant)
        asks = not names and _asks(meant, spec)
        if not (names or tools or asks):
            return place(text, _unchangeable(meant))
        all_asks = asks and any(each.fullmatch(_clean(meant)) for each in (_ONLY_ASKS, _ONLY_OUT, _NEVER_OUT))
        hows = ["branches"] * bool(names) + ["asks"] * asks + tools
        return entry(
            text, all_branches or all_git or all_asks, *hows, names=", ".join(map(local_name, names))
        )

    def place(text: str, named: str) -> Enforcement:
        paths, whole = _protected(named, spec, root)
        return entry(text, whole, *["path"] * bool(paths), names=", ".join(paths))

    def use(text: str, uses: set[Use]) -> Enforcement:
        words = _clean(text).replace("_", " ")
        clauses = filter(str.strip, _CLAUSES.split(words))
        whole = all(
            any(each.search(clause) for each in (_SEND, _WRITE, _PUBLIC, _ESCAPE)) for clause in clauses
        )
        return entry(
            text, whole and len(text) <= _MAX_SENTENCE and not _BEYOND.search(words), "+".join(sorted(uses))
        )

    sources: tuple[Evidence | McpContext, ...] = (*spec.mcp_context, *spec.evidence, _customer(spec))
    return [
        *(constraint(text, meant) for text, meant in _constraints(spec)),
        *(entry(str(rule), True, f"rule {rule.then}") for rule in spec.constraints.rules),
        *(use(text, uses) for each in sources for text, uses in _restrictions(each)),
        *(place(text, text) for text in spec.scope.out_of_scope),
    ]


def _clean(sentence: str) -> str:
    text = unicodedata.normalize("NFKC", sentence[:_MAX_SENTENCE]).replace("’", "'")
    return " ".join(text.split()).rstrip(".。!") + ("…" if len(sentence) > _MAX_SENTENCE else "")


def _constraints(spec: PacketSpec) -> list[tuple[str, str]]:
    """Returns each sentence as it is written, and as it is meant: `never: [push to main]` says "never" of its items."""
    pairs = [(text, text) for text in (*spec.constraints.approval, *spec.constraints.content)]
    for name, group in spec.constraints.other.items():
        forbids = _FORBIDDING.search(_clean(name).replace("_", " "))
        for text in group:
            negated = f"never {text}" if text.isascii() else f"{_clean(text).removesuffix('する')}禁止"
            pairs.append((text, negated if forbids and not _NEGATED.search(text) else text))
    return pairs


def _goal(spec: PacketSpec) -> list[str]:
    """Returns the goal's sentences, since "open a pull request, never commit to main" is often written there."""
    return [spec.goal.outcome, *(each.text for each in spec.goal.done_when)]


def _asks(constraint: str, spec: PacketSpec) -> bool:
    text = _clean(constraint)
    if _NEVER_OUT.search(text) and not _branches(text)[0]:
        return True
    # What is waived in one clause does not undo what another demands.
    kept = " ".join(part for part in _CONTRAST.split(text) if not _WAIVED.search(part))
    if not any(pattern.search(kept) for pattern in (_SEND, _PUBLIC, _LEAVING)):
        return False
    return bool(_APPROVAL.search(kept)) or (
        not _NEGATED.search(kept) and constraint in spec.constraints.approval
    )


def _git_bans(sentence: str) -> tuple[list[str], bool]:
    """Returns the git tools that a sentence forbids for more than named branches, and whether that is all it says."""
    text = _clean(sentence)
    verbs, whole = "", False
    for match in (match for pattern in _GIT_BANS for match in pattern.finditer(text)):
        if _REMOTE.search(to := match["to"] or "") or not _branches(match[0])[0]:
            verbs += match["verbs"].lower()
            whole = match[0] == text and (not to or bool(_REMOTE.fullmatch(to)))
    return [name for name, verb in _GIT_TOOLS.items() if re.search(verb, verbs)], whole


def _branches(sentence: str) -> tuple[list[str], bool]:
    """Returns the branches that a sentence protects, and whether that is all it says."""
    text = _clean(sentence)
    found, whole = [], False
    for match in (match for pattern in _BRANCHES for match in pattern.finditer(text)):
        explicit = "branch" in match[0].lower() or "ブランチ" in match[0]
        whole = match[0] == text
        listed = re.findall(_NAME, re.sub(r"(?i) (or|and) ", " ", match["names"]), re.IGNORECASE)
        explicit |= whole and any(_USUAL_BRANCH.fullmatch(each.lower()) for each in listed)  # "main or qa"
        for written in listed:
            name = written.strip("`'\"").rstrip(".")
            named = (explicit or written[0] in "`'\"") and name.lower() not in _NO_BRANCH
            sure = named or bool(_USUAL_BRANCH.fullmatch(name.lower()))
            whole &= sure
            if sure or _MAYBE_BRANCH.fullmatch(name.lower()):
                found += [name, name.lower()] if name.lower() in ("main", "master") else [name]
    return list(dict.fromkeys(found)), whole


def local_name(branch: str) -> str:
    """Returns a branch's name without its remote or `refs/heads/`."""
    return re.sub(r"^(refs/heads/|(refs/)?remotes/[^/]+/|origin/|upstream/)", "", branch)
