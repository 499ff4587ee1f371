"""This module does work after a turn has returned, on a thread and a loop of its own.

A task on the caller's loop would be cancelled as soon as `run_sync` returned.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures.thread  # noqa: F401 (first, so that its pools close after our wait and not before)
import contextlib
import contextvars
import logging
import sys
import threading
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from kajitori.core.paths import journal_context, journal_location

Work = Callable[[], Coroutine[Any, Any, None]]
_MOST_AT_ONCE = 8

_changed = threading.Condition()
_waiting: dict[Hashable, Callable[[], None]] = {}
_working: set[Hashable] = set()


def start(key: Hashable, work: Work) -> None:
    """Starts work. That of one key is done one at a time, and only the latest that waits."""
    key, context = (journal_location(), key), journal_context()
    with _changed:
        _waiting[key] = lambda: context.run(asyncio.run, work())
        if key not in _working and len(_working) < _MOST_AT_ONCE:
            _working.add(key)
            arguments = (_serve, key, _waiting.pop(key))
            thread = threading.Thread(target=contextvars.Context().run, args=arguments, daemon=True)
            thread.start()


def wait() -> None:
    with _changed:
        _changed.wait_for(lambda: not _working)


def _serve(key: Hashable, work: Callable[[], None]) -> None:
    while True:
        try:
            work()
        except Exception:  # the messages are untouched, and the next turn tries again
            logging.getLogger("kajitori").exception("Observing a thread failed")
        with _changed:
            _working.remove(key)
            if (key := next((each for each in _waiting if each not in _working), None)) is None:
                return _changed.notify_all()
            _working.add(key)
            work = _waiting.pop(key)


def _finish() -> None:
    """Waits at exit, or a program that does one turn would never get anything observed."""
    with contextlib.suppress(KeyboardInterrupt), _changed:
        if not _changed.wait_for(lambda: not _working, timeout=1.0) and sys.stderr and sys.stderr.isatty():
            print("Observing the conversation. Ctrl-C leaves that for next time.", file=sys.stderr)
        _changed.wait_for(lambda: not _working)


# By the time of `atexit`, no thread can be started, and the journal's writer needs one.
getattr(threading, "_register_atexit", atexit.register)(_finish)
