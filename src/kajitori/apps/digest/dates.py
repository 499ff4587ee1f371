"""This module finds the instant that a feed's date stands for. Where that is in doubt it is None, never a guess."""

from __future__ import annotations

import re
import unicodedata
from datetime import UTC, datetime, tzinfo

from dateutil import parser

_MAX_CHARS = 100
# Hours from UTC. The American ones are those of RFC 822.
_ZONES = {
    **{"UT": 0, "UTC": 0, "GMT": 0, "Z": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1},
    **{"MESZ": 2, "EET": 2, "EEST": 3, "MSK": 3, "IST": 5.5, "HKT": 8, "SGT": 8, "AWST": 8, "JST": 9},
    **{"KST": 9, "ACST": 9.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13, "BRT": -3, "BRST": -2},
    **{"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **{"AKST": -9, "AKDT": -8, "HST": -10},
}
# English, Portuguese, Spanish, French and German.
_MONTHS = (
    "jan january janeiro ene enero janv janvier januar",
    "feb february fev fevereiro febrero févr février februar",
    "mar march março marzo mars mär märz mrz",
    "apr april abr abril avr avril",
    "may mai maio mayo",
    "jun june junho junio juin juni",
    "jul july julho julio juil juillet juli",
    "aug august ago agosto août",
    "sep sept september set setembro septiembre septembre",
    "oct october out outubro octubre octobre okt oktober",
    "nov november novembro noviembre novembre",
    "dec december dez dezembro dic diciembre déc décembre dezember",
)
_IN_ENGLISH = {name: names[:3] for names in _MONTHS for name in names.split()} | {"de": "", "às": ""}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        ("日本(?:標準)?時間?", " JST "),
        (r"\( ?([A-Z]{3,4}) ?\)", r" \1 "),
        (r"\([^()]*\)|[月火水木金土日]曜日?", " "),
        (r"^[^\W\d][^\d,]*,", ""),  # the day of the week, in any language
        (r"(\d{4}) ?年 ?(\d\d?) ?月 ?(\d\d?) ?日", r"\1-\2-\3 "),
        (r"^ *(\d\d?) (\d\d?)月 (\d{4})", r"\3-\2-\1"),  # RFC 822 from a server in a Japanese locale
        (r"(\d\d?)時(\d\d?)分(\d\d?)秒", r"\1:\2:\3"),
        (r"(\d\d?)[時h](\d\d?)分?", r"\1:\2"),
        (r"(\d\d?)時", r"\1:00"),
        (r"午前 ?([\d:]+)", r"\1 am"),
        (r"午後 ?([\d:]+)", r"\1 pm"),
        (r"(?:GMT|UTC) ?(?=[+-]\d)", " "),  # dateutil would turn the sign round, as POSIX does
        (r"(:\d\d *[+-]\d\d:?\d\d) +[A-Z]{3,4} *$", r"\1"),
    )
]
_YEAR_LAST = re.compile(r"(?<![\d/.-])(\d\d?)([/.-])(\d\d?)\2\d{2,4}")


def parse_date(raw: str, zone: tzinfo) -> datetime | None:
    """Parses a date, and returns it in UTC. A date that names no zone is taken to be in `zone`."""
    if len(raw) > _MAX_CHARS:
        return None
    text = unicodedata.normalize("NFKC", raw).strip()
    text = re.sub(r"令和(\d\d?|元)", lambda era: str(2018 + int(era[1].replace("元", "1"))), text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = re.sub(r"[^\W\d]+", lambda word: _IN_ENGLISH.get(word[0].lower(), word[0]), text)
    numbers = _YEAR_LAST.search(text)
    if numbers and _is_ambiguous(int(numbers[1]), numbers[2], int(numbers[3])):
        return None

    def zone_of(name: str | None, offset: int | None) -> tzinfo | int:
        if offset is not None:
            return offset
        # CST and IST mean several things, and the source's own zone knows which.
        if name is None or (name in ("CST", "IST") and name == datetime(2020, 7, 1, tzinfo=zone).tzname()):
            return zone
        return int(_ZONES[name] * 3_600)

    try:
        # dateutil fills what is missing from its default, so two defaults show whether anything is.
        one, other = (
            parser.parse(text, default=default, tzinfos=zone_of, dayfirst=bool(numbers))
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        )
        return one.astimezone(UTC) if one == other and one.year > 1970 else None
    except (ValueError, ArithmeticError, KeyError):
        return None


def _is_ambiguous(first: int, separator: str, second: int) -> bool:
    """Tells whether a date has two meanings, as 01/02/2024 has. With dots, the day always comes first."""
    return separator != "." and first != second and max(first, second) <= 12
