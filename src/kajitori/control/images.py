"""This module turns an image in a model's words into plain text where loading it could carry data out.

A front end that renders Markdown or HTML fetches an image with no click. Renderers differ on odd text, so an image
stays only if it has a plain form and a harmless address, or is surely in a code fence. Nothing is removed.
"""

from __future__ import annotations

import html
import re
from bisect import bisect
from collections.abc import Callable
from functools import cached_property
from urllib.parse import unquote

_LONGEST_DEFINITION = 4_096
_START = re.compile(r"!\[|\]:|<(?:img|image|source|video|audio)[\s/]", re.IGNORECASE)
_HALF_A_START = re.compile(r"(?:[!\]]|<[a-z]{0,6})\Z", re.IGNORECASE)
_BLANK_LINE = re.compile(r"\n[ \t]*\r?\n")
_PLAIN_ALT = re.compile(r"!\[[^\[\]`<\\]*\]")
_TARGET = re.compile(
    r"""\(\s*+(?:<([^<>\n]*)>|((?:[^\s<>()]|\([^\s<>()]*\))*+))(?:\s+(?:"[^"\\]*"|'[^'\\]*'))?\s*\)""",
    re.ASCII,
)
_DEFINITION = re.compile(
    rf"\]:(?=[\s>]*(?:<([^<>\\\n]*)>|([^\s<]\S{{0,{_LONGEST_DEFINITION}}})|(<)))", re.ASCII
)
_ATTRIBUTE = re.compile(r"""\s+([\w:@.-]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s"'<>]+)))?""", re.ASCII)
_TAG = re.compile(rf"<\w+(?:{_ATTRIBUTE.pattern})*+(?:\s*/|[ \t]*)>", re.ASCII)
_AFTER_A_SOURCE = re.compile(r"\s+[0-9.]+[wx]\s*(?:,|$)|,\s+", re.ASCII)
_REMOTE = re.compile(r"[/\\]{2}|(?:https?|ftp|file)\\?:", re.IGNORECASE)
_IGNORED_IN_AN_ADDRESS = re.compile(r"[\x00-\x20>]")  # with the mark of a quoted line


