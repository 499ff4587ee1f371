"""This module limits how often the whole fleet calls a provider or a model. Calls are spaced evenly."""

from __future__ import annotations

import asyncio
import re
import unicodedata
from collections.abc import Sequence

from kajitori.core.errors import UsageError
from kajitori.journal.journal import current_journal

_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3_600, "hour": 3_600}
_RATE = re.compile(r"([^\s=]{1,200})\s?=\s?([0-9]{1,9}(?:\.[0-9]{1,6})?)\s?/\s?([a-z]{1,6})")
_NEXT_TURN = """
    INSERT INTO fleet_rates (name, free_at) VALUES (?1, clock_timestamp() + make_interval(secs => ?2))
    ON CONFLICT (name) DO UPDATE
        SET free_at = greatest(fleet_rates.free_at, clock_timestamp()) + make_interval(secs => ?2)
    RETURNING extract(epoch FROM free_at - clock_timestamp())::float8 - ?2
"""


class Rates:
    def __init__(self, given: Sequence[str]) -> None:
        self.gaps = dict(sorted(map(_parsed, given)))
        """The seconds between two calls, by provider or model. Of two for one name, the longer holds."""

    async def pace(self, model: str) -> None:
        """Waits for a turn under the model's own limit, and then under its provider's."""
        for name in sorted(self.gaps, key=len, reverse=True):
            if f"{model.lower()}/".startswith(f"{name}/"):
                await asyncio.sleep(await _next_turn(name, self.gaps[name]))


async def _next_turn(name: str, gap: float) -> float:
    database = current_journal().database
    values = f"{name} {gap:g}", gap  # a limit that is raised does not wait behind the turns of the old one
    return float(await database.submit(lambda db: db.execute(_NEXT_TURN, values).fetchone()[0]))


def _parsed(text: str) -> tuple[str, float]:
    match = _RATE.fullmatch(unicodedata.normalize("NFKC", text).strip().lower())
    if not (match and match[3] in _UNITS and float(match[2]) > 0):
        raise UsageError(
            "--rate takes a provider or a model and its calls per s, min or hour, "
            f"as in openai=500/min or anthropic/claude-sonnet-4-5=2/s; got {text!r:.80}."
        )
    return match[1].rstrip("/"), _UNITS[match[3]] / float(match[2])
