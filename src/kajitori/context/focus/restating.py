"""What it takes to say a run's own text to the model again: a bound, escaping, and an honest label."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import get_args

from kajitori.core.labels import Label, Sensitivity
from kajitori.core.text import fitting


def quoted(text: str) -> str:
    """The text, unable to close the tag that it is put in."""
    return html.escape(text, quote=False)


def bounded(text: str, tokens: int) -> str:
    """Of a long text, the start and the end, where the request tends to be."""
    if fitting(text, tokens) == len(text):
        return text
    half = tokens // 2
    end = len(text) - fitting(text[: -half * 4 : -1], half)
    return f"{text[: fitting(text, half)]}\n[…]\n{text[end:]}"


def derived_label(source: str, read: Sequence[Label]) -> Label:
    """A model's words may repeat anything that it has read, so they get the worst of those labels."""
    untrusted = any(label.trust == "untrusted" for label in read)
    sensitivity = max({label.sensitivity for label in read}, key=get_args(Sensitivity).index)
    return Label(source, "untrusted" if untrusted else "trusted", sensitivity)
