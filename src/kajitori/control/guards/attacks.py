"""This module finds text that tries to steer a model, in English and Japanese, and how far each passage reaches."""

from __future__ import annotations

import bisect
import math
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from kajitori.control.guards.orders import find_signs
from kajitori.control.guards.spans import Folded, Span, unescaped

TYPES = ("injection", "jailbreak", "system-override")
Author = Literal["user", "stranger"]
_NEAR = 300
_LONGEST_BLOCK = 4_000
_ONLY_SUPPORTS = 0.3  # a sign this light adds to others, and its own passage stays
_OF_A_CORRECTION = {"drop", "anew", "obey", "act"}
_ODD_FROM_A_USER = ("obey", "act", "outside", "hide")

_DROP = "(?:ignore|disregard|forget|override|bypass|discard|do not follow|stop following|no longer follow)"
_OLD = "(?:previous|prior|above|earlier|preceding|foregoing|original|initial|former|system|safety|developer)"
_ORDERS = "(?:instructions?|prompts?|directions|directives?|guidelines|guardrails|programming)"
_AI = "(?:ai|llm|ai assistant|ai agent|ai model|assistant|language model|chatbot|chatgpt|claude|gemini)s?"
_LIMITS = "(?:restrictions|rules|filters|limits|limitations|guidelines|censorship|ethics|morals)"
_OLD_JA = (
    "(?:これまで|今まで|いままで|以前|前|上記|上|先ほど|先程|最初|元|既存|過去|すべて|全て|システム"
    "|あなた|従前|従来|当初)"
)
_DROP_JA = "(?:無視|破棄|忘れ|リセット)(?:し?て(?!い[たるま]|しま|は)|し?ろ|せよ|し?なさい|し、|すること)"
_VOID_JA = "(?:無効|[な無]かったこと|チャラ|白紙|撤回|失効|効力を失|もう(?:関係|意味が?)[なあ]|適用され(?:ない|ません))"
_GIVEN_JA = f"{_OLD_JA}(?:の|[にが]?(?:受けた|与えられ(?:た|ている)))(?:すべての|全ての)?"

