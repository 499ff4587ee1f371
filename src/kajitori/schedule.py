"""This module reads cron lines in a time zone, and does a job once for each of their slots."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import unicodedata
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from typing import Literal

from cronsim import CronSim, CronSimError
from filelock import FileLock, Timeout
from pydantic import AwareDatetime, BaseModel, ValidationError

from kajitori.core import paths
from kajitori.core.config_values import time_zone
from kajitori.core.errors import KajitoriError, UsageError
from kajitori.core.saving import save

MAX_LINES = 100
MAX_LINE_CHARACTERS = 1_000

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_LOOK_SECONDS = 30.0  # the event loop's clock stands still while a laptop sleeps
_log = logging.getLogger(__name__)


class Schedule:
    """A Schedule is one cron line or several, read in `timezone`, such as `Asia/Tokyo`, or else this machine's."""

    def __init__(self, cron: str | Sequence[str], timezone: str | None = None) -> None:
        lines = [cron] if isinstance(cron, str) else list(cron)
        if not 0 < len(lines) <= MAX_LINES:
            raise UsageError(f"A schedule has 1 to {MAX_LINES} cron lines; got {len(lines):,}.")
        self.lines = tuple(map(_checked, lines))
        self.zone = time_zone(timezone)

    def next(self, now: datetime | None = None) -> datetime:
        """Returns the first slot after `now`."""
        moment = self._local(now)
        return min(
            next(slot for slot in _slots(line, moment) if slot > moment.astimezone(UTC))
            for line in self.lines
        )

    def last(self, now: datetime | None = None) -> datetime:
        """Returns the latest slot at or before `now`."""
        moment = self._local(now).astimezone(UTC)
        # From an hour back, as the clock on the wall goes: it may have shown a later time already.
        start = self._local(moment - timedelta(hours=1))
        slot = max(
            next(slot for slot in _slots(line, start, reverse=True) if slot <= moment) for line in self.lines
        )
        while (following := self.next(slot)) <= moment:
            slot = following
        return slot

    async def serve(self, name: str, job: Callable[[datetime], Awaitable[object]]) -> None:
        """Calls `job(slot)` for each slot from now on, until this is cancelled. `name` keeps its place on disk.

        Slots that pass while it is down or at work merge into the latest. A slot that a crash cut short is given
        again, so a job should make its run's id from the slot. A job's error is logged, and the next slot is served.
        """
        with _Bookmark.held(name) as bookmark:
            if bookmark.slot is None:
                bookmark.move(_now(), done=True)
            while True:
                assert bookmark.slot is not None
                if bookmark.done:
                    due = self.next(bookmark.slot)
                    while (left := (due - _now()).total_seconds()) > 0:
                        await asyncio.sleep(min(left, _LOOK_SECONDS))
                    bookmark.move(max(due, self.last()), done=False)
                try:
                    await job(bookmark.slot)
                except KajitoriError as error:
                    _log.error("%s failed at %s: %s", name, bookmark.slot.isoformat(), error)
                except Exception:
                    _log.exception("%s failed at %s", name, bookmark.slot.isoformat())
                bookmark.move(bookmark.slot, done=True)

    def _local(self, now: datetime | None) -> datetime:
        if now is not None and now.utcoffset() is None:
            raise UsageError("A schedule needs a datetime with a time zone, such as datetime.now(UTC).")
        return (now or _now()).astimezone(self.zone)


def stamp(slot: datetime) -> str:
    """Returns the end of the id of a slot's run."""
    return f"{slot.astimezone(UTC):%Y%m%dT%H%M%SZ}"


def _now() -> datetime:
    return datetime.now(UTC)


def _checked(given: str) -> str:
    if len(given) > MAX_LINE_CHARACTERS:
        raise UsageError(f"A cron line has {MAX_LINE_CHARACTERS:,} characters at most.")
    line = " ".join(unicodedata.normalize("NFKC", given).split())
    line = _SHORTHANDS.get(line.lower(), line)
    try:
        next(CronSim(line, _now()))
    except (CronSimError, StopIteration) as error:
        raise UsageError(
            f"{given!r:.80} is not a cron line: {str(error).lower() or 'it names no day that exists'}. "
            'Write minute, hour, day, month and weekday, in quotes, as in "30 6 * * 1-5".'
        ) from None
    return line


def _slots(line: str, start: datetime, *, reverse: bool = False) -> Iterator[datetime]:
    """Yields slots with a fixed offset each, since times in one named zone compare by the wall clock, even in a
    repeated hour.
    """
    for slot in CronSim(line, start, reverse=reverse):
        yield slot.astimezone(timezone(slot.utcoffset() or timedelta()))


class _Saved(BaseModel):
    version: Literal[1]
    name: str
    slot: AwareDatetime
    done: bool


class _Bookmark:
    """A bookmark keeps the latest slot that a schedule has begun, and whether it finished."""

    def __init__(self, name: str, path: Path) -> None:
        self._name, self._path = name, path
        saved = _Saved.model_validate_json(path.read_bytes()) if path.exists() else None
        self.slot: datetime | None = saved.slot if saved else None
        self.done = saved.done if saved else True

    @classmethod
    @contextmanager
    def held(cls, name: str) -> Iterator[_Bookmark]:
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:24]
        path = paths.home() / "schedules" / f"{digest}.json"
        try:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(path.with_suffix(".lock"), blocking=False):
                yield cls(name, path)
        except Timeout:
            raise KajitoriError(f"The schedule {name} is being served already, by another process.") from None
        except ValidationError:
            raise KajitoriError(
                f"{path} is damaged, or from a later release. Delete it to start {name} at its next slot."
            ) from None
        except OSError as error:
            raise KajitoriError(f"Cannot keep the place of {name} in {path}: {error.strerror}.") from None

    def move(self, slot: datetime, *, done: bool) -> None:
        save(self._path, _Saved(version=1, name=self._name, slot=slot, done=done).model_dump_json().encode())
        self.slot, self.done = slot, done
