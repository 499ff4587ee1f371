"""Tells, in English and Japanese, whether YAML's `#` or `,` has cut a sentence that was written without quotes."""

from __future__ import annotations

import re

# A sentence does not end with one of these, so the `#` after it belongs to the sentence.
_DANGLING = re.compile(
    r"(?<![\w'./-])(the|(?-i:a)|an|any|each|every|of|with|without|by|to|into|(?<!log )(?<!sign )in|at|from|as"
    r"|and|or|like|until|after|than|no|never|using|adding|containing|contains?)$"
    r"|(?<!\w)(marked|named|called|tagged|labell?ed|prefixed|starting|beginning|saying)$"
    r"|(^|not |n't |never |always )(add|remove|delete|use|write|keep|leave|insert|put|avoid|strip|touch)$"
    r"|([はをがや、]|(?<!も)の|(?<![こあ])と)$",
    re.IGNORECASE,
)
_CONTINUES = re.compile(
    r"noqa|nosec|(type|pragma|pylint|pyright|fmt|ruff):|(signs?|characters?|symbols?)\b"
    r"|(から|[ではがのにへやと])(?![ぁ-ん])|を|記号|[,)、。）」]"
)
_PAIRS = (("(", ")"), ("（", "）"), ("「", "」"), ("[", "]"), ("{", "}"))
_NO_TEXT = re.compile(r"[-+$¥]?\d[\d_.,:/+TZ%-]*|true|false|yes|no|on|off|null|~|\w+://\S+", re.IGNORECASE)
_NAME = re.compile(r"[a-z]+|Critical|High|Medium|Low|Info|[!-~]*[/@._*$-][!-~]*[^\W_]|[!-~]+[/*}]", re.ASCII)
_SUBORDINATE = re.compile(r"(Until|Unless|If|When|While|Before|After|Without|Except) ")
_PROHIBITION = re.compile(r"(Never|Do not|Don't|No|Ask) ")
_CONJUNCTION = re.compile(r"(and|or|nor|but|unless|except|until|even|including|especially) ")
_SHORT = re.compile(r"\S+( (or|and) \S+)?")


def comment_cuts(value: str, gap: int, comment: str, is_prose: bool) -> bool:
    """Whether `comment`, which stands `gap` spaces after an unquoted value, is probably the rest of it.

    Two spaces before the `#` and one after it always make a comment. In a field that `is_prose`, even one word
    may be the start of a sentence. Elsewhere one word is taken for a name or a choice.
    """
    words = comment.lstrip("#")
    is_spaced, words = not words[:1].strip(), words.strip()
    if is_spaced and gap > 1:
        return False
    is_number = words[:1].isdigit()
    if not value:
        return is_number or not is_spaced
    if _NO_TEXT.fullmatch(value) and not (is_prose and value == "No"):
        return False
    if not is_prose and len(value) < 500 and _NAME.fullmatch(value):
        return False
    if is_number or _DANGLING.search(value[-20:]) or _is_open(value):
        return True
    return gap == 1 and (not is_spaced or not words or bool(_CONTINUES.match(words)))


def comma_cuts(before: str, between: str, after: str) -> bool:
    """Whether two unquoted neighbours in `[...]` are probably one sentence."""
    if " " in before and between == "," and before[-1].isdigit() and re.match(r"\d{3}(?!\d)", after):
        return True
    if not (" " in before and after[:1].islower()):
        return False
    is_listed = _PROHIBITION.match(before) and _SHORT.fullmatch(after)
    return bool(is_listed or _SUBORDINATE.match(before) or _CONJUNCTION.match(after))


def _is_open(value: str) -> bool:
    is_quoting = any(value.count(mark) % 2 for mark in '"`')
    return is_quoting or any(value.count(left) > value.count(right) for left, right in _PAIRS)
