"""This module writes XML sections whose content cannot close them or open another."""

from __future__ import annotations

import html
import re


def escape(text: str) -> str:
    """Escapes only `&`, `<` and `>`: quotes and Japanese cost fewer tokens as they are."""
    return html.escape(text, quote=False)


def section(tag: str, markup: str, **attributes: str) -> str:
    """Puts `markup`, which is already escaped, between tags. Returns nothing if it is blank."""
    if not markup.strip():
        return ""
    named = "".join(f' {key}="{html.escape(" ".join(value.split()))}"' for key, value in attributes.items())
    return f"<{tag}{named}>\n{markup}\n</{tag}>"


def document(tag: str, text: str, **attributes: str) -> str:
    """Returns a file as a section. Only our tags are escaped, since a model copies `a && b > c` as it sees it."""
    return section(tag, re.sub(r"(?i)<(?=\s*/?\s*(?:rules|skill)(?![\w-]))", "&lt;", text), **attributes)