class ImageFilter:
    """This filter takes one text, whole or streamed, with the same result either way.

    Args:
        may_load: Whether an image may be fetched from this remote address.
        earlier: The texts that a front end may have put before this one.
    """

    def __init__(self, may_load: Callable[[str], bool], earlier: Callable[[], list[str]]) -> None:
        self._may_load, self._earlier = may_load, earlier
        self._passed: list[str] = []
        self._held = ""
        self._is_waiting = False  # for the end of a paragraph that may have an image
        self._least = 0  # how much to gather first, so that parsing again and again stays linear
        self._has_reference = False
        self._is_defined_unsafely = False
        self._trusts_fences = True

    def feed(self, delta: str) -> str:
        """Returns what may be shown now."""
        self._held += delta
        shown = ""
        if self._is_waiting:
            ends = [
                each.end() for each in _BLANK_LINE.finditer(self._held, len(self._held) - len(delta) - 80)
            ]
            if not ends or ends[-1] < self._least:
                return ""
            shown = self._settle(ends[-1])
        starts = (each for each in _START.finditer(self._held) if each[0] != "]:" or self._may_be_referred_to)
        start = next(starts, None)
        self._is_waiting = start is not None
        start = start or _HALF_A_START.search(self._held, len(self._held) - 7)
        return shown + self._take(start.start() if start else len(self._held))

    def close(self) -> str:
        """Returns the rest, once the text has ended."""
        return self._settle(len(self._held))

    def _take(self, size: int) -> str:
        text, self._held = self._held[:size], self._held[size:]
        self._passed.append(text)
        return text

    def _settle(self, size: int) -> str:
        text = self._take(size)
        pieces, done, end, last_unsafe = [], 0, -1, -1
        fences: list[int] | None = None
        before, self._least = 0, 0
        for start in _START.finditer(text):
            at = start.start()
            if at > end:
                end = blank.start() if (blank := _BLANK_LINE.search(text, at)) else len(text)
                last_unsafe = self._last_unsafe_target(text, at, end)
            if not self._is_unsafe(text, at, end, last_unsafe):
                continue
            if fences is None:
                whole = "".join(self._passed)
                fences, before, self._least = _fences(whole), len(whole) - len(text), len(whole) // 8
            if self._trusts_fences and bisect(fences, before + at) % 2 and self._starts_outside_a_fence:
                continue
            pieces += [text[done:at], {"!": "!\\", "]": "]\\", "<": "&lt;"}[text[at]]]
            done = at + 1
            # What was a definition is now a paragraph, which changes how the next lines are read.
            self._trusts_fences &= text[at] != "]"
        return "".join([*pieces, text[done:]])

    def _is_unsafe(self, text: str, at: int, end: int, last_unsafe: int) -> bool:
        if text[at] == "<":
            return not ((tag := _TAG.match(text, at, end)) and self._is_safe_tag(tag[0]))
        if text[at] == "]":
            found = _DEFINITION.match(text, at, end)
            return bool(found and self._may_be_referred_to and not self._is_safe_definition(found))
        alt = _PLAIN_ALT.match(text, at, end)
        if alt and (target := _TARGET.match(text, alt.end(), end)):
            return not self._is_safe(target[1] or target[2] or "")
        # It may be a reference. Its definition is dealt with when it comes, unless that has been shown already.
        if not self._has_reference:
            self._has_reference, whole = True, "\n\n".join([*self._earlier(), "".join(self._passed)])
            here = len(whole) - len(text) + at
            defined = (each for each in _DEFINITION.finditer(whole) if each.start() < here)
            self._is_defined_unsafely = not all(map(self._is_safe_definition, defined))
        may_be_inline = alt is None or text.startswith("(", alt.end())
        return self._is_defined_unsafely or (may_be_inline and last_unsafe > at)

    def _last_unsafe_target(self, text: str, start: int, end: int) -> int:
        while (at := text.rfind("](", start, end)) >= 0:
            target = _TARGET.match(text, at + 1)
            if not (target and target.end() <= end and self._is_safe(target[1] or target[2] or "")):
                return at
            end = at
        return -1

    def _is_safe_definition(self, found: re.Match[str]) -> bool:
        address = found[1] or found[2] or ""
        is_whole = len(address) <= _LONGEST_DEFINITION or address.startswith("data:")
        return not found[3] and is_whole and self._is_safe(address)

    def _is_safe_tag(self, tag: str) -> bool:
        for name, *quoted in _ATTRIBUTE.findall(tag):
            name, value = name.lower(), "".join(quoted)
            addresses = _AFTER_A_SOURCE.split(value) if name == "srcset" else [value]
            if name not in ("alt", "title") and not all(self._is_safe(each.strip()) for each in addresses):
                return False
            if name == "style" and ("\\" in html.unescape(value)):  # CSS has escapes of its own
                return False
            if name != "src" and "data:" in value and _REMOTE.search(value):
                return False
        return True

    def _is_safe(self, address: str) -> bool:
        plain = html.unescape(address)
        if address.startswith("data:") or not _REMOTE.search(_IGNORED_IN_AN_ADDRESS.sub("", unquote(plain))):
            return True
        return self._may_load(address) or (plain != address and self._may_load(plain))

    @property
    def _may_be_referred_to(self) -> bool:
        return self._has_reference or self._follows_an_image

    @cached_property
    def _follows_an_image(self) -> bool:
        return any("![" in text for text in self._earlier())

    @cached_property
    def _starts_outside_a_fence(self) -> bool:
        probe = "\n\n".join([*self._earlier(), "```\n"])
        return _fences(probe)[-2:-1] == [len(probe) - 4]


def _fences(text: str) -> list[int]:
    """Returns where each code fence starts and ends, as long as renderers agree on that."""
    if "```" not in text and "~~~" not in text:
        return []
    from markdown_it import MarkdownIt

    starts = [0, *(each.end() for each in re.finditer(r"\r\n?|\n", text)), len(text)]
    readings = []
    for parser in (MarkdownIt(), MarkdownIt().enable("table")):
        found = set()
        for token in parser.disable("inline").parse(text):
            # One renderer reads HTML or a formula where another reads a paragraph, which a fence can end.
            if token.type == "html_block" or (token.type == "inline" and token.content.startswith("$$")):
                break
            if token.type == "fence" and token.map:
                found.add((starts[token.map[0]], starts[token.map[1]]))
        readings.append(found)
    return [edge for fence in sorted(readings[0] & readings[1]) for edge in fence]
