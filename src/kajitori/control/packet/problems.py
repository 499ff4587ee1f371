"""This module names places in a packet, and what is wrong at them, in words that never repeat a secret."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from kajitori.core.text import shorten
from kajitori.core.yaml_reader import Place, bare

_KEYLIKE = re.compile(r"(?=[A-Za-z+/]{0,19}\d)[A-Za-z0-9+/]{16}")


@dataclass(frozen=True, slots=True)
class UnknownName:
    """This record is a name that is not known. `nearest` is the known one that is most like it."""

    place: Place
    name: str
    nearest: str


def nearest(name: str, known: Iterable[str], cutoff: float = 0.0) -> str | None:
    spellings = {bare(each): each for each in known}
    close = difflib.get_close_matches(bare(name[:80]), spellings, n=1, cutoff=cutoff)
    return spellings[close[0]] if close else None


def quotable(name: str) -> str:
    """Returns a name from the packet, fit for a message: a key pasted in the wrong place is not repeated."""
    from kajitori.control.guards.secrets import find_secrets

    return "…" if _KEYLIKE.search(name[:200]) or find_secrets(name[:400]) else shorten(name, 60)


def dotted(place: Place) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{quotable(step)}" for step in place)
    return "".join(steps).lstrip(".") or "the packet"
