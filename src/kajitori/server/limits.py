"""How much one user may ask of the server."""

from __future__ import annotations

import math
import time
from collections import Counter
from dataclasses import asdict, dataclass

from kajitori.core.errors import UsageError
from kajitori.server.errors import Refusal


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """How much the server takes from its clients.

    The rate, the open streams and the runs at work are counted for each token's user.
    """

    body_bytes: int = 32_000_000
    requests_per_minute: int = 1_200
    streams: int = 64
    runs: int = 32

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not (isinstance(value, int) and value > 0):
                raise UsageError(f"The limit {name} is a whole number above 0; got {value!r:.80}.")


class Rate:
    """A minute's requests may come at once, and after that they are let in evenly."""

    def __init__(self, per_minute: int) -> None:
        self._most = per_minute
        self._left: dict[str | None, tuple[float, float]] = {}

    def take(self, user: str | None) -> None:
        now = time.monotonic()
        left, then = self._left.get(user, (self._most, now))
        left = min(self._most, left + (now - then) * self._most / 60)
        if left < 1:
            wait = math.ceil((1 - left) * 60 / self._most)
            message = f"That is more than {self._most:,} requests a minute. Try again in {wait} s."
            raise Refusal(429, "rate_limit_exceeded", message, {"Retry-After": str(wait)})
        self._left[user] = left - 1, now


def too_many(most: int, what: str) -> Refusal:
    message = f"One user may have {most} {what} at once. Wait for one to end."
    return Refusal(429, f"too_many_{what}", message, {"Retry-After": "1"})


class Slots:
    """Counts what each user has open."""

    def __init__(self, most: int, what: str) -> None:
        self._most, self._what = most, what
        self._taken: Counter[str | None] = Counter()

    def check(self, user: str | None) -> None:
        if self._taken[user] >= self._most:
            raise too_many(self._most, self._what)

    def take(self, user: str | None) -> None:
        self._taken[user] += 1

    def release(self, user: str | None) -> None:
        self._taken -= Counter([user])
