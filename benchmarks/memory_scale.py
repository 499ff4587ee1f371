"""The time and memory that recall takes in a large archive.

The messages are synthetic: spans of LoCoMo's turns and of JSQuAD's paragraphs, half each, joined at random. So
are the vectors, which cost nothing to make, so the times leave out the embedding of the query.
"""

from __future__ import annotations

import random
import statistics
import time
import tracemalloc
import zlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.command import Figures
from benchmarks.memory_data import jsquad, locomo
from kajitori.core import paths
from kajitori.core.labels import Label
from kajitori.core.model import Listener
from kajitori.journal.journal import current_journal
from kajitori.memory.archive import Archive, Said
from kajitori.search import chunk_cache

_DIMENSIONS = 384
_QUERIES = 100
_USER = "scale"


class RandomVectors:
    name = "random"
    threshold = 0.0  # so that the gate is computed, and every query is answered in full

    def is_ready(self) -> bool:
        return True

    async def prepare(self, listener: Listener | None = None) -> None:
        return None

    async def embed(self, texts: Sequence[str], *, query: bool = False) -> NDArray[np.float32]:
        seeded = np.random.default_rng(zlib.crc32("".join(texts).encode()))
        return seeded.standard_normal((len(texts), _DIMENSIONS), np.float32)


async def measure(data: Path, size: int) -> Figures:
    samples, (sources, questions) = locomo(data), jsquad(data)
    english = [said.text for sample in samples for said in sample.messages]
    japanese = [chunks[0].text for _, chunks in sources]
    seeded = random.Random(0)
    asked = {
        "english": seeded.sample([q.text for sample in samples for q in sample.questions], _QUERIES),
        "japanese": seeded.sample([question.text for question in questions], _QUERIES),
    }
    archive = Archive(RandomVectors())
    began = time.perf_counter()
    await archive.add(_USER, _messages(english, japanese, size, seeded))
    figures: Figures = {"index_seconds": time.perf_counter() - began}
    await archive.library.embed_pending()
    figures["first_ms"] = await _milliseconds(archive, asked["english"][0])
    began = time.process_time()
    times = {name: [await _milliseconds(archive, text) for text in texts] for name, texts in asked.items()}
    both = [*times["english"], *times["japanese"]]
    figures["mean_cpu_ms"] = (time.process_time() - began) * 1000 / len(both)
    figures |= {"median_ms": statistics.median(both), "p95_ms": statistics.quantiles(both, n=20)[-1]}
    figures |= {f"{name}_median_ms": statistics.median(taken) for name, taken in times.items()}
    for suffix, mode in (("bm25", "words"), ("vectors", "vectors")):
        texts = [*asked["english"][::2], *asked["japanese"][::2]]
        taken = [await _milliseconds(archive, text, mode=mode) for text in texts]
        figures[f"median_ms_{suffix}"] = statistics.median(taken)
    taken = []
    for number, text in enumerate(asked["english"][:20]):
        await archive.add(
            _USER, [Said(f"new {number}", "new", "user", text, datetime.now(UTC), Label("user"))]
        )
        taken.append(await _milliseconds(archive, text, exclude=[f"new {number}"]))
    figures["after_a_new_message_ms"] = statistics.median(taken)
    chunk_cache.forget(current_journal().database, Archive.space(_USER))
    tracemalloc.start()
    await archive.search(_USER, asked["japanese"][0])
    figures["held_mb"], figures["peak_mb"] = (size / 1e6 for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    figures["disk_mb"] = (paths.home() / "journal.db").stat().st_size / 1e6
    return {f"search_{size}_{name}": value for name, value in figures.items()}


async def _milliseconds(archive: Archive, query: str, **options: Any) -> float:
    began = time.perf_counter()
    await archive.search(_USER, query, **options)
    return (time.perf_counter() - began) * 1000


def _messages(english: list[str], japanese: list[str], size: int, seeded: random.Random) -> Iterator[Said]:
    def span(texts: list[str], length: int) -> str:
        text = seeded.choice(texts)
        start = seeded.randrange(max(len(text) - length, 1))
        return text[start : start + length]

    start = datetime(2023, 1, 1, tzinfo=UTC)
    for number in range(size):
        thread = number // 20
        texts, length = (japanese, 30) if thread % 2 else (english, 80)
        text = f"{span(texts, length)} {span(texts, length)}"
        said_at = start + timedelta(minutes=10 * number)
        yield Said(str(number), str(thread), ("user", "assistant")[number % 2], text, said_at, Label("user"))
