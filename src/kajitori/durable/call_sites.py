"""Leads each `now()`, `uuid()` and `random()` back to its own value, after a deploy has added or removed another."""

from __future__ import annotations

import functools
import linecache
from hashlib import blake2b
from types import CodeType, FrameType

from kajitori.durable.scope import Scope

_MOST_REMOVED = 100


def site_of(caller: FrameType, name: str) -> str:
    """A hash of the calling line. It is empty if there is no source, or the source is not what is running."""
    return _sites(caller.f_code, name).get(caller.f_lineno, "")


def key_of_call(scope: Scope, name: str, site: str, code: CodeType) -> str:
    """Calls are counted, and a line that was only edited or moved keeps the value that is next."""
    recorded = scope.execution.recorded.sites
    expected = recorded.get(scope.next_key(name)) if site and recorded else None
    if expected is None or expected == site:
        return scope.key_for(name)
    present = set(_sites(code, name).values())
    for removed in range(_MOST_REMOVED):
        later = recorded.get(scope.next_key(name, removed))
        if later == site:
            return [scope.key_for(name) for _ in range(removed + 1)][-1]
        if later is None or later in present:
            break
    # The next value is that of a line which is still there, so this one is new.
    return scope.key_for(f"{name}.{site}") if expected in present else scope.key_for(name)


@functools.lru_cache(maxsize=1_024)
def _sites(code: CodeType, name: str) -> dict[int, str]:
    numbers = {number for _, _, number in code.co_lines() if number}
    lines = {number: "".join(linecache.getline(code.co_filename, number).split()) for number in numbers}
    return {
        number: blake2b(line.encode(errors="replace"), digest_size=4).hexdigest()
        for number, line in lines.items()
        if f"{name}(" in line
    }
