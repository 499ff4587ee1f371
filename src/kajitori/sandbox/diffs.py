"""This module writes one file's change as a patch that `git apply` takes, in a repository or outside one."""

from __future__ import annotations

import base64
import difflib
import hashlib
import os
import re
import stat
import string
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kajitori.core.text import decode

_Code = tuple[str, int, int, int, int]
_CONTEXT = 3
# difflib can take quadratic time, so a longer stretch of changes is shown as replaced whole.
_MAX_COMPARED_LINES = 5_000
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_NEEDS_QUOTES = re.compile('[\x00-\x1f"\\\\\x7f\ud800-\udfff]')


class Version(NamedTuple):
    mode: int
    content: bytes


def patch(path: str, old: Version | None, new: Version | None) -> str:
    if old and new and stat.S_IFMT(old.mode) != stat.S_IFMT(new.mode):
        return patch(path, old, None) + patch(path, None, new)
    a, b = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    before, after = old.content if old else b"", new.content if new else b""
    head = f"diff --git {a} {b}\n"
    if old and new:
        if _mode(old) != _mode(new):
            head += f"old mode {_mode(old)}\nnew mode {_mode(new)}\n"
        elif before == after:
            return ""
    elif only := old or new:
        head += f"{'deleted' if old else 'new'} file mode {_mode(only)}\n"
    if before == after:
        return head
    if _is_utf8(before) and _is_utf8(after):
        tab = "\t" * (" " in path)
        head += f"--- {a + tab if old else '/dev/null'}\n+++ {b + tab if new else '/dev/null'}\n"
        return head + "".join(_hunks(before.decode(), after.decode()))
    head += f"index {_blob(old)}..{_blob(new)}\nGIT binary patch\n"
    return _preview(b, before, after) + head + _literal(after) + _literal(before)


def _hunks(before: str, after: str) -> Iterator[str]:
    old, new = _LINE.findall(before), _LINE.findall(after)
    start = max(common_start(old, new) - _CONTEXT, 0)
    old, new = old[start:], new[start:]
    lead = common_start(old, new)
    tail = common_start(old[lead:][::-1], new[lead:][::-1])
    if (unseen := tail - _CONTEXT) > 0:
        old, new, tail = old[:-unseen], new[:-unseen], _CONTEXT
    i, j = len(old) - tail, len(new) - tail
    middle: list[_Code] = [("replace", lead, i, lead, j)]
    if max(i, j) <= _MAX_COMPARED_LINES:
        codes = difflib.SequenceMatcher(None, old[lead:i], new[lead:j]).get_opcodes()
        middle = [(tag, a + lead, b + lead, c + lead, d + lead) for tag, a, b, c, d in codes]
    for group in _grouped([("equal", 0, lead, 0, lead), *middle, ("equal", i, len(old), j, len(new))]):
        (_, a, _, c, _), (_, _, b, _, d) = group[0], group[-1]
        yield f"@@ -{start + a + (b > a)},{b - a} +{start + c + (d > c)},{d - c} @@\n"
        for tag, a, b, c, d in group:
            for sign, lines in ((" ", old[a:b]),) if tag == "equal" else (("-", old[a:b]), ("+", new[c:d])):
                for line in lines:
                    yield sign + line + ("" if line.endswith("\n") else "\n\\ No newline at end of file\n")


def _grouped(codes: list[_Code]) -> Iterator[list[_Code]]:
    group: list[_Code] = []
    for tag, a, b, c, d in codes:
        if tag == "equal" and b - a > 2 * _CONTEXT:
            yield [*group, (tag, a, a + _CONTEXT, c, c + _CONTEXT)]
            group, a, c = [], b - _CONTEXT, d - _CONTEXT
        group.append((tag, a, b, c, d))
    yield group


def common_start(one: Sequence[object], other: Sequence[object]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _preview(name: str, before: bytes, after: bytes) -> str:
    """Shows a change as a comment, which git skips, since Shift_JIS and UTF-16 can travel only as binary."""
    try:
        old, new = decode(before), decode(after)
    except UnicodeError:
        return ""
    if "\0" in old + new or old == new:
        return ""
    lines = [f"{name}, as text:", *"".join(_hunks(old, new)).splitlines()]
    return "".join(f"# {line}\n" for line in lines)


def _literal(content: bytes) -> str:
    packed = zlib.compress(content)
    pieces = (packed[at : at + 52] for at in range(0, len(packed), 52))
    sizes = string.ascii_uppercase + string.ascii_lowercase
    lines = (f"{sizes[len(piece) - 1]}{base64.b85encode(piece, pad=True).decode()}\n" for piece in pieces)
    return f"literal {len(content)}\n{''.join(lines)}\n"


def _blob(version: Version | None) -> str:
    if version is None:
        return "0" * 40
    return hashlib.sha1(
        b"blob %d\0" % len(version.content) + version.content, usedforsecurity=False
    ).hexdigest()


def _mode(version: Version) -> str:
    return "120000" if stat.S_ISLNK(version.mode) else "100755" if version.mode & 0o100 else "100644"


def _is_utf8(content: bytes) -> bool:
    try:
        return "\0" not in content.decode()
    except UnicodeError:
        return False


def _quoted(name: str) -> str:
    if not _NEEDS_QUOTES.search(name):
        return name
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in os.fsencode(name))
    return f'"{"".join(escaped)}"'
