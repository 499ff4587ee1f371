"""This module finds the logs that some paths stand for, and shares the reading of many among a few processes."""

from __future__ import annotations

import contextlib
import gc
import os
import queue
import stat
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec

from kajitori import UsageError
from kajitori.apps.logs import claude
from kajitori.apps.logs.records import ParsedLog, Skipped
from kajitori.sandbox import ParserProcess
from kajitori.text import opener

_WORTH_SHARING = 50_000_000  # bytes
_BATCH = 8_000_000
_MOST_WORKERS = 3  # each takes about 20 MB


@dataclass(slots=True)
class Sources:
    logs: dict[str, int] = field(default_factory=dict)
    """Each path has its size. An original comes before the files that may hold copies of its messages."""
    journals: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


def find(paths: Sequence[str]) -> Sources:
    found = Sources()
    files: dict[str, os.stat_result] = {}
    for given in paths:
        try:
            path = os.path.abspath(os.path.expanduser(given))
            is_folder = stat.S_ISDIR(os.stat(path).st_mode)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "not a valid name"
            raise UsageError(f"Cannot read {given}: {cause}.") from None
        journal = os.path.join(path, "journal.db") if is_folder else path
        if journal.lower().endswith(".db") and os.path.exists(journal):
            found.journals.append(journal)
        elif not is_folder:
            files[path] = os.stat(path)
            files.update(_sub_agents(path, found))
        else:
            # A config folder has other JSON Lines beside `projects`, such as the history of prompts.
            projects = os.path.join(path, "projects")
            files.update(_walk(projects if os.path.isdir(projects) else path, found))
    for path in sorted(files, key=lambda path: (_is_agent(path), files[path].st_mtime, path)):
        found.logs[path] = files[path].st_size
    if not (found.logs or found.journals or found.skipped):
        raise UsageError(
            f"There are no logs in {' or '.join(paths)}. Name a folder with Claude Code's .jsonl files, "
            "or use --journal for kajitori's own runs."
        )
    return found


def usual_folders() -> list[str]:
    named = os.environ.get("CLAUDE_CONFIG_DIR", "").split(",")
    if chosen := [each.strip() for each in named if each.strip()]:
        return chosen
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.join("~", ".config")
    usual = [os.path.join(config, "claude", "projects"), os.path.join("~", ".claude", "projects")]
    if present := [each for each in usual if os.path.isdir(os.path.expanduser(each))]:
        return present
    raise UsageError(
        f"There are no Claude Code logs in {' or '.join(usual)}. Name their folder, set CLAUDE_CONFIG_DIR, "
        "or use --journal for kajitori's own runs."
    )


def _is_agent(path: str) -> bool:
    return path.rpartition(os.sep)[2].startswith("agent-")


def _walk(top: str, found: Sources) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the files under a folder. Links are followed, and each folder is entered once."""
    waiting, entered = [top], {os.path.realpath(top)}
    while waiting:
        folder = waiting.pop()
        try:
            entries = list(os.scandir(folder))
        except OSError:
            found.skipped.append(Skipped(folder, "unreadable"))
            continue
        for entry in entries:
            try:
                if entry.name.lower().endswith(".jsonl") and entry.is_file():
                    yield entry.path, entry.stat()
                elif entry.is_symlink() and entry.is_dir():
                    if (target := os.path.realpath(entry.path)) not in entered:
                        entered.add(target)
                        waiting.append(target)
                elif entry.is_dir():
                    waiting.append(entry.path)
            except OSError:
                found.skipped.append(Skipped(entry.path, "unreadable"))


def _sub_agents(path: str, found: Sources) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the sub-agents' logs of one session's file: in the folder of its name, or beside it in older versions."""
    folder, name = os.path.split(path)
    session = name.removesuffix(".jsonl")
    if os.path.isdir(own := os.path.join(folder, session, "subagents")):
        yield from _walk(own, found)
    mark = b'"sessionId":"%s"' % os.fsencode(session)
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if _is_agent(entry.path) and entry.name.endswith(".jsonl") and entry.is_file():
                with open(entry.path, "rb", opener=opener) as file:
                    if mark in file.read(1 << 16):
                        yield entry.path, entry.stat()


def read_all(logs: dict[str, int]) -> Generator[ParsedLog, None, None]:
    """Yields what each log holds, in the order of `logs`, which has the size of each."""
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
