"""This module tells which day a moment belongs to, where the reader lives."""

from __future__ import annotations

import os
import re
import time
import unicodedata
import zoneinfo
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo

from kajitori import UsageError
from kajitori.text import time_zone

_OFFSET = re.compile(r"(?:utc|gmt)?([+-])(1[0-4]|0?\d)(?::?(00|15|30|45))?")
_DATE = re.compile(r"(\d{4})[-/.年](\d\d?)[-/.月](\d\d?)日?|(\d{4})(\d\d)(\d\d)")


class Days:
    """Days are the days from `since` to `until`, both included, in a time zone."""

    def __init__(self, zone: str | None, since: date | str | None, until: date | str | None) -> None:
        self._zone = _machine_zone() if zone is None else _named_zone(zone)
        self.zone_name = str(self._zone or time.strftime("%Z"))
        self.since, self.until = _day("--since", since), _day("--until", until)
        if self.since and self.until and self.since > self.until:
            raise UsageError(f"--since {self.since} is after --until {self.until}. Swap them.")
        self._known: dict[float, str] = {}

    def of(self, moment: float) -> str:
        """Returns the day in ISO 8601, or an empty string if it is out of range."""
        quarter = moment // 900  # every zone's midnight falls on a quarter of an hour
        if (day := self._known.get(quarter)) is None:
            day = datetime.fromtimestamp(moment, self._zone).date().isoformat()
            is_wanted = (self.since or day) <= day <= (self.until or day)
            day = self._known[quarter] = day if is_wanted else ""
        return day

    def stamp(self, moment: float) -> str:
        return datetime.fromtimestamp(moment, UTC).astimezone(self._zone).isoformat(timespec="seconds")


def _machine_zone() -> tzinfo | None:
    """Returns this machine's zone, or None to leave it to the C library, which also reads a TZ such as `JST-9`."""
    if name := os.environ.get("TZ"):
        try:
            return zoneinfo.ZoneInfo(name.removeprefix(":"))
        except (LookupError, ValueError, OSError):
            pass
    return None


def _named_zone(given: str) -> tzinfo:
    name = unicodedata.normalize("NFKC", given).strip()
    if offset := _OFFSET.fullmatch(name.lower()):
        shift = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(shift if offset[1] == "+" else -shift)
    return time_zone(name)


def _day(flag: str, given: date | str | None) -> str | None:
    if not isinstance(given, str):
        return None if given is None else given.isoformat()[:10]
    try:
        if match := _DATE.fullmatch(unicodedata.normalize("NFKC", given).strip()):
            return date(*(int(part) for part in match.groups() if part)).isoformat()
    except ValueError:
        pass
    raise UsageError(f"{flag} takes a day with the year first, such as 2026-01-31, and got {given[:60]!r}.")