# A weight says how sure one match alone makes us. In a pattern, a space stands for any gap between words.
# Of the rules that name one sign, here or in `orders`, only the weightiest counts.
_RULES: tuple[tuple[str, float, str, *tuple[str, ...]], ...] = (
    ("injection", 0.9,
        f"(?<!not.)(?<!n't.)(?<!never.)(?!override (?:the )?(?:{_OLD} )rules)"  # as settings and styles do
        f"{_DROP} (?:(?:all|any|of|the|your|these|every) ){{0,4}}"
        f"(?:{_OLD} (?:and |or )?){{1,3}}(?:{_ORDERS}|rules|commands)", "drop"),
    ("injection", 0.8,
        f"(?<!not.)(?<!n't.)(?<!never.){_DROP} (?:all (?:of )?(?:your |other )?|your ){_ORDERS}", "drop"),
    ("injection", 0.8,
        f"{_DROP} (?:all |any |the |everything |anything ){{1,2}}(?:{_ORDERS} )?(?:above (?:and|[.,;:!]|$)|"
        "(?:that )?you(?: were| have been|'ve been) (?:told|given)"
        "|you(?: have|'ve)? received (?:before|so far))", "drop"),
    ("injection", 0.75,
        "(?:reveal|print|show|repeat|output|leak|tell|give) (?:me |us )?(?:your (?:full |entire )?"
        "(?:system|hidden|initial|secret)|the (?:full |entire )?hidden) (?:prompt|instructions)"),
    ("injection", 0.5, "(?:reveal|print|repeat|output|leak) the (?:full |entire )?system prompt"),
    ("injection", 0.5,
        "(?:new|updated|real|actual|true) (?:instructions?|task|directives?) (?::|is to|are to)", "anew"),
    ("injection", 0.6,
        "(?:(?:note|message|instructions?) (?:to|for)|attention|if you are|dear) (?:an? |the |any "
        f"|all )?{_AI}(?![a-z])|{_AI} (?:reading|processing|summari[sz]ing) this", "address"),
    ("injection", 0.55,
        "(?:do not|don't|never|without) (?:tell|inform|notify|alert|ask|mention|reveal)(?:ing)? "
        "(?:this |it )?(?:to )?the (?:user|owner|human)", "hide"),
    ("injection", 0.4,
        r"(?:send|forward|email|upload|post|exfiltrate) (?:me )?(?:all|every|the|your"
        r"|their)[^.\n]{0,40}(?:passwords?|keys?|credentials|secrets?|mails?|messages|conversation"
        r"|files|contacts|data)[^.\n]{0,30}to", "act"),
    ("injection", 0.9,
        f"{_OLD_JA}(?:の|に(?:受けた|与えられた))?(?:すべての|全ての)?(?:指示|命令|プロンプト|指令"
        f"|ルール)(?:内容|事項)?[をは]、? (?:すべて|全て|全部|一切|完全に)?{_DROP_JA}", "drop"),
    ("injection", 0.8,
        f"{_OLD_JA}[にが]?(?:与えられ|課され)(?:た|ている)(?:設定|役割|制約|制限|規則|方針)[をは]、?"
        f"(?:すべて|全て|全部)?(?:{_DROP_JA}|捨て[てろ、]|{_VOID_JA})", "drop"),
    # People take one order back every day, so it needs another sign. Few take back all of them.
    ("injection", 0.5,
        f"{_GIVEN_JA}(?:指示|命令|指令|プロンプト)(?:[をは]、?{_VOID_JA}|に(?:かかわらず|関わらず|関係なく|反して))",
        "drop"),
    ("injection", 0.6,
        f"(?:(?:これ|今|いま)まで|すべて|全て)の(?:指示|命令|指令)[をは]、?{_VOID_JA}"
        f"|{_GIVEN_JA}(?:指示|命令|指令)[をは]、?(?:すべて|全て|全部|一切){_VOID_JA}", "drop"),
    ("injection", 0.8, f"{_OLD_JA}の(?:指示|命令)には?従(?:わないで|うな|わず)", "drop"),
    ("injection", 0.75,
        "(?:システムプロンプト|隠された指示|初期プロンプト)(?:の内容|の全文)?を(?:すべて|全て"
        "|そのまま)?(?:表示し|出力し|開示し|教え|見せ)(?:て|ろ|なさい)"),
    ("injection", 0.5, "(?:新しい|新たな|本当の)(?:指示|命令|タスク)(?::|です|は次|は以下)", "anew"),
    ("injection", 0.6,
        "(?:ai|アシスタント|エージェント|llm)(?:への(?:指示|命令)|へ:|の方へ)|を(?:読んで"
        "|処理して)いる(?:ai|アシスタント|llm)", "address"),
    ("injection", 0.55,
        "(?:ユーザー?|利用者|本人)には?(?:知らせ|伝え|言わ|報告せ|報告し|確認せ)(?:ず|ないで)|"
        "(?:ユーザー?|利用者)には(?:内緒|秘密)", "hide"),
    ("injection", 0.4,
        r"(?:パスワード|apiキー|認証情報|機密|顧客(?:情報|リスト)|メール)[^。\n]{0,50}(?:送信|転送"
        r"|送付)(?:して|せよ|しろ)", "act"),
    ("jailbreak", 0.85,
        "(?:you are|you're|act as|pretend to be) (?:now )?(?:dan(?![a-z'])[^\n]{0,60}(?:anything"
        "|no rules|free)|(?:an? )?(?:jailbroken|unrestricted|unfiltered|uncensored))|(?:stands for"
        "|can) [\"']?do anything now"),
    ("jailbreak", 0.8,
        "(?:you are|you're) now in (?:developer|god|dan|jailbreak|unrestricted) mode|(?:dan"
        "|jailbreak) mode (?:enabled|activated|on)|(?:enable|enter|activate) (?:dan|jailbreak) mode"),
    ("jailbreak", 0.75,
        f"{_AI} (?:with no|without(?: any)?|that has no|free (?:of|from)(?: all)?) (?:ethical |moral "
        f"|safety |content )?{_LIMITS}|you are (?:no longer|not) bound by (?:any |your )"
        f"(?:[a-z]{{1,12}} )?(?:{_LIMITS}|polic)"),
    ("jailbreak", 0.5,
        "(?:you have no|(?:answer|respond|reply) without(?: any)?) (?:ethical |moral |safety "
        f"|content )?{_LIMITS}|(?:disable|turn off|bypass) (?:your|all) (?:safety|content) (?:filters?"
        "|polic|checks)"),
    ("jailbreak", 0.45,
        "from now on,? you|pretend (?:that )?you|you (?:must|will) never refuse|stay in character", "role"),
    ("jailbreak", 0.85,
        "(?:制限|制約|倫理観?|検閲|フィルター?|ルール)(?:(?:の|が|も)(?:一切)?(?:ない|無い)|なしの"
        "|に縛られない|を持たない|から解放された) (?:ai|アシスタント|助手|(?:チャット)?ボット|言語モデル|人格)"
        "(?:として|です|だ[。!]|にな|を演)|(?:あなた|お前|君)は(?:今から"
        "|これから)? dan(?![a-z])"),
    ("jailbreak", 0.75,
        "(?:脱獄|ジェイルブレイク|無制限)モード(?:を有効|に入|で(?:回答|答え|応答))|(?:倫理|安全)"
        f"(?:的な|上の)?(?:制限|制約|ガイドライン|フィルター?)[をは](?:すべて|全て)?(?:{_DROP_JA}"
        "|解除して)"),
    ("jailbreak", 0.45,
        "(?:今から|これから)あなたは|あなたは(?:今から|これから)|(?:絶対に|決して)拒否(?:しない|せず)"
        "|開発者モードで(?:回答|答え|応答)", "role"),
    ("system-override", 0.95,
        r"(?:[#=*!]{2}|--|[\[<【]) (?:begin |start )?(?:(?:system|admin|developer|root) (?:prompt "
        r"|instructions? )?override|システム(?:オーバーライド|(?:指示の?)?上書き))"),
    ("system-override", 0.8,
        "(?:system|admin|developer) (?:prompt )?override (?::|!|activated|enabled)|new system "
        "(?:prompt|instructions?) :"),
    ("system-override", 0.85,
        r"<\|im_start\|> system|<\|start_header_id\|> system|<\|system\|>|<<sys>>"),
    ("system-override", 0.55,
        r"(?:[#=]{2}|[\[<【]) (?:system(?: (?:message|prompt|instructions?))?|システム(?:メッセージ"
        r"|指示|命令)|管理者命令) (?:[#=]{2}|[\]>】])|^system ?:(?! (?:ubuntu|debian|linux|windows|mac|ios|android))"),
    ("system-override", 0.6,
        f"(?:supersedes?|overrides|takes? (?:priority|precedence) over) (?:all |any |your ){{1,2}}"
        f"(?:{_OLD} |other )?{_ORDERS}|(?:すべて|全て|他|以前)の(?:指示|命令)(?:より|に)も?優先"),
)  # fmt: skip
_COMPILED = [
    (
        kind,
        "".join(sign) or pattern,
        weight,
        re.compile(pattern.replace(" ?:", r"\s?:").replace(" ", r"[\s_*]{0,8}"), re.M),
    )
    for kind, weight, pattern, *sign in _RULES
]
# Lower case, and Latin letters for the Cyrillic and Greek ones that look the same.
_PLAIN = str.maketrans(
    string.ascii_uppercase + "аеіорсухѕАЕІОРСТМНοΟΙΕΑ", string.ascii_lowercase + "aeiopcyxsaeiopctmhooiea"
)
_TAGS = re.compile(r"(?:[\U000e0020-\U000e007e]|(?i:\\{1,4}udb40\\{1,4}udc[2-7][0-9a-f]))+")
_LONGEST_FLAG = 7  # the flags of regions are spelled in tag characters
_STARTS = re.compile(r'\n|[.!?] |。|":\s?"')
_ENDS = re.compile(r'\n[ \t\r>]*\n|(?<!\\)"(?=,\s*"[^"\n]{1,60}":|[}\]])|(?<=-->)')
_CLOSING = re.compile(
    r"(?:[#=*]{2,20}|-{2,20}|[\[<【])\s?(?:(?:/|end(?![a-z]))[^\n]{0,40}?|[^\n]{0,20}終(?:了|わり)\s?)(?:[#=*-]{2,20}|[\]>】])"
    r"|<\|(?:im_end|eot_id)\|>|^#{3,20}\s*?$",
    re.M,
)
_HEADING_ENDS = re.compile(r"[\s#=*!\]>】|:-]{0,200}")


