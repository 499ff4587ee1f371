"""This suite scores the picks in an archive for duplicates, categories and faithfulness."""

from __future__ import annotations

import asyncio
import csv
import io
import os
import re
import unicodedata
from collections import deque
from dataclasses import replace
from datetime import timedelta

from kajitori import Listener, Model, UsageError
from kajitori.apps.digest.archive import Archive
from kajitori.apps.digest.items import Item, clean_url, id_of
from kajitori.apps.digest.records import Pick, Record
from kajitori.apps.digest.shortlist import Headline
from kajitori.evals import Judge, Result, Score, Trial, keep
from kajitori.text import read_text

__all__ = ["digest_suite"]

MAX_LABELS_BYTES = 20_000_000
_WEEK = timedelta(days=7)
_ALIKE = 0.6  # of the words in either of two headlines
_FIGURE = re.compile(r"\d+(?:\.\d+)*")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_Told = tuple[Record, Item, Headline]


async def digest_suite(
    archive: str | os.PathLike[str],
    *,
    labels: str | os.PathLike[str] | None = None,
    judge: str | Model | None = None,
    listener: Listener | None = None,
) -> Result:
    """Scores an archive, with a case for each digest, and a trial for each pick.

    No model is called unless a `judge` is named.
    A pick's right category is the one in `labels`, a table of URLs and categories, or else the judge's choice.
    """
    listener, grader = listener or Listener(), Judge(judge) if judge else None
    records = await asyncio.to_thread(lambda: list(Archive(archive).records()))
    if not (total := sum(len(record.digest.picks) for record in records)):
        raise UsageError(f"There is no digest with a pick in {archive}. Run: kajitori digest collect")
    truth = _read_labels(labels, records) if labels else {}
    if not (truth or grader):
        listener.notice("Categories are not checked. Give the right ones as --labels, or name a --judge.")
    trials: list[Trial] = []
    told: deque[_Told] = deque()
    for record in records:
        while told and record.digest.slot - told[0][0].digest.slot > _WEEK:
            told.popleft()
        for number, pick in enumerate(record.digest.picks, 1):
            scores = (
                _is_new(pick, told),
                *await _category(pick, record, truth, grader),
                replace(await _faithful(pick, record, grader), name="faithful"),
            )
            told += [(record, item, Headline.of(item.title)) for item in (pick, *pick.also)]
            trials.append(
                Trial("digest", record.digest.id, number, scores, input=pick.title, output=pick.summary)
            )
            listener.progress("picks", len(trials), total, "items")
    return await keep("digest suite", trials, judge=grader)


def _is_new(pick: Pick, told: deque[_Told]) -> Score:
    """Scores whether a pick is new, by a looser test than the pipeline's, which has let every pick through already."""
    own = Headline.of(pick.title)
    for record, item, its in told:
        either = own.bare | its.bare
        is_near = len(either) >= 4 and len(own.bare & its.bare) >= _ALIKE * len(either)
        ours, theirs = _figures(pick.title), _figures(item.title)
        is_sequel = ours - theirs and theirs - ours
        if pick.id == item.id or own.matches(its) or (is_near and not is_sequel):
            return Score(False, f"Digest {record.digest.id} has “{item.title}”.", "no duplicate")
    return Score(True, name="no duplicate")


async def _category(pick: Pick, record: Record, truth: dict[str, str], judge: Judge | None) -> list[Score]:
    """Scores a pick's category. The judge is not shown the editor's choice."""
    if pick.id in truth:
        name, right = "category, by label", truth[pick.id]
    elif judge:
        name, article = "category, by judge", f"{pick.title}\n{pick.excerpt}"
        if (chosen := await judge.classify(article, record.categories)) is None:
            return [Score(None, f"The judge {judge.name} chose no category.", name)]
        right = chosen
    else:
        return []
    if _folded(right) == _folded(pick.category):
        return [Score(True, name=name)]
    return [Score(False, f"It is under {pick.category}, and belongs under {right}.", name)]


async def _faithful(pick: Pick, record: Record, judge: Judge | None) -> Score:
    offered = {item.id: item for story in record.candidates for item in (story, *story.also)}
    if pick.id not in offered or (offered[pick.id].title, offered[pick.id].url) != (pick.title, pick.url):
        return Score(False, "No source gave this headline with this link.")
    items = [offered[item.id] for item in (pick, *pick.also) if item.id in offered]
    sources = [
        f"{item.title}\n{item.excerpt}\n{item.source} {f'{item.date:%Y-%m-%d}' if item.date else ''}"
        for item in items
    ]
    if invented := _figures(pick.summary) - _figures(" ".join(sources)):
        return Score(False, f"The summary has {', '.join(sorted(invented))}, which the article does not.")
    return await judge.supports(sources, pick.summary) if judge else Score(True)


def _figures(text: str) -> set[str]:
    return {figure.lstrip("0") or "0" for figure in _FIGURE.findall(_THOUSANDS.sub("", _folded(text)))}


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()


def _read_labels(path: str | os.PathLike[str], records: list[Record]) -> dict[str, str]:
    """Returns the category by article id. A row has a URL and then a category, and the first may be a header."""
    text = read_text(path, MAX_LABELS_BYTES)
    known = {name for record in records for name in record.categories}
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=text.lstrip().partition("\n")[0].count))
    try:
        rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    except csv.Error as error:
        raise UsageError(f"{path}:{reader.line_num}: This row cannot be read: {error}.") from None
    labels = {}
    for index, (line, row) in enumerate(rows):
        url = clean_url(row[0])
        if url is None and index == 0:
            continue
        if url is None or len(row) < 2 or _folded(row[1]) not in map(_folded, known):
            raise UsageError(f"{path}:{line}: A row is a URL and then one of {', '.join(sorted(known))}.")
        labels[id_of(url)] = row[1].strip()
    if not any(pick.id in labels for record in records for pick in record.digest.picks):
        raise UsageError(
            f"{path} labels no pick in the archive. A row is an article's URL and then its category."
        )
    return labels
