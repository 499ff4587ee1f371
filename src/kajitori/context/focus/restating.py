"""This module has what it takes to say a run's own text to the model again: a bound and an honest label."""

from __future__ import annotations

from collections.abc import Sequence
from typing import get_args

from kajitori.core.labels import Label, Sensitivity
from kajitori.core.text import fitting


def bounded(text: str, tokens: int) -> str:
    """Returns the start and the end of a long text, where the request tends to be."""
    if fitting(text, tokens) == len(text):
        return text
    half = tokens // 2
    end = len(text) - fitting(text[: -half * 4 : -1], half)
    return f"{text[: fitting(text, half)]}\n[…]\n{text[end:]}"


def derived_label(source: str, read: Sequence[Label]) -> Label:
    """Returns the worst of the labels that a model has read, since its words may repeat any of it."""
    untrusted = any(label.trust == "untrusted" for label in read)
    sensitivity = max({label.sensitivity for label in read}, key=get_args(Sensitivity).index)
    return Label(source, "untrusted" if untrusted else "trusted", sensitivity)
