"""This module fits the hits of a search into a budget of tokens, as plain data that a workflow can record.

BM25 says which chunks have the query's words. This looks closer, for the sentence that has them together,
and where whole chunks will not fit it keeps only such sentences and what they lean on.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kajitori.core.labels import Label
from kajitori.core.text import estimate_tokens, fitting
from kajitori.journal.schema import INDEX_TABLES
from kajitori.search.chunks import Chunk
from kajitori.search.documents import BULLET
from kajitori.search.index import Index, Prepared
from kajitori.search.passages import split
from kajitori.search.records import Found, Hit, Source, Space, check_query
from kajitori.search.words import key_terms, terms

WHOLE_CHUNKS_FROM = 2_000
CANDIDATES = 24  # hits that are worth a closer look

_SPACE = Space(None, "given")
_LABEL = Label("given", "untrusted")
_MOST_PASSAGES = 8
_PIECE_TOKENS = 110
_WHOLE_CODE_TOKENS = 80
# What a term counts for in a piece that lacks it, by where it is nearby.
_IN_HEADING, _IN_LEAD, _IN_TITLE, _IN_NEIGHBOUR, _IN_CHUNK = 0.85, 0.6, 0.8, 0.4, 0.2
_PAIR = 0.25
_BM25_SHARE = 0.35
# An answer often comes just after the words of the question.
_FROM_LEAD, _FROM_PREVIOUS, _FROM_NEXT = 0.97, 0.85, 0.7
_WEAK, _ADDS_DEPTH = 0.55, 0.3  # of the best score
_FIGURE = 0.25

_ASKS_AMOUNT = re.compile(
    r"\bhow (?:many|much|long|often|big|large|old|soon)\b|\bwhen (?:did|was|is)\b|\b(?:which|what) year\b"
    r"|いくつ|いくら|いつ|ど[のれ][くぐ]らい|何[年月日週時分秒回個件人歳円倍%％]",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(
    r"(?<=[。！？])(?![」』）)。！？])|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\be\.g\.)(?<!\bi\.e\.)(?<!\bvs\.)(?<!\d\.)"
    r"(?= +[^\sa-z])"
)


@dataclass(frozen=True, slots=True)
class Excerpt:
    """`Excerpt` is the part of a passage that fitted.

    `passage` is as the source has it. `text` is what fitted of it, with `…` where something is left out.
    """

    source: str
    title: str
    headings: tuple[str, ...]
    place: str
    text: str
    passage: str


@dataclass(frozen=True, slots=True)
class Selection:
    """`Selection` holds the excerpts, best first, and the cause for each file that could not be searched."""

    excerpts: list[Excerpt]
    skipped: dict[str, str]


def selected(found: Found, query: str, tokens: int) -> list[Excerpt]:
    def caption(hit: Hit) -> str:
        return " > ".join(hit.chunk.headings[-2:]) or hit.chunk.title

    def excerpt(hit: Hit, text: str) -> Excerpt:
        return Excerpt(hit.source, hit.chunk.title, hit.chunk.headings, hit.chunk.place, text, hit.chunk.text)

    if tokens < WHOLE_CHUNKS_FROM:
        return [excerpt(each.hit, each.text) for each in trimmed(found, query, tokens, caption)]
    # The strong hits would do to answer a question. With room to spare, the weaker ones add depth.
    strong = [each.hit for each in whole(found, query, tokens, caption)]
    chosen: dict[str, Excerpt] = {}
    for hit in [*strong, *(hit for hit in found.hits if hit.score >= found.hits[0].score * _ADDS_DEPTH)]:
        text = hit.chunk.text
        if text not in chosen and (cost := estimate_tokens(f"{caption(hit)}\n{text}")) <= tokens:
            chosen[text], tokens = excerpt(hit, text), tokens - cost
    return list(chosen.values())


def search_among(documents: Mapping[str, Sequence[Chunk]], query: str) -> Found:
    """Searches by words, in an index that lasts for this search alone."""
    from kajitori.search import chunk_cache, ranking  # they load numpy

    check_query(query)
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(INDEX_TABLES)
        index = Index(db)
        for name, chunks in documents.items():
            index.put(_SPACE, Prepared.of(Source(name, _LABEL), chunks))
        return ranking.find_words(index, chunk_cache.current(index, _SPACE, None), query, CANDIDATES)


@dataclass(frozen=True, slots=True)
class Snippet:
    hit: Hit
    text: str


@dataclass(eq=False, slots=True)
class _Piece:
    """`_Piece` is a sentence, a table row or some code. `lead` introduces it, and goes wherever it goes."""

    text: str
    line: int
    lead: _Piece | None = None
    score: float = 0.0
    words: list[str] = field(default_factory=list)


def whole(found: Found, query: str, tokens: int, caption: Callable[[Hit], str]) -> list[Snippet]:
    """Returns the strong hits, uncut, best first. With their captions they fit in `tokens`."""
    ranked = _ranked(found, query)
    kept: list[Snippet] = []
    for hit, _, score in ranked:
        tokens -= _cost(caption(hit)) + _cost(hit.chunk.text) + 1
        if tokens < 0 or score < ranked[0][2] * _WEAK or len(kept) == _MOST_PASSAGES:
            break
        kept.append(Snippet(hit, hit.chunk.text))
    return kept


def trimmed(found: Found, query: str, tokens: int, caption: Callable[[Hit], str]) -> list[Snippet]:
    """Returns the most relevant pieces of the hits, best hit first. With their captions they fit in `tokens`."""
    ranked = _ranked(found, query)
    offers = [(piece, hit) for hit, pieces, _ in ranked for piece in pieces]
    offers.sort(key=lambda offer: -offer[0].score)
    chosen: set[_Piece] = set()
    opened: set[int] = set()
    for piece, hit in offers:
        if piece.score < offers[0][0].score * _WEAK:
            break
        needed = [part for part in (piece, piece.lead) if part and part not in chosen]
        cost = sum(_cost(part.text) + 1 for part in needed)
        if hit.id not in opened:
            cost += _cost(caption(hit)) + 1
        if cost <= tokens:
            tokens -= cost
            chosen.update(needed)
            opened.add(hit.id)
    if offers and not chosen:  # half a sentence is better than to say that nothing matched
        piece, hit = offers[0]
        return [
            Snippet(hit, piece.text[: fitting(piece.text, max(tokens - _cost(caption(hit)) - 2, 0))] + "…")
        ]
    return [Snippet(hit, _joined(pieces, chosen)) for hit, pieces, _ in ranked if hit.id in opened]


def sentences(text: str) -> list[str]:
    """Returns the sentences, which join up to the text again."""
    return [sentence for sentence in _SENTENCE_END.split(text) if sentence]


def _cost(text: str) -> int:
    return estimate_tokens(text + "\n")


def _ranked(found: Found, query: str) -> list[tuple[Hit, list[_Piece], float]]:
    """Returns each hit with its scored pieces and the best of those scores. A copy of a better hit is left out."""
    pairs = set(itertools.pairwise(term for term in key_terms(query) if term in found.weights))
    distinct: dict[tuple[str, tuple[str, ...]], Hit] = {}
    for hit in found.hits:
        distinct.setdefault((hit.chunk.text, hit.chunk.headings), hit)
    asks_amount = _ASKS_AMOUNT.search(query)
    ranked = []
    for hit in distinct.values():
        pieces = list(_pieces(hit))
        _score(pieces, hit, found.weights, pairs)
        for piece in pieces:
            if asks_amount and any(word.isdigit() and word not in found.weights for word in piece.words):
                piece.score *= 1 + _FIGURE
            piece.score += _BM25_SHARE * (hit.score / found.hits[0].score - piece.score)
        _spread(pieces)
        ranked.append((hit, pieces, max((piece.score for piece in pieces), default=0.0)))
    return sorted(ranked, key=lambda entry: -entry[2])


def _pieces(hit: Hit) -> Iterator[_Piece]:
    lines = hit.chunk.text.split("\n")
    kinds = hit.chunk.kinds.ljust(len(lines), "T")
    lead: _Piece | None
    latest = introduction = item = header = None
    for kind, group in itertools.groupby(enumerate(lines), lambda line: kinds[line[0]]):
        run = list(group)
        if kind == "C" and _cost(code := "\n".join(line for _, line in run)) <= _WHOLE_CODE_TOKENS:
            run = [(run[0][0], code)]
        for number, line in run:
            is_item = kind == "T" and bool(BULLET.match(line))
            is_code = kind == "C" or (line.count("`") == 2 and line[0] == line[-1] == "`")
            if is_item:
                lead = item if line.startswith(" ") and item else introduction
            elif kind == "R":
                lead = header
            else:
                lead = latest if is_code or (latest and latest.text.endswith((":", "："))) else None
            first = None
            for sentence in sentences(line) if kind == "T" else [line]:
                for start, end in split(sentence, _PIECE_TOKENS):
                    # An item's first sentence names what the rest are about, and so does a row's first cell.
                    piece = _Piece(
                        sentence[start:end], number, first if first and (is_item or start) else lead
                    )
                    first = first or piece
                    if kind == "T" and not is_code:
                        latest = piece
                    yield piece
            if kind == "H":
                header = first
            elif is_item and not line.startswith(" "):
                item = first
            elif kind == "T" and not is_item and not is_code:
                introduction, item = latest, None


def _score(pieces: list[_Piece], hit: Hit, weights: dict[str, float], pairs: set[tuple[str, str]]) -> None:
    """Scores the share of the query's weight that is in each piece or near it, with extra for words side by side."""
    for piece in pieces:
        bullet = BULLET.match(piece.text)  # an item's number is no figure
        piece.words = terms(piece.text[bullet.end() :] if bullet else piece.text)
    has = {piece: weights.keys() & piece.words for piece in pieces}
    around = dict.fromkeys(set().union(*has.values()), _IN_CHUNK)
    around |= dict.fromkeys(terms(f"{hit.chunk.title} {hit.source}"), _IN_TITLE)
    around |= dict.fromkeys(terms(" ".join(hit.chunk.headings)), _IN_HEADING)
    total = sum(weights.values())
    for at, piece in enumerate(pieces):
        beside = set().union(*(has[other] for other in pieces[max(at - 1, 0) : at + 2]))
        above = has[piece.lead] if piece.lead else set()
        score = sum(
            weight
            * max(
                term in has[piece],
                _IN_LEAD * (term in above),
                _IN_NEIGHBOUR * (term in beside),
                around.get(term, 0.0),
            )
            for term, weight in weights.items()
        )
        together = sorted(pairs.intersection(itertools.pairwise(key_terms(piece.text))))
        piece.score = (score + _PAIR * sum(min(weights[a], weights[b]) for a, b in together)) / total


def _spread(pieces: list[_Piece]) -> None:
    own = {piece: piece.score for piece in pieces}
    followers: dict[_Piece, int] = {}
    for at, piece in enumerate(pieces):
        if piece.lead:
            followers[piece.lead] = nth = followers.get(piece.lead, 0) + 1
            piece.score = max(piece.score, own[piece.lead] * _FROM_LEAD**nth)
        if at:
            piece.score = max(piece.score, pieces[at - 1].score * _FROM_PREVIOUS)
        if at + 1 < len(pieces):
            piece.score = max(piece.score, own[pieces[at + 1]] * _FROM_NEXT)


def _joined(pieces: list[_Piece], chosen: set[_Piece]) -> str:
    """Joins the chosen pieces with an ellipsis wherever something between two pieces is left out."""
    text = ""
    last: _Piece | None = None
    for before, piece in itertools.pairwise([None, *pieces]):
        if piece is None or piece not in chosen:
            continue
        if last and last.line == piece.line:
            text += piece.text if last is before else f" … {piece.text.lstrip()}"
        else:
            opens_line = before is None or before.line != piece.line
            text += "" if last is None else "\n" if last is before else " …\n"
            text += piece.text if opens_line else piece.text.lstrip()
        last = piece
    return text
