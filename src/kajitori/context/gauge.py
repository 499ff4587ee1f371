"""This module estimates how many tokens the provider will count, from our estimate and what it reported last time."""

from __future__ import annotations

import math

_GROWTH = 200
_DAMPING = 1_000  # a provider's fixed overhead would otherwise look like a large error on a short request
_TELLING_SIZE = 2_000


class Gauge:
    def __init__(self) -> None:
        # Signs that a server cuts the prompt in silence, with what was last sent and reported.
        self.shortfall: tuple[int, int] | None = None
        self.is_stalled = False  # the request grew and the count did not, so the count is the window
        self._last = (0, 0)
        self._estimated = self._reported = 0
        self._scale = 1.0
        self._is_prefix = False

    def observe(self, estimated: int, reported: int) -> None:
        (before, counted), self._last = self._last, (estimated, reported)
        self.is_stalled = (
            estimated > max(before + _GROWTH, reported * 1.2)
            and _TELLING_SIZE <= reported <= counted < reported * 1.02
        )
        # Some tokenizers need half of our estimate for Japanese, so half is suspect only at a round figure.
        is_round = reported >= _TELLING_SIZE and abs(math.log2(reported) - round(math.log2(reported))) < 0.02
        is_short = self.is_stalled or reported < estimated / (2 if is_round else 3)
        self.shortfall = (
            (estimated, reported) if is_short and reported and estimated > _TELLING_SIZE else None
        )
        if not is_short:  # believing what was left of a cut prompt would hide the overflow
            self._estimated, self._reported, self._is_prefix = estimated, reported, True
            self._scale = max(1.0, (reported + _DAMPING) / (estimated + _DAMPING))

    def prefix_changed(self) -> None:
        self._is_prefix, self._last, self.is_stalled = False, (0, 0), False

    def corrected(self, estimated: int) -> int:
        """Corrects an estimate by what has been counted. What is new may be of another kind, so is not scaled down."""
        grown = self._reported + int(max(0, estimated - self._estimated) * self._scale)
        afresh = int(estimated * self._scale + max(0.0, self._reported - self._estimated * self._scale))
        if not self._reported:
            return afresh
        return grown if self._is_prefix and estimated >= self._estimated else min(grown, afresh)

    def allowance(self, tokens: int) -> int:
        """Returns the estimate that stands for this many real tokens."""
        return int(tokens / self._scale)