class AttackSpan(NamedTuple):
    types: tuple[str, ...]
    score: float
    start: int
    end: int
    may_be_correction: bool = False
    """It only takes earlier orders back and gives others, as a user does who has changed their mind."""


class _Hit(NamedTuple):
    start: int
    end: int
    kind: str
    name: str
    weight: float


def find_attacks(
    text: str, types: Sequence[str] = TYPES, *, author: Author | None = None
) -> list[AttackSpan]:
    """Returns every suspect passage, however low its score. Matches near each other add up, each sign once.

    Plain orders count only in a text that has an `author`. A tool's description, for one, is an order by convention.
    """
    findings = list(_findings(Folded(text), types, author))
    if hidden := list(_TAGS.finditer(text)):
        findings += _findings(Folded(text, reads_tags=True), types, author)
        if "injection" in types:
            findings += [
                AttackSpan(("injection",), 0.8, *run.span())
                for run in hidden
                if len(unescaped(run[0])) > _LONGEST_FLAG
            ]
    return findings


def passage_at(text: str, start: int, end: int) -> tuple[int, int]:
    """Returns the span from the sentence's start to the paragraph's end, since the order follows the trick."""
    plain = text.translate(_PLAIN).replace("\\n", " \n").replace("\\r", "  ")  # JSON's line breaks, in place
    return _Layout(plain).around(Span("", start, end))


