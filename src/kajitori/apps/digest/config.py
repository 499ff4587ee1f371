"""This module defines a digest's sources, times and destinations. A run records them with variables unexpanded."""

from __future__ import annotations

import os
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

import kajitori
from kajitori.apps.digest.addresses import SEALED, has_variable, is_url, recorded
from kajitori.language import Language, language_of
from kajitori.text import expand, read_config, time_zone

MAX_SOURCES = 500
MAX_RECIPIENTS = 100
MAX_LOCATION_CHARS = 2_000
DEFAULT_ZONE = "Asia/Tokyo"
HACKER_NEWS = "https://news.ycombinator.com"
_HACKER_NEWS_NAMES = ("hackernews", "hacker news", "hn", HACKER_NEWS, f"{HACKER_NEWS}/news")
_ADDRESS = re.compile(r"[\w.!#$%&'*+/=?^`{|}~-]+@[a-z0-9-]+(\.[a-z0-9-]+)*", re.ASCII | re.IGNORECASE)


def _half_width(value: Any) -> Any:
    """Returns the value as it would be typed with the IME off."""
    return unicodedata.normalize("NFKC", value).strip() if isinstance(value, str) else value


def _lower_case(value: Any) -> Any:
    return _half_width(value).lower() if isinstance(value, str) else value


def _listed(separator: str) -> BeforeValidator:
    """Makes a validator that lets one line stand for a list."""

    def split(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return [part.strip() for part in re.split(separator, value) if part.strip()]

    return BeforeValidator(split)


def _time(text: str) -> str:
    found = re.fullmatch(
        r"([01]?[0-9]|2[0-3])(?::([0-5][0-9])(?::00)?|時(?:([0-5]?[0-9])分)?)", _half_width(text)
    )
    if not found:
        raise ValueError(f"{text[:60]!r} is not a time of day. Write one such as 06:30 or 18:00")
    return f"{int(found[1]):02}:{int(found[2] or found[3] or 0):02}"


def is_address(text: str) -> bool:
    return len(text) <= 254 and bool(_ADDRESS.fullmatch(text))


def _address(text: str) -> str:
    if has_variable(text):
        return text.strip()
    if not is_address(address := _half_width(text)):
        raise ValueError(f"{text[:60]!r} is not a mail address. Write one such as name@example.com")
    return str(address)


def _channel(text: str) -> str:
    if "://" in text or text.startswith("xox"):
        raise ValueError(
            "That is a secret. Put it in SLACK_WEBHOOK_URL or SLACK_BOT_TOKEN, or write ${NAME} here"
        )
    return "webhook" if _lower_case(text) == "webhook" else str(_half_width(text))


def _location(text: str) -> str:
    if len(text) > MAX_LOCATION_CHARS * (10 if SEALED in text else 1):
        raise ValueError(f"A source has {MAX_LOCATION_CHARS:,} characters at most")
    if is_url(plain := _half_width(text)):
        text = text.strip() if is_url(text.strip()) else plain
    elif "://" in text and not text.startswith("${"):
        raise ValueError("A source is an http(s) URL, the name of a file, or hackernews")
    return "hackernews" if plain.lower().rstrip("/") in _HACKER_NEWS_NAMES else text


_Zone = Annotated[str, AfterValidator(lambda name: time_zone(name).key)]
_Address = Annotated[str, AfterValidator(_address)]
_Name = Annotated[str, Field(min_length=1, max_length=80)]
_Commas = _listed("[,、，\n]")
_Lines = _listed("\n")
_Locations = _listed("\n|, |、(?= ?http)")  # a bare comma may be part of a URL
_Unique = AfterValidator(lambda values: list(dict.fromkeys(values)))


class Source(BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    """A Source is one place that a digest reads.

    `url` may also be a file or `hackernews`. `timezone` is for those of its dates that name none.
    """

    url: Annotated[str, Field(min_length=1, repr=False), AfterValidator(_location)]
    name: Annotated[str, Field(max_length=80)] = ""
    timezone: _Zone | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class Config(BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    """A Config holds the fields of `digest.yaml`."""

    interests: Annotated[
        list[Annotated[str, Field(max_length=500)]], Field(min_length=1, max_length=50), _Lines
    ]
    categories: Annotated[list[_Name], Field(min_length=1, max_length=30), _Unique, _Commas]
    sources: Annotated[list[Source], Field(min_length=1, max_length=MAX_SOURCES), _Unique, _Locations]
    language: Annotated[Language | None, BeforeValidator(_lower_case)] = None
    picks: Annotated[int, Field(ge=1, le=20), BeforeValidator(_half_width)] = 5
    times: Annotated[
        list[Annotated[str, AfterValidator(_time)]], Field(min_length=1, max_length=48), _Unique, _Commas
    ] = ["06:30", "18:00"]
    timezone: _Zone = DEFAULT_ZONE
    recipients: Annotated[list[_Address], Field(max_length=MAX_RECIPIENTS), _Unique, _Commas] = []
    sender: _Address | None = None
    mail: Annotated[Literal["smtp", "ses"], BeforeValidator(_lower_case)] = "smtp"
    slack: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=200), AfterValidator(_channel)]],
        Field(max_length=20),
        _Unique,
        _Commas,
    ] = []
    file: str | None = None
    archive: str | None = None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Config:
        """Paths in the file are relative to it, and the archive is beside it by default. Raises `UsageError`."""
        config = read_config(path, cls)
        path = Path(path).expanduser().absolute()
        return config.anchored(path.parent, f"{path.stem}-archive")

    def anchored(self, folder: Path, default_archive: str) -> Config:
        """Returns a copy that means the same in any working folder."""

        def absolute(location: str) -> str:
            # Only the variable's value can say whether a location that starts with one is relative.
            is_variable = location.startswith("${")
            now = os.path.expanduser(expand(location, None).strip()) if is_variable else location
            is_unset = is_variable and not expand(location.partition("}")[0] + "}", None)
            is_absolute = now != location and os.path.isabs(now)
            if is_unset or is_absolute or "://" in now or SEALED in location or location == "hackernews":
                return location
            return str(folder / os.path.expanduser(location))

        changes = {
            "sources": [each.model_copy(update={"url": absolute(each.url)}) for each in self.sources],
            "file": self.file and absolute(self.file),
            "archive": absolute(self.archive or default_archive),
        }
        return self.model_copy(update=changes)

    @property
    def writes_in(self) -> Language:
        """Returns the digest's language: the one set, or else that of the interests and categories."""
        return self.language or language_of(" ".join([*self.interests, *self.categories]))

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)

    @property
    def schedule(self) -> kajitori.Schedule:
        lines = [f"{int(time[3:])} {int(time[:2])} * * *" for time in self.times]
        return kajitori.Schedule(lines, self.timezone)

    @model_validator(mode="after")
    def _check_sender(self) -> Self:
        if self.recipients and not self.sender:
            raise ValueError("Mail to `recipients` needs a `sender`: add the address that it comes from")
        return self


def for_journal(config: Config) -> Config:
    """Returns a copy in which the sources' credentials are sealed. It blocks."""
    sources = [each.model_copy(update={"url": recorded(each.url)}) for each in config.sources]
    return config.model_copy(update={"sources": sources})
