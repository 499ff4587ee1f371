"""The real values that the running tool was given, so that its steps can show their placeholders in the journal."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

_given: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("kajitori_stand_ins", default=())


def remember(real: Any, screened: Any) -> None:
    """For this task and those made from it. The two have one shape, and each string stands for its counterpart."""
    if isinstance(real, str) and isinstance(screened, str) and real and real != screened:
        pairs = {**dict(_given.get()), real: screened}
        _given.set(tuple(sorted(pairs.items(), key=lambda pair: -len(pair[0]))))
    elif isinstance(real, Mapping) and isinstance(screened, Mapping):
        remember(list(real.values()), [screened.get(name) for name in real])
    elif isinstance(real, list) and isinstance(screened, list):
        for pair in zip(real, screened, strict=False):
            remember(*pair)


def forget() -> None:
    """A task goes on to its next call."""
    _given.set(())


def with_stand_ins(text: str) -> str:
    for real, screened in _given.get():
        text = text.replace(real, screened)
    return text
