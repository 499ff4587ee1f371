"""This module renders search results, a stretch of a file and a listing for a model, each within a budget."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections import deque
from pathlib import PurePosixPath

from kajitori.core.errors import ToolError
from kajitori.core.text import estimate_tokens, fitting, shorten
from kajitori.sandbox.paths import Entry, Folder, Unreadable
from kajitori.search.chunks import place
from kajitori.search.discovery import discover, holds_dependencies
from kajitori.search.documents import Document
from kajitori.search.extract import PICTURE
from kajitori.search.folder import FolderResult
from kajitori.search.records import Hit
from kajitori.search.selection import WHOLE_CHUNKS_FROM, trimmed, whole
from kajitori.tools.file_sources import caption, defused
from kajitori.tools.file_versions import Span

NOT_SEARCHED = "(Not searched: "
_START = re.compile(r"\D{0,10}?([0-9]{1,12})(?:\+([0-9]{1,12}))?(?:-[0-9]+)?\s*")
_NOTE_TOKENS = 30


def search_view(result: FolderResult, query: str, tokens: int) -> tuple[str, list[str]]:
    """Returns the text, and the files that it quotes."""
    gaps = _gaps(result, tokens // 8)
    roomy = tokens >= WHOLE_CHUNKS_FROM

    def heading(hit: Hit) -> str:
        trail = (hit.chunk.title, *hit.chunk.headings) if roomy else hit.chunk.headings[-2:]
        return (
            f"{caption(hit.source, hit.chunk.place)} {shorten(' > '.join(filter(None, trail)), 200)}".strip()
        )

    choose = whole if roomy else trimmed
    chosen = choose(result.found, query, tokens - estimate_tokens(gaps) - 2, heading)
    parts = [f"{heading(excerpt.hit)}\n{defused(excerpt.text)}" for excerpt in chosen]
    if not parts:
        parts = [f"No match in {_count(result.searched, 'file')}. Try other words, in the files' language."]
    sources = list(dict.fromkeys(excerpt.hit.source for excerpt in chosen))
    return "\n\n".join([*parts, gaps] if gaps else parts), sources


def _gaps(result: FolderResult, tokens: int) -> str:
    """Lists what was not searched: documents first, as nobody expects a search to read pictures and binaries."""
    gaps = [f"{_count(result.waiting, 'file')} still to be indexed; search again"] if result.waiting else []
    skipped = sorted(result.skipped.items(), key=lambda item: (item[1] == PICTURE, "binary" in item[1], item))
    left = len(skipped)
    for path, cause in skipped[:10]:
        entry = f"{path} {cause.partition(';')[0]}"
        if estimate_tokens("; ".join([*gaps, entry])) + 12 > tokens:
            break
        gaps.append(entry)
        left -= 1
    if left:
        gaps.append(_count(left, "more file" if gaps else "unreadable file"))
    return f"{NOT_SEARCHED}{'; '.join(gaps)}.)" if gaps else ""


def read_view(path: str, document: Document, start: str, tokens: int) -> tuple[str, Span, int]:
    """Shows a file from `start`: a line or a page, with `+N` for a place N characters into one that is too long.

    Returns the text, the stretch of the document that it shows, and the document's length.
    """
    units, unit = document.units, document.unit
    asked = _START.fullmatch(unicodedata.normalize("NFKC", start).strip() or "1")
    if not asked:
        raise ToolError(f"start is a {unit} number, such as 1; got {shorten(start, 40)!r}.")
    if not any(text.strip() for text in units):
        return f"{path} has no text.", (0, 0), 0
    first, offset = max(int(asked[1]), 1), int(asked[2] or 0)
    if first > len(units) or offset > len(units[first - 1]):
        raise ToolError(f"start is past the end: {path} has {_count(len(units), unit)}.")
    room = tokens - estimate_tokens(caption(path, place(unit, first, len(units), offset))) - _NOTE_TOKENS
    shown: list[str] = []
    following = ""
    begin = end = sum(map(len, units[: first - 1])) + offset
    for number in range(first, len(units) + 1):
        text = units[number - 1][0 if shown else offset :]
        size = len(text)
        if unit == "page" and shown:
            text = f"(page {number})\n{text}"
        cost = estimate_tokens(text[: tokens * 4] + "\n")
        if cost > room:
            following = str(number)
            if not shown:
                shown.append(text[: fitting(text, max(room, 4))])
                following += f"+{offset + len(shown[0])}"
                end += len(shown[0])
            break
        room -= cost
        shown.append(text)
        end += size
    head = caption(path, place(unit, first, first + len(shown) - 1, offset))
    more = [f'({_count(len(units), unit)} in all. Continue with start="{following}".)'] if following else []
    return "\n".join([head, *shown, *more]), (begin, end), sum(map(len, units))


def list_view(folder: Folder, path: str, start: int, tokens: int) -> str:
    """Returns a folder's entries, with those of the folders below it, nearest first, as far as they fit."""
    entries = folder.entries(path)
    if not entries:
        return "The folder is empty."
    first = max(start, 1)
    if first > len(entries):
        raise ToolError(f"start is past the end: the folder has {_count(len(entries), 'name')}.")
    room = tokens - _NOTE_TOKENS
    lines: dict[str, str] = {}
    for number, entry in enumerate(entries[first - 1 :], first):
        room -= _line_cost(entry)
        if room < 0 and lines:
            more = f"({_count(len(entries), 'name')} in all. Continue with start={number}.)"
            return "\n".join([*lines.values(), more])
        lines[entry.path] = _line(entry)
    waiting = deque(entries[first - 1 :])
    while waiting:
        entry = waiting.popleft()
        if not entry.is_folder or entry.is_link or holds_dependencies(folder, entry):
            continue
        try:
            inside = folder.entries(entry.path)
        except Unreadable:
            lines[entry.path] += " (unreadable)"
            continue
        if inside and (cost := sum(map(_line_cost, inside)) - _line_cost(entry)) <= room:
            room -= cost
            del lines[entry.path]
            lines |= {child.path: _line(child) for child in inside}
            waiting += inside
        else:
            lines[entry.path] += f" ({_count(len(inside), 'name')})"
    return "\n".join(lines[path] for path in sorted(lines))


def _line(entry: Entry) -> str:
    return entry.path + ("/" if entry.is_folder else f" ({entry.problem})" if entry.problem else "")


def _line_cost(entry: Entry) -> int:
    return estimate_tokens(_line(entry) + (" (1,000,000 names)\n" if entry.is_folder else "\n"))


def near_names(folder: Folder, path: str) -> list[str]:
    """Returns the files that a wrong path may have meant, best first."""
    try:
        files = discover(folder).files
    except ToolError:  # too many to look through
        return []
    wanted = PurePosixPath(_folded(path[-300:].replace("\\", "/")))
    scored = []
    matcher = difflib.SequenceMatcher(b=wanted.stem)
    for file in files:
        stem = PurePosixPath(_folded(file)).stem
        matcher.set_seq1(stem)
        floor = 0.7 if len(wanted.stem) > 2 and wanted.stem in stem else 0.0
        likeness = max(floor, matcher.ratio() if matcher.quick_ratio() >= 0.7 else 0.0)
        if likeness >= 0.7:
            scored.append((-likeness, _folded(file) != str(wanted), file))
    return [file for *_, file in sorted(scored)[:3]]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
