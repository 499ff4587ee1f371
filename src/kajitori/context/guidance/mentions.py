"""Finds the `@file` mentions in Markdown. Whether one names a file is for the caller to find out."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kajitori.sandbox.instruction_files import MENTIONED_PATH
from kajitori.search.markdown import without_fences

# A code span ends at a run of as many backticks, within its paragraph.
_NOT_PROSE = re.compile(r"(?<![`\\])(`+)(?!`)(?:(?!\n\s*\n).){1,2000}?(?<!`)\1(?!`)|<!--.*?(?:-->|\Z)", re.S)
# Not after what a mail address or a URL has there. Japanese has no space before it.
_MENTION = re.compile(rf"(?<![A-Za-z0-9_.+%/\\@-])@({MENTIONED_PATH})")
# Where the sentence may take over from the path: at punctuation, a full stop, or `a.md|を参照`.
_END = re.compile(r"[^\w./\\~@ -]|\.+(?![\w./\\-])|(?<=[A-Za-z0-9])\.?[^\x00-\x7f]")
_PATH = re.compile(r"(~|\.{0,2})/.+|.+/|.+\.(md|markdown|txt)|.+/[^/]*\.[A-Za-z]\w*", re.I)


def mentions(text: str) -> Iterator[list[str]]:
    """For each mention outside code and comments, the paths that it may mean, longest first."""
    for match in _MENTION.finditer(_NOT_PROSE.sub(" ", "\n".join(without_fences(text.split("\n"))))):
        word = match[1].replace("\\ ", " ")
        ends = {len(word), *(end.start() for end in _END.finditer(word))} - {0}
        yield [word[:end].replace("\\", "/") for end in sorted(ends, reverse=True)]


def looks_like_path(word: str) -> bool:
    """`@docs/setup.md` was meant as an import even if it is missing. `@alice` and `@types/node` were not."""
    return bool(_PATH.fullmatch(word))
