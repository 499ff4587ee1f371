"""Whether PostgreSQL finds what SQLite finds, on real data, and how its time to search compares."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.command import Figures, parser, report
from benchmarks.fleet.cluster import fetch_servers
from benchmarks.memory_data import Remembering, jsquad, locomo
from benchmarks.memory_scale import RandomVectors, _messages
from kajitori.core import paths
from kajitori.core.errors import KajitoriError
from kajitori.fleet.local import Postgres
from kajitori.journal.journal import current_journal
from kajitori.memory.archive import Archive
from kajitori.search.embedding import resolve
from kajitori.search.library import Library, Space
from kajitori.search.migration import copy_index
from kajitori.search.records import Mode

Ranking = list[tuple[Any, float]]
_MODES: tuple[Mode, ...] = ("hybrid", "words", "vectors")
_TIMED_QUERIES = 20  # in each language


@contextlib.contextmanager
def using(url: str) -> Iterator[None]:
    os.environ["KAJITORI_DB"] = url
    try:
        yield
    finally:
        del os.environ["KAJITORI_DB"]


async def rankings(archive: Archive, data: Path) -> dict[str, list[Ranking]]:
    """Of one LoCoMo conversation and every fourth JSQuAD paragraph, in each mode."""
    sample, (sources, questions) = locomo(data)[0], jsquad(data)
    names = {source.name for source, _ in sources[::4]}
    space = Space(None, "jsquad")
    await archive.add(sample.name, sample.messages)
    await archive.library.add(space, sources[::4])
    await archive.library.embed_pending([archive.space(sample.name), space])
    found: dict[str, list[Ranking]] = {"english": [], "japanese": []}
    for mode in _MODES:
        for asked in sample.questions:
            recalled = await archive.search(
                sample.name, asked.text, mode=mode, relevant_only=mode == "hybrid"
            )
            found["english"].append([((hit.before, hit.said, hit.after), hit.score) for hit in recalled.hits])
        for asked in [each for each in questions if each.evidence <= names][::4]:
            hits = (await archive.library.search(space, asked.text, mode=mode)).hits
            found["japanese"].append([(hit.source, hit.score) for hit in hits])
    return found


async def agreement(data: Path, url: str) -> Figures:
    """Each store indexes the texts itself. A text is embedded once, so both are given the same vectors."""
    if (model := resolve()) is None:
        raise SystemExit("This benchmark compares vectors too. Unset KAJITORI_EMBEDDINGS.")
    await model.prepare()
    archive = Archive(Remembering(model))
    expected = await rankings(archive, data)
    with using(url):
        found = await rankings(archive, data)
    return {
        f"{language}_{name}": figure
        for language in expected
        for name, figure in _compared(list(zip(expected[language], found[language], strict=True))).items()
    }


def _compared(pairs: list[tuple[Ranking, Ranking]]) -> Figures:
    same = [[hit for hit, _ in ours] == [hit for hit, _ in theirs] for ours, theirs in pairs]
    gaps = [abs(a[1] - b[1]) for ours, theirs in pairs for a, b in zip(ours, theirs, strict=False)]
    return {
        "searches": len(same),
        "searches_with_hits": sum(bool(ours) for ours, _ in pairs),
        "same_hits": sum(same),
        "score_gap_millionths": max(gaps) * 1e6,
    }


async def build(data: Path, url: str, sizes: list[int]) -> None:
    """A user for each size, indexed in SQLite and copied."""
    english = [said.text for sample in locomo(data) for said in sample.messages]
    japanese = [chunks[0].text for _, chunks in jsquad(data)[0]]
    archive = Archive(RandomVectors())
    for size in sizes:
        await archive.add(str(size), _messages(english, japanese, size, random.Random(size)))
    await archive.library.embed_pending()
    file = paths.home() / "journal.db"
    with using(url), contextlib.closing(sqlite3.connect(file, check_same_thread=False)) as source:
        await current_journal().database.submit(lambda target: copy_index(source, target), "write")
        await current_journal().database.submit(lambda db: db.execute("VACUUM ANALYZE").rowcount)


async def speed(data: Path, url: str, size: int) -> Figures:
    """Each query goes to one store and then to the other, so that both meet the same load."""
    seeded, archive = random.Random(0), Archive(RandomVectors())
    queries = [
        *seeded.sample([each.text for sample in locomo(data) for each in sample.questions], _TIMED_QUERIES),
        *seeded.sample([each.text for each in jsquad(data)[1]], _TIMED_QUERIES),
    ]

    async def timed(query: str, mode: Mode) -> float:
        began = time.perf_counter()
        await archive.search(str(size), query, mode=mode)
        return time.perf_counter() - began

    figures: Figures = {}
    for mode in _MODES:
        on_sqlite, on_postgres = [], []
        for query in queries:
            on_sqlite.append(await timed(query, mode))
            with using(url):
                on_postgres.append(await timed(query, mode))
        median = statistics.median(on_postgres)
        figures[f"{mode}_{size}_postgres_ms"] = median * 1000
        figures[f"{mode}_{size}_postgres_to_sqlite"] = median / statistics.median(on_sqlite)
    return figures


async def measure(data: Path, url: str, sizes: list[int]) -> Figures:
    with using(url):
        if await Library("none").spaces():
            raise SystemExit("That database has a search index already. Give an empty one.")
    await build(data, url, sizes)
    figures: Figures = {}
    for size in sizes:
        figures |= await speed(data, url, size)
    return figures | await agreement(data, url)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "--db", metavar="URL", help="an empty database to fill (default: a local server's)"
    )
    arguments.add_argument(
        "--sizes",
        type=int,
        nargs="*",
        default=[1_000, 10_000, 100_000],
        metavar="N",
        help="the spaces to time",
    )
    options = arguments.parse_args()
    try:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            contextlib.ExitStack() as stack,
        ):
            os.environ["KAJITORI_HOME"] = scratch
            if not (url := options.db):
                fetch_servers()
                url = stack.enter_context(Postgres(Path(scratch))).url
            figures = asyncio.run(measure(options.data, url, options.sizes))
    except KajitoriError as error:
        raise SystemExit(str(error)) from None
    report(figures, options.json)


if __name__ == "__main__":
    main()
