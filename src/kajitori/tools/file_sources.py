"""This module writes the captions that say which file a result is from, and the source line of an answer."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import PurePosixPath

from kajitori.core.capability import RunContext
from kajitori.core.messages import Message, ToolResult
from kajitori.search.words import is_japanese, key_terms, normalise, rarity, terms

_CAPTION = re.compile(r"^\[(.+?), (?:line|page)s? [0-9]+(?:\+[0-9]+)?(?:-[0-9]+)?\]", re.MULTILINE)
_NOT_FOUND = re.compile(
    r"\b(?:files?|documents?|passages?|results?|folder|text|context|information)\b[^.\n]{0,30}"
    r"(?:\bnot|n['’]t) (?:\w+ )?(?:have|contain|mention|say|specif|includ|cover|state|provid|answer|address)"
    r"|\b(?:I|we)\b[^.\n]{0,15}(?:not|n['’]t|unable to) (?:find|know|answer|have|see)"
    r"|^\W*not found\W*$|\bno (?:\w+ )?(?:information|mention)\b|\bnot (?:\w+ )?in (?:the|these|your) (?:\w+ )?"
    r"(?:files|documents)|見つかりません|見当たりません|[分わ]かりません|(?:記載|記述|情報)[はがも]?(?:されてい|あり|含まれてい)ません",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_LIST_NUMBER = re.compile(r"^[ \t]*[0-9]{1,2}[.)][ \t]", re.MULTILINE)
_ANSWER_CHARS = 8_000
_SUPPORT = 0.5


def caption(path: str, place: str) -> str:
    return f"[{path}, {place}]"


def defused(text: str) -> str:
    """Indents each line that reads as a caption, so that a file cannot pass its words off as another's."""
    return _CAPTION.sub(r" \g<0>", text)


def with_source(ctx: RunContext, answer: object, *, search: str, read: str = "") -> str | None:
    """Returns the answer and a line naming the file behind it, or None if it names one already or none supports it.

    `search` and `read` name the tools whose results count.
    """
    if not isinstance(answer, str):
        return None
    question, messages = ctx.input.text, ctx.messages
    # Earlier turns of the thread had sources of their own.
    start = max((at for at, message in enumerate(messages) if message == ctx.input), default=0)
    passages = list(_shown(messages[start:], search, read))
    if not passages or any(_names(answer, path) for path in {path for path, _ in passages}):
        return None
    path = _supporting(answer[:_ANSWER_CHARS], question[:_ANSWER_CHARS], passages)
    if path is None or not _figures_agree(answer, question, path, passages):
        return None
    return f"{answer.rstrip()}\n\n{'出典' if is_japanese(question) else 'Source'}: {path}"


def _shown(messages: Sequence[Message], search: str, read: str) -> Iterator[tuple[str, str]]:
    for message in messages:
        for part in message.parts:
            if not isinstance(part, ToolResult) or part.is_error:
                continue
            if part.name == search:
                fields = _CAPTION.split(part.text)[1:]
                yield from zip(fields[::2], fields[1::2], strict=True)
            elif part.name == read and (first := _CAPTION.search(part.text)):
                yield first[1], part.text[first.end() :]


def _names(answer: str, path: str) -> bool:
    name = PurePosixPath(path).name
    # A bare `LICENSE` or `todo` in lower case is only a word.
    flags = re.IGNORECASE if "." in name else 0
    return bool(re.search(rf"(?<![A-Za-z0-9_-]){re.escape(name)}(?![A-Za-z0-9_])", answer, flags))


def _supporting(answer: str, question: str, passages: list[tuple[str, str]]) -> str | None:
    """Returns the file that supports the answer, if any. What counts is what the answer adds: any passage that a
    search showed has the question's words."""
    if _NOT_FOUND.search(re.split(r"(?<=[.。])\s|(?<=。)", answer.strip(), maxsplit=1)[0]):
        return None
    asked = set(terms(question))
    said = set(key_terms(answer))
    added = said - asked or said
    held = [set(terms(text)) for _, text in passages]
    holders = Counter(term for words in held for term in words & said)

    def weight(words: set[str]) -> float:
        return sum(rarity(holders[term], len(held)) * (1 if term in added else 0.3) for term in sorted(words))

    best = max(range(len(held)), key=lambda at: weight(held[at] & said))
    path = passages[best][0]
    in_file = set().union(*(words for (other, _), words in zip(passages, held, strict=True) if other == path))
    # An answer may put it in its own words, or another language, and still quote the figure.
    figures = [term for term in added & in_file if term.isdigit() and len(term) > 1]
    supported = added & in_file and (figures or len(said & in_file) >= len(said) * _SUPPORT)
    if supported:
        return path
    # A short answer may add only a name from code, such as `to`, which search drops as a stop word.
    names = re.findall(r"`[^`\n]+`", answer)
    return next((path for path, text in passages if any(name in text for name in names)), None)


def _figures_agree(answer: str, question: str, path: str, passages: list[tuple[str, str]]) -> bool:
    """Returns whether the file has the answer's figures. A line would lend the file's authority to a figure that
    the model made up, was told, or read elsewhere."""
    said = _figures(_LIST_NUMBER.sub("", answer))
    held = [(other, _figures(text)) for other, text in passages]
    in_file = set().union(*(figures for other, figures in held if other == path))
    known = _figures(question).union(*(figures for _, figures in held))
    return said <= known and bool(said & in_file or not (said and in_file))


def _figures(text: str) -> set[Decimal]:
    return set(map(Decimal, _FIGURE.findall(normalise(text))))
