"""This module shares many logs among a few processes."""

from __future__ import annotations

import contextlib
import gc
import os
import queue
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec

from kajitori.apps.logs import claude
from kajitori.apps.logs.records import ParsedLog
from kajitori.sandbox import ParserProcess

_WORTH_SHARING = 50_000_000  # bytes
_BATCH = 8_000_000
_MOST_WORKERS = 3  # each takes about 20 MB


def read_all(logs: dict[str, int]) -> Generator[ParsedLog, None, None]:
    """In the order of `logs`, which has the size of each."""
    count = min(_cores(), len(logs), _MOST_WORKERS)
    if count < 2 or sum(logs.values()) < _WORTH_SHARING:
        yield from map(claude.read, logs)
        return
    idle: queue.SimpleQueue[ParserProcess] = queue.SimpleQueue()

    def ask(batch: list[str]) -> bytes:
        worker = idle.get()
        try:
            return worker.parse_sync(b"", *batch)
        except ChildProcessError:
            return b""
        finally:
            idle.put(worker)

    batches = list(_batches(logs))
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(count))
        for _ in range(count):
            idle.put(stack.enter_context(contextlib.closing(ParserProcess(_read_batch))))
        for batch, answer in zip(batches, threads.map(ask, batches), strict=True):
            # What a worker could not do is done here, where a failure can be seen.
            yield from (
                msgspec.msgpack.decode(answer, type=list[ParsedLog]) if answer else map(claude.read, batch)
            )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _batches(logs: dict[str, int]) -> Iterator[list[str]]:
    batch, size = [], 0
    for path, more in logs.items():
        batch.append(path)
        if (size := size + more) >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def _read_batch(_: bytes, *paths: str) -> bytes:
    gc.disable()  # reading makes no cycles
    return msgspec.msgpack.encode([claude.read(path) for path in paths])
