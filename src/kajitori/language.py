"""This module chooses between English and Japanese, and reads a package's phrases in each."""

from __future__ import annotations

import functools
import locale
import os
import tomllib
from pathlib import Path

from kajitori.core.text import Language as Language
from kajitori.core.text import language_of as language_of


def system_language() -> Language:
    """Returns the language of `KAJITORI_LANG` or the locale, for when the user has written nothing to judge by."""
    names = (os.environ.get(name) for name in ("KAJITORI_LANG", "LC_ALL", "LC_MESSAGES", "LANG"))
    chosen = next(filter(None, names), None) or locale.getlocale()[0] or ""
    return "ja" if chosen.lower().startswith("ja") else "en"


class Words:
    """`Words` reads the `words.toml` beside a module: a table for each phrase, with `en`, `ja` and `{places}`."""

    def __init__(self, beside: str, language: Language) -> None:
        self.language = language
        self._phrases = _phrases(Path(beside).with_name("words.toml"))

    def __call__(self, phrase: str, /, **values: object) -> str:
        text = self._phrases[phrase][self.language]
        return text.format(**values) if values else text


@functools.cache
def _phrases(path: Path) -> dict[str, dict[str, str]]:
    return tomllib.loads(path.read_text(encoding="utf-8"))
