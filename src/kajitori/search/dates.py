"""This module reads English and Japanese dates, so that `April 10` finds `4月10日` and what was said that day."""

from __future__ import annotations

import re
from datetime import date, timedelta
from typing import NamedTuple

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = (
    r"(?P<m>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)(?![a-z])"
)
_DAY = r"(?P<d>[0-9]{1,2})(?:st|nd|rd|th)?(?![0-9a-z])"
_YEAR = r"(?P<y>(?:19|20)[0-9]{2})(?![0-9])"
_START = r"(?<![0-9a-z])"
_FORMS = [
    re.compile(form, re.IGNORECASE | re.ASCII)
    for form in (
        rf"(?<![0-9])(?:{_YEAR} ?年 ?)?(?P<m>[0-9]{{1,2}}) ?月(?: ?(?P<d>[0-9]{{1,2}}) ?日)?",
        rf"{_START}{_YEAR}[-/.](?P<m>[0-9]{{1,2}})[-/.](?P<d>[0-9]{{1,2}})(?![0-9])",
        rf"(?<![0-9a-z/.])(?P<m>[0-9]{{1,2}})/(?P<d>[0-9]{{1,2}})(?:/{_YEAR})?(?![0-9/])",
        rf"{_START}{_DAY} (?:of )?{_NAME}(?:(?:, ?| ){_YEAR})?",
        rf"{_START}{_NAME}\.? {_DAY}(?:(?:, ?| ){_YEAR})?",
        rf"{_START}{_NAME}(?:,| of)? {_YEAR}",
        # Alone, `may` and `march` are verbs, and `April` is a name.
        rf"(?:(?<=\bin )|(?<=\bof )|(?<=\blast )|(?<=\bduring )|(?<=\bearly )|(?<=\blate )){_NAME}",
    )
]
_DIGIT = re.compile("[0-9]")
# The first and the last day meant, counted back from today.
_RELATIVE = {
    "day before yesterday|一昨日|おととい": (2, 2),
    "yesterday|last night|昨日|きのう|昨夜|昨晩": (1, 1),
    "last week|先週": (13, 1),
    "last month|先月": (61, 1),
}
ASKS_WHEN = re.compile(
    r"(?:^|[.?!,] )when\b|\bhow long\b|\b(?:what|which) (?:day|date|month|year)\b|いつ(?!も)|何[日月年]|何曜",
    re.IGNORECASE,
)
SAYS_WHEN = re.compile(
    r"\b(?:yesterday|today|tonight|tomorrow|ago|recently|last|next|weekend|week|month|year"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun)day)s?\b|[昨今明]日|[先今来][週月]|[去昨今来]年|曜|週末|[日週月年間]前",
    re.IGNORECASE,
)


class PartialDate(NamedTuple):
    """`PartialDate` is a day or a month. What was not said is 0."""

    year: int
    month: int
    day: int

    @property
    def term(self) -> str:
        """Returns the date's search term. No word gives such a term, since `words.terms` splits at the dot."""
        return f"{self.month}·{self.day or ''}"

    def holds(self, day: date) -> bool:
        return self.month == day.month and self.day in (0, day.day) and self.year in (0, day.year)


def find_dates(text: str) -> tuple[list[PartialDate], str]:
    """Returns the dates in a normalised text, and the text without them. `4/10` is read month first."""
    found: list[PartialDate] = []

    def take(match: re.Match[str]) -> str:
        parts = match.groupdict()
        month = int(parts["m"]) if parts["m"].isdigit() else _MONTHS.index(parts["m"][:3].lower()) + 1
        day = int(parts.get("d") or 0)
        if not (1 <= month <= 12 and day <= 31):
            return match[0]
        found.append(PartialDate(int(parts.get("y") or 0), month, day))
        return " "

    for form in _FORMS if _DIGIT.search(text) else _FORMS[-1:]:
        text = form.sub(take, text)
    return found, text


def date_terms(text: str) -> list[str]:
    """Returns the terms under which the days and months that a normalised text mentions are found."""
    return [term for when in find_dates(text)[0] for term in {when.term, when._replace(day=0).term}]


def without_recent_days(query: str) -> str:
    return re.sub("|".join(_RELATIVE), " ", query, flags=re.IGNORECASE)


def recent_days(query: str, today: date) -> tuple[date, date] | None:
    """Returns the first and the last day that a word such as `yesterday` may mean."""
    for words, (first, last) in _RELATIVE.items():
        if re.search(words, query, re.IGNORECASE):
            return today - timedelta(first), today - timedelta(last)
    return None
