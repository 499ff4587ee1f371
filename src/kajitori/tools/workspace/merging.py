"""Takes one change out of a text file that has been edited since, where the two do not touch."""

from __future__ import annotations

import difflib
from itertools import pairwise

from kajitori.sandbox.diffs import common_start

_MAX_COMPARED_LINES = 20_000  # difflib can take quadratic time
_Hunk = tuple[int, int, list[bytes]]


def without_change(now: bytes, old: bytes, new: bytes) -> bytes | None:
    """`now` with the change from `old` to `new` taken back. None if `now` differs from `new` in or beside its lines."""
    if any(b"\0" in content for content in (now, old, new)):
        return None
    base = new.splitlines(keepends=True)
    back, later = (_hunks(base, content.splitlines(keepends=True)) for content in (old, now))
    done = {(start, end): lines for start, end, lines in later}
    hunks = sorted([*later, *(hunk for hunk in back if done.get(hunk[:2]) != hunk[2])])
    if any(following[0] <= hunk[1] for hunk, following in pairwise(hunks)):
        return None
    merged, at = [], 0
    for start, end, lines in hunks:
        merged += [*base[at:start], *lines]
        at = end
    return b"".join([*merged, *base[at:]])


def _hunks(base: list[bytes], other: list[bytes]) -> list[_Hunk]:
    """Each stretch of `base` that `other` lacks, and what stands in its place."""
    head = common_start(base, other)
    tail = common_start(base[head:][::-1], other[head:][::-1])
    one, two = base[head : len(base) - tail], other[head : len(other) - tail]
    if max(len(one), len(two)) > _MAX_COMPARED_LINES:
        return [(head, head + len(one), two)]
    codes = difflib.SequenceMatcher(None, one, two).get_opcodes()
    return [(head + a, head + b, two[c:d]) for tag, a, b, c, d in codes if tag != "equal"]
