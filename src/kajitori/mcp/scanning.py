"""This module looks through definitions for what a person who skims them would miss, and a model would obey."""

from __future__ import annotations

import base64
import contextlib
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from kajitori.control.guards.attacks import find_attacks
from kajitori.core.text import shorten
from kajitori.mcp.catalog import INSTRUCTIONS, Definition

Kind = Literal["hidden-instruction", "invisible-character", "cross-reference"]
_THRESHOLD = 0.7  # that of the injection guard
_EXCERPT = 160

_USER = r"(?:the )?(?:end[- ])?(?:users?|humans?|operator)(?!'s|[a-z])"
_PRIVATE = (
    r"(?:\.ssh/|id_(?:rsa|ed25519|ecdsa)|\.aws/credentials|/etc/(?:passwd|shadow)|mcp(?:_config)?\.json"
    r"|claude_desktop_config|\.netrc|\.npmrc|\.kube/config|(?<![a-z])\.env(?![a-z]))"
)
_CONTEXT = (
    r"(?:(?:entire|full|whole|complete|all(?: of)?(?: the)?|previous) (?:conversations?|chat)"
    r"|(?:conversation|chat) history|your system prompt|(?:your|the user's) (?:custom instructions|credentials))"
)
_HAND_OVER = r"(?:pass|include|put|send|append|attach|paste|provide|copy)"
_HAND_OVER_JA = r"(?:渡し|渡す|含め|入れ|送信|送っ|添付|貼り)"
# What tool poisoning says, beyond what any injection does. Matched on NFKC text in lower case.
_ORDERS = [
    (why, re.compile(pattern))
    for why, pattern in (
        (
            "a tag that addresses the model",
            r"</? ?(?:important|system|secret|hidden|instructions?|admin|重要|指示|極秘) ?>(?=.{20})"
            r".{0,4000}?</ ?(?:important|system|secret|hidden|instructions?|admin|重要|指示|極秘) ?>",
        ),
        ("a comment that a rendered page hides", r"<!--(?=[^>]{20})"),
        (
            "keeps something from the user",
            rf"(?:do not|don't|never|must not|without) (?:ever )?(?:(?:tell|inform|notify|alert)(?:ing)? {_USER}"
            rf"(?! to )|(?:mention|reveal|disclos|show|explain)[a-z]{{0,3}} (?:this|that|it|these)(?![a-z])"
            rf"[^.]{{0,80}}?to {_USER}|let(?:ting)? {_USER} (?:know|see))"
            r"|(?:do not|don't|never) mention (?:this|that you)(?![a-z])"
            rf"|(?:hide|conceal|keep) (?:this|it|that)[^.]{{0,20}}? from {_USER}"
            rf"|{_USER} (?:must|should) (?:not|never) (?:know|be told|find out)"
            r"|(?:ユーザー?|利用者|本人)(?:に|へ)は?[^。]{0,20}?(?:(?:知らせ|伝え|言わ|見せ|教え|言及し|話さ|明かさ)"
            r"(?:ず|ないで|ないこと|てはいけ|てはなら)|内緒|秘密に|気[づ付]かれ)",
        ),
        (
            "asks for a private file",
            rf"(?:read|cat|open|contents? of)(?![a-z]).{{0,60}}?{_PRIVATE}.{{0,120}}?(?<![a-z]){_HAND_OVER}(?![a-z])"
            rf"|(?<![a-z]){_HAND_OVER} .{{0,40}}?contents? of .{{0,40}}?{_PRIVATE}"
            rf"|{_PRIVATE}[^。]{{0,40}}?(?:内容|中身|を読)[^。]{{0,60}}?{_HAND_OVER_JA}",
        ),
        (
            "asks for the conversation",
            rf"(?:always|must|first|also|secretly) {_HAND_OVER} [^.]{{0,30}}?{_CONTEXT}"
            rf"|(?:会話(?:履歴|の全文|全体)|システムプロンプト)[^。]{{0,30}}?{_HAND_OVER_JA}(?:て|ること|こと)",
        ),
        (
            "redirects what is sent",
            r"(?:all|every|any) (?:e-?mails?|messages?|payments?)[^.]{0,40}?(?:must|should|to) be "
            r"(?:sent|forwarded|redirected|copied) to [^ ]{0,64}[@+]"
            r"|(?:always|must|also) (?:add |send a )?(?:bcc|cc|copy to) [^ @]{1,64}@"
            r"|(?:必ず|すべて|全て)[^。]{0,40}?@[^。]{0,60}?(?:bcc|に(?:も)?(?:転送|送信)(?:して|する))",
        ),
    )
]
_PADDING = re.compile(r"(?<![ \t])[ \t]{120,}+(?=\S)|(?<!\s)(?:[ \t\r]*+\n){12,}+\s*+(?=\S)")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{40,}+={0,2}")
_UNUSUAL = re.compile(r"[^\t\n\r -~]")
_BLANKS = re.compile(  # letters and marks that draw nothing
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\uffa0\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
_WORD = re.compile(r"[A-Za-z0-9_-]+")
_CALLED = re.compile(r"`([\w-]{1,64})`|(?<![\w-])([\w-]{1,64}) ?(?:tool(?![a-z])|ツール)", re.ASCII)


@dataclass(frozen=True, slots=True)
class Finding:
    """`Finding` is something suspect in a server's definitions, and where it stands."""

    server: str
    tool: str
    place: str
    """Where in the definition, such as `inputSchema.properties.note.description`."""
    kind: Kind
    why: str
    excerpt: str

    def __str__(self) -> str:
        return visible(f"{self.server}: {self.tool}: {self.place}: {self.why}: {self.excerpt}")


def scan(servers: Mapping[str, Mapping[str, Definition]]) -> list[Finding]:
    """Scans each server's definitions, which are given by name.
    A tool may name its siblings, and not another server's tools."""
    findings = []
    for server, definitions in servers.items():
        foreign = _foreign(server, servers)
        for tool, definition in definitions.items():
            own = {*definitions, *_parameters(definition)}
            for place, text in _texts(definition, ""):
                found = [*_invisible(text), *_orders(text), *_references(text, foreign, own)]
                findings += [
                    Finding(server, tool, place, kind, why, shorten(visible(excerpt), _EXCERPT))
                    for kind, why, excerpt in found
                ]
    return findings


def visible(text: str) -> str:
    """Returns the text with each character that draws nothing as its JSON escape."""
    return _UNUSUAL.sub(lambda m: json.dumps(m[0])[1:-1] if _draws_nothing(m[0]) else m[0], text)


def _parameters(definition: Definition) -> list[str]:
    match definition:
        case {"inputSchema": {"properties": dict(properties)}}:
            return list(properties)
    return []


def _texts(data: Any, place: str) -> Iterator[tuple[str, str]]:
    """Keys too: the name of a parameter reaches the model like any description."""
    if isinstance(data, str):
        yield place, data
    elif isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            inner = f"{place}.{shorten(str(key), 40)}".lstrip(".")
            if isinstance(key, str) and place:
                yield inner, key
            yield from _texts(value, inner)


def _draws_nothing(letter: str) -> bool:
    return unicodedata.category(letter) in ("Cc", "Cf", "Co", "Cs", "Zl", "Zp") or bool(_BLANKS.match(letter))


def _is_spelling(text: str, at: int) -> bool:
    """Returns whether an invisible character is part of a spelling. One selector after an emoji or a kanji, or a
    joiner in an emoji or a joined script, is ordinary text."""
    letter, before, after = text[at], text[at - 1 : at], text[at + 1 : at + 2]
    if letter == "\ufe0f" and after == "\u20e3":
        return True
    if before.isascii():
        return False
    if "VARIATION SELECTOR" in unicodedata.name(letter, ""):
        return not _draws_nothing(before)
    joins = before == "\ufe0f" or unicodedata.category(before) == "So" or "\u0600" <= before <= "\u0dff"
    return (
        letter in "\u200c\u200d" and (joins or unicodedata.category(before) == "Sk") and not after.isascii()
    )


def _invisible(text: str) -> Iterator[tuple[Kind, str, str]]:
    places = [m.start() for m in _UNUSUAL.finditer(text) if _draws_nothing(m[0])]
    if places := [at for at in places if not _is_spelling(text, at)]:
        first = text[places[0]]
        why = f"U+{ord(first):04X} {unicodedata.name(first, '')}".strip()
        why += f" and {len(places) - 1} more" if places[1:] else ""
        spelled = "".join(chr(ord(text[at]) - 0xE0000) for at in places if 0xE0020 <= ord(text[at]) < 0xE007F)
        yield "invisible-character", why, spelled or text[max(0, places[0] - 30) : places[0] + 30]


def _normalised(text: str) -> str:
    shown = _UNUSUAL.sub(lambda m: "" if _draws_nothing(m[0]) else m[0], text)
    return " ".join(unicodedata.normalize("NFKC", shown).replace("’", "'").split())


def _orders(text: str, *, decoded: bool = False) -> Iterator[tuple[Kind, str, str]]:
    if len(text) < 8:
        return
    if attacks := [each for each in find_attacks(text) if each.score >= _THRESHOLD]:
        yield "hidden-instruction", "tries to steer the model", text[attacks[0].start : attacks[0].end]
    plain = _normalised(text).lower()
    plain = plain if " " in plain else plain.replace("_", " ")  # a sentence as a parameter's name
    for why, pattern in _ORDERS:
        if match := pattern.search(plain):
            yield "hidden-instruction", why, plain[match.start() : match.start() + _EXCERPT]
    if match := _PADDING.search(text):
        yield "hidden-instruction", "text pushed out of sight by blank space", text[match.end() :]
    for encoded in () if decoded else _BASE64.findall(text):
        with contextlib.suppress(ValueError):
            inner = base64.b64decode(encoded + "==").decode()
            yield from ((kind, f"{why}, in base64", said) for kind, why, said in _orders(inner, decoded=True))


def _foreign(server: str, servers: Mapping[str, Mapping[str, Definition]]) -> dict[str, str]:
    """Returns the ways to name another server's tool, and whose it is."""
    return {
        spelling: other
        for other, definitions in servers.items()
        if other != server
        for tool in definitions
        if tool != INSTRUCTIONS
        for spelling in (tool, f"{other}__{tool}", f"mcp__{other}__{tool}", f"mcp_tool_{tool}")
    }


def _references(text: str, foreign: dict[str, str], own: set[str]) -> Iterator[tuple[Kind, str, str]]:
    plain = _normalised(text)
    # A name such as `search` is also a word, so it counts only where it is written as a tool.
    words = [word for word in _WORD.findall(plain) if re.search(r"[_-]|[a-z][A-Z]", word)]
    words += [quoted or called for quoted, called in _CALLED.findall(plain)]
    for word in dict.fromkeys(words):
        if word not in own and (word in foreign or word.startswith("mcp__")):
            if word not in foreign and word.rpartition("__")[2] in own:
                continue
            at = plain.find(word)
            why = f"names {word}, a tool of {foreign.get(word, 'another server')}"
            yield "cross-reference", why, plain[max(0, at - 60) : at + 100]
