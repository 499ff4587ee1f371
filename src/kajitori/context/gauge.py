"""How many tokens the provider will count, from our estimate and what it reported last time."""

from __future__ import annotations

_DAMPING = 1_000  # a provider's fixed overhead would otherwise look like a large error on a short request
_TELLING_SIZE = 2_000


class Gauge:
    def __init__(self) -> None:
        self.shortfall: tuple[int, int] | None = None  # what was last sent and reported, if far apart
        self._estimated = self._reported = 0
        self._scale = 1.0
        self._is_prefix = False

    def observe(self, estimated: int, reported: int) -> None:
        # A server that has cut the prompt reports what was left. Believing it would hide the overflow.
        is_short = reported < estimated / 2
        self.shortfall = (
            (estimated, reported) if is_short and reported and estimated > _TELLING_SIZE else None
        )
        if not is_short:
            self._estimated, self._reported, self._is_prefix = estimated, reported, True
            self._scale = max(1.0, (reported + _DAMPING) / (estimated + _DAMPING))

    def prefix_changed(self) -> None:
        self._is_prefix = False

    def corrected(self, estimated: int) -> int:
        """What has been counted is known. What is new may be of another kind, so it is never scaled down."""
        if self._is_prefix and estimated >= self._estimated:
            return self._reported + int((estimated - self._estimated) * self._scale)
        return int(estimated * self._scale + max(0.0, self._reported - self._estimated * self._scale))

    def allowance(self, tokens: int) -> int:
        """The estimate that stands for this many real tokens."""
        return int(tokens / self._scale)
