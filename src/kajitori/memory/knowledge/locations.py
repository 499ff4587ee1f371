"""This module defines one spelling for each file and URL, so that a document is known again however it is named."""

from __future__ import annotations

import os
import re
import unicodedata
from pathlib import Path

from kajitori.core.errors import UsageError
from kajitori.core.text import shorten
from kajitori.core.url_credentials import without_named_credentials
from kajitori.sandbox.paths import is_valid, printable

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]{1,20}://", re.IGNORECASE)


def is_url(location: str) -> bool:
    return bool(_SCHEME.match(location))


def spelt(location: Location) -> str:
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)).strip():
        raise UsageError(
            f'Name a file, a folder or a URL, or "." for the current folder; got {location!r:.80}.'
        )
    return text


def canonical(location: Location) -> str:
    """Returns a real path with forward slashes, or a URL without its fragment and credentials."""
    text = spelt(location)
    if is_url(text):
        return _url(text)
    if not is_valid(text):
        raise UsageError(f"{shorten(printable(text), 200)} is not a valid path.")
    return Path(os.path.realpath(os.path.expanduser(text))).as_posix()


def as_named_today(source: str) -> str:
    """Drops the credential that a URL was stored with, so that it is known again."""
    return without_named_credentials(source) if is_url(source) else source


def is_under(source: str, top: str) -> bool:
    """Compares by whole names: `docs` does not hold `docs-old`. A name made on macOS may spell が as two characters."""
    source, top = unicodedata.normalize("NFC", source), unicodedata.normalize("NFC", top)
    return source == top or source.startswith(top.rstrip("/") + "/")


def _url(text: str) -> str:
    from yarl import URL

    try:
        url = URL(text.strip())
        if url.scheme in ("http", "https") and url.host:
            bare = url.with_user(None).with_path(url.raw_path, encoded=True, keep_query=True)
            return without_named_credentials(str(bare))
    except ValueError:
        pass
    raise UsageError("A URL starts with http:// or https://, and looks like https://example.com/page.")
