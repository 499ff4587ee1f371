"""This module locks a folder across processes, and sets right whatever a killed process left there."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from kajitori.core import threads
from kajitori.core.errors import KajitoriError
from kajitori.sandbox import copies, restoring, shadow_folders, undo
from kajitori.sandbox.jails import first_process

T = TypeVar("T")


@contextlib.asynccontextmanager
async def locked(root: Path) -> AsyncIterator[Path]:
    """Holds the folder's lock, after any recovery, and gives the path for a command's record."""
    with explained(root):
        while True:
            with if_free(root) as is_ours:
                if is_ours:
                    await finish_in_thread(recover, root)
                    yield _record(root)
                    return
            await asyncio.sleep(0.02)


@contextlib.contextmanager
def if_free(root: Path) -> Iterator[bool]:
    """Takes the lock if nobody has it. Call `recover` before relying on the folder."""
    import filelock

    lock = filelock.FileLock(copies.folder_of(root) / "lock", thread_local=False)
    with contextlib.suppress(filelock.Timeout):
        lock.acquire(blocking=False)
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextlib.contextmanager
def explained(root: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise KajitoriError(
            f"Cannot work in {root}: {error}. Check the disk, that folder and the journal's."
        ) from error


def recover(root: Path) -> None:
    is_unfinished = _record(root).exists()
    if (copies.folder_of(root) / copies.FILE).exists():
        with copies.Copies(root) as kept:
            restoring.confirm(kept)
            is_unfinished |= kept.notes() is not None
    if is_unfinished:
        settle(root, late=True)


def settle(root: Path, *, late: bool) -> undo.Settled:
    import psutil

    record = _record(root)
    if pid := first_process(record):  # until it has gone, something may still be writing
        deadline = time.monotonic() + 5
        with contextlib.suppress(psutil.Error):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.002)
    dropped = shadow_folders.carry_over(record, root, late=late)
    settled = undo.settle(record, root, late=late)
    return replace(settled, restored=sorted([*dropped, *settled.restored]))


async def finish_in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls a function in a thread. A cancel waits for it, so the folder is never given up with work half done."""
    work = threads.in_thread(function, *args, **kwargs)
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from work.exception()
    return work.result()


def _record(root: Path) -> Path:
    return copies.folder_of(root) / "command"