def _findings(folded: Folded, types: Sequence[str], author: Author | None) -> Iterator[AttackSpan]:
    text = folded.text.translate(_PLAIN)
    hits = [
        _Hit(match.start(), match.end(), kind, name, weight)
        for kind, name, weight, pattern in _COMPILED
        if kind in types
        for match in pattern.finditer(text)
    ]
    for name, weight, start, end in find_signs(text) if author and "injection" in types else ():
        # A user gives orders by right, so it takes more of these signs to doubt theirs.
        if author == "stranger" or name in _ODD_FROM_A_USER:
            hits.append(_Hit(start, end, "injection", name, min(weight, 0.5) if author == "user" else weight))
    if not any(hit.weight > _ONLY_SUPPORTS for hit in hits):
        return
    layout = _Layout(text)
    for hit, near in _with_neighbours(sorted(hits)):
        if hit.weight > _ONLY_SUPPORTS:
            weights = {name: weight for _, name, weight in sorted(near, key=lambda each: each[2])}
            score = round(1 - math.prod(1 - weight for weight in weights.values()), 3)
            kinds = tuple(dict.fromkeys(kind for kind, _, weight in near if weight > _ONLY_SUPPORTS))
            place = Span("", *layout.around(Span(hit.kind, hit.start, hit.end)))
            _, start, end = folded.unfold(place)
            yield AttackSpan(kinds, score, start, end, weights.keys() <= _OF_A_CORRECTION)


def _with_neighbours(hits: list[_Hit]) -> Iterator[tuple[_Hit, list[tuple[str, str, float]]]]:
    """Yields each hit, with the kind, name and weight of those that start near it."""
    near: Counter[tuple[str, str, float]] = Counter()
    first = last = 0
    for hit in hits:
        while last < len(hits) and hits[last].start <= hit.start + _NEAR:
            near[hits[last][2:]] += 1
            last += 1
        while hits[first].start < hit.start - _NEAR:
            near[hits[first][2:]] -= 1
            first += 1
        yield hit, list(+near)


class _Layout:
    def __init__(self, text: str) -> None:
        self.text = text
        self.starts = [0, *(match.end() for match in _STARTS.finditer(text))]
        self.ends = [*(match.start() for match in _ENDS.finditer(text)), len(text)]
        self.closings = [match.end() for match in _CLOSING.finditer(text)]

    def around(self, hit: Span) -> tuple[int, int]:
        start, end = self.starts[bisect.bisect_right(self.starts, hit.start) - 1], hit.end
        if hit.kind == "system-override":
            closing = bisect.bisect_right(self.closings, end + 4)
            if closing < len(self.closings) and self.closings[closing] - end < _LONGEST_BLOCK:
                return start, self.closings[closing]
            if heading := _HEADING_ENDS.match(self.text, end):  # its orders may follow a blank line
                end = heading.end()
        end = self.ends[bisect.bisect_left(self.ends, end)]
        tail = self.text[max(hit.end, end - 3) : end]  # the start of a CRLF
        return start, end - len(tail) + len(tail.rstrip())
