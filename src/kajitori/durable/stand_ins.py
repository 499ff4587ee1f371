"""The real values that the running tool or step was given, so that the journal can show what stands for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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


@contextmanager
def marking(values: Mapping[str, str]) -> Iterator[None]:
    """Meanwhile a mark such as `[NAME]` stands for each of these values, which are given by placeholder."""
    token = _given.set(_given.get())
    remember(list(values.values()), [f"[{name[1:].rpartition('_')[0]}]" for name in values])
    try:
        yield
    finally:
        _given.reset(token)


def forget() -> None:
    """A task goes on to its next call."""
    _given.set(())


def with_stand_ins(text: str) -> str:
    for real, screened in _given.get():
        text = text.replace(real, screened)
    return text
