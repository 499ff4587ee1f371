"""Tells, in English and Japanese, whether YAML's `#` or `,` has cut a sentence that was written without quotes."""

from __future__ import annotations

import re
from typing import Literal

Verdict = Literal["cut", "doubt"] | None
"""Nearly surely cut, perhaps cut, or surely whole."""

# No sentence ends with one of the first, and few with one of the second.
_UNFINISHED = re.compile(r"(?<![\w'./-])(the|(?-i:an?)|every|and|or|containing)$|[を、]$", re.IGNORECASE)
_DANGLING = re.compile(
    r"(?<![\w'./-])(the|(?-i:a)|an|any|each|every|of|with|without|by|to|into|(?<!log )(?<!sign )in|at|from|as"
    r"|and|or|like|until|before|after|than|no|never|using|adding|containing|contains?)$"
    r"|(?<!\w)(marked|named|called|tagged|labell?ed|prefixed|starting|beginning|saying)$"
    r"|(^|not |n't |never |always )(add|remove|delete|use|write|keep|leave|insert|put|avoid|strip|touch)$"
    r"|([はをがや、]|(?<!も)の|(?<![こあ])と)$",
    re.IGNORECASE,
)
_PRAGMA = re.compile(r"noqa|nosec|(type|pragma|pylint|pyright|fmt|ruff):|(signs?|characters?|symbols?)\b")
_PARTICLE = r"((から|[ではがのにへやと])(?![ぁ-ん])|を)"
_CONTINUES = re.compile(rf"#+ ?({_PARTICLE}|[,)、。）」])|#[\w-]+ {_PARTICLE}")
_NUMBERED = re.compile(
    r"(?<![a-z])(prs?|mrs?|requests?|issues?|tickets?|bugs?|orders?|invoices?|rooms?|チケット|注文|課題|プルリク)$",
    re.IGNORECASE,
)
_REMINDER = re.compile(
    r"#+(todo|tbd|fixme|xxx|note|none|optional|n/a|未定|なし|後で|あとで)(?![a-z-])", re.IGNORECASE
)
_PAIRS = (("(", ")"), ("（", "）"), ("「", "」"), ("[", "]"), ("{", "}"))
_NO_TEXT = re.compile(r"[-+$¥]?\d[\d_.,:/+TZ%-]*|true|false|yes|no|on|off|null|~|\w+://\S+", re.IGNORECASE)
_CHOICE = re.compile(r"[a-z]+|Critical|High|Medium|Low|Info")
_NAME = re.compile(r"[!-~]*[/@._*$-][!-~]*[^\W_]|\S+[/*}]", re.ASCII)
_SUBORDINATE = re.compile(r"(Until|Unless|If|When|While|Before|After|Without|Except) ")
_PROHIBITION = re.compile(r"(Never|Do not|Don't|No|Ask) ")
_CONJUNCTION = re.compile(r"(and|or|nor|but|unless|except|until|even|including|especially) ")
_BAN_OF_NAME = re.compile(r"[!-~]+ ?[にへはをで].*(ない|禁止)(こと)?")
_SHORT = re.compile(r"\S+( (or|and) \S+)?")


def comment_cuts(value: str, gap: int, comment: str, is_prose: bool) -> Verdict:
    """Whether `comment`, which stands `gap` spaces after an unquoted value, is the rest of it.

    Two spaces before the `#` and one after it always make a comment. In a field that `is_prose`, even one word
    may be the start of a sentence. Elsewhere one word is taken for a name or a choice.
    """
    words = comment.lstrip("#")
    is_spaced, words, end = not words[:1].strip(), words.strip(), value[-20:]
    if _NO_TEXT.fullmatch(value) and not (is_prose and value == "No"):
        return None
    is_name = len(value) < 500 and _NAME.fullmatch(value)
    if (is_name and is_spaced and "/" in value) or (not is_prose and (is_name or _CHOICE.fullmatch(value))):
        return None
    if gap > 1:
        return "doubt" if not is_spaced and words[:1].isdigit() else None
    is_number = re.match(r"\d+(?![\d./-]*[./-]\d)" + r"$" * is_spaced, words)
    if (
        closes(value, comment)
        or _UNFINISHED.search(end)
        or _CONTINUES.match(comment)
        or (is_number and (_NUMBERED.search(end) or (_SUBORDINATE.match(value) and "," not in value)))
        or (_DANGLING.search(end) and (not is_spaced or not words or _PRAGMA.match(words)))
    ):
        return "cut"
    return None if is_spaced and value[-1] in ".?!。？！" else "doubt"


def comment_replaces(comment: str, needs_value: bool) -> Verdict:
    """Whether a comment that stands where a value would was meant as the value."""
    if not comment.lstrip("#")[:1].strip() or _REMINDER.match(comment):
        return None
    return "cut" if needs_value or re.match(r"#\d+ ", comment) else "doubt"


def closes(value: str, comment: str) -> bool:
    """Whether the comment closes a quote or a bracket that the value has opened."""
    is_quoting = any(value.count(mark) % 2 and comment.count(mark) % 2 for mark in '"`')
    return is_quoting or any(
        value.count(left) > value.count(right) and right in comment for left, right in _PAIRS
    )


def comma_cuts(before: str, between: str, after: str, is_prose: bool) -> Verdict:
    """Whether two unquoted neighbours in `[...]` are one number or one sentence."""
    if between == "," and re.search(r"(?<![\d.])\d{1,3}$", before[-4:]) and re.match(r"\d{3}(?!\d)", after):
        if after[0] == "0" or before[0] in "$¥￥€£" or (is_prose and " " in before):
            return "cut"
        return "doubt" if is_prose else None
    if is_prose and before.isascii() and " " not in before and _BAN_OF_NAME.fullmatch(after[:200]):
        return "doubt"
    if not (is_prose and " " in before and after[:1].islower()):
        return None
    is_joined = _CONJUNCTION.match(after)
    if _SUBORDINATE.match(before) or (_PROHIBITION.match(before) and (is_joined or _SHORT.fullmatch(after))):
        return "cut"
    return "doubt" if is_joined else None
